"""A user's program, which .ci/install gives to `mypy --strict` against an installed jax_ops.

Without our types every result would be `Any`, which fails `assert_type` and leaves each `ignore` unused.
"""

from typing import assert_type

import jax
import numpy as np

import jax_ops as jo


def right(image: jax.Array, scores: jax.Array) -> None:
    boxes = np.zeros((3, 4), np.float32)
    kept = jo.nms(boxes, scores, 0.5, max_output=100)
    assert_type(kept, jo.Selection)
    assert_type(kept.valid, jax.Array)
    assert_type(jo.roi_align(image, jo.take_valid(boxes, kept.indices), (7, 7)), jax.Array)
    with jo.options(use_stride_kernel=False):
        assert_type(jo.cast(jo.view(image)[::2].T, "bfloat16"), jax.Array)
    assert_type(jo.load_program("model.jaxops"), jo.Program)
    assert_type(jo.extend.include_dir(), str)


def wrong(boxes: jax.Array, scores: jax.Array) -> None:
    jo.nms(boxes, scores)  # type: ignore[call-arg]
    jo.nms(boxes, scores, 0.5, max_output="all")  # type: ignore[arg-type]
    print(jo.nms(boxes, scores, 0.5).boxes)  # type: ignore[attr-defined]
