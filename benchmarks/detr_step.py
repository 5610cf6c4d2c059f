"""Times a training step of the Deformable DETR example at COCO's sizes, with jax_ops and with plain JAX in its place.

The transformer has the paper's sizes: 4 levels, 8 heads of 4 points a level, 6 layers each in the encoder and the
decoder, 300 queries and 80 classes. The backbone is the example's shallow one, and all is freshly initialised. Both
steps run the same layers, losses and update. The plain attention is whichever of the benchmark's forms is fastest
on this device for one encoder layer, chosen separately for the values and for the gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ops as jo
from benchmarks import whole_step, workloads
from benchmarks.contest import over_images
from benchmarks.detection.targets.assignment import shortest_paths
from benchmarks.sampling.points import attention, shared
from benchmarks.whole_step import SCHEDULE
from examples.deformable_detr.attention import POINTS, Sizes
from examples.deformable_detr.model import Detector
from examples.deformable_detr.step import LOSSES, initial_state, train_step

Form = Callable[..., Array]  # of the value, the locations, the weights and `sizes=`


@dataclass(frozen=True)
class PlainOps:
    """The peers, under the signatures that the model and the step call."""

    for_values: Form
    for_gradients: Form

    def deformable_attention(
        self, value: Array, sizes: Sizes, locations: Array, weights: Array, *, from_logits: bool
    ) -> Array:
        # Like the kernel, this saves only its inputs. Otherwise each layer would keep gigabytes of samples.
        forward, backward = partial(self.for_values, sizes=sizes), partial(self.for_gradients, sizes=sizes)
        both = jax.custom_vjp(lambda *inputs: forward(*inputs))
        both.defvjp(lambda *inputs: (forward(*inputs), inputs), partial(_pull_back, backward))
        return both(value, locations, jax.nn.softmax(weights.astype(np.float32)) if from_logits else weights)

    @staticmethod
    def linear_sum_assignment(cost: Array, *, col_valid: Array) -> Any:
        col_to_row = jnp.where(col_valid, over_images(shortest_paths)(cost, col_valid), -1)
        paired = jnp.arange(cost.shape[1])[:, None] == col_to_row[:, None]
        return SimpleNamespace(col_to_row=col_to_row, row_to_col=jnp.where(paired.any(-1), paired.argmax(-1), -1))


def _pull_back(function: Callable[..., Array], inputs: Sequence[Array], cotangent: Array) -> tuple[Array, ...]:
    return jax.vjp(function, *inputs)[1](cotangent)


def _forms(gradient: bool) -> list[Form]:
    blends = shared.blends(gradient) + [shared.by_tap, shared.holding(shared.by_tap)] * (not gradient)
    gathers = [partial(attention.attention_by_gather, blend=blend, wide=gradient) for blend in blends]
    return [*gathers, partial(attention.attention_by_window, wide=gradient)]


def fastest_plain_ops(model: Detector, batch: int, image_size: Sequence[int]) -> PlainOps:
    """Times each form of the attention on one encoder layer, whose points lie within a few pixels of their query."""
    sizes = tuple(tuple(-(-side // (8 << level)) for side in image_size) for level in range(model.levels))
    centres = np.concatenate([(np.indices(size)[::-1].reshape(2, -1).T + 0.5) / size[::-1] for size in sizes])
    each = (batch, len(centres), model.heads)
    value = workloads.noise((*each, model.width // model.heads), model.dtype)
    offsets = workloads.noise((*each, model.levels * POINTS, 2), np.float32, 1) / np.float32(sizes[0][::-1])
    locations = jnp.asarray(np.float32(centres)[:, None, None] + offsets)
    inputs = jnp.asarray(value), locations, jnp.full(locations.shape[:-1], 1 / locations.shape[-2])

    def fastest(gradient: bool) -> Form:
        forms = _forms(gradient)
        functions = [partial(form, sizes=sizes) for form in forms]
        functions = [partial(_pull_back, function) for function in functions] if gradient else functions
        args = (inputs, inputs[0]) if gradient else inputs
        compiled = whole_step.compiled([jax.jit(function).lower(*args) for function in functions])
        seconds = [whole_step.median_seconds(function, args, 5) for function in compiled]
        times = ", ".join(f"{time * 1e3:.2f}" for time in seconds)
        print(f"The plain forms of one layer's {'gradients' if gradient else 'values'} take {times} ms.", flush=True)
        return forms[np.argmin(seconds)]

    return PlainOps(fastest(gradient=False), fastest(gradient=True))


def coco_detector(width: int, layers: int, dtype: str) -> Detector:
    transformer = {"levels": 4, "heads": 8, "encoder_layers": layers, "decoder_layers": layers, "queries": 300}
    return Detector(width, workloads.CLASSES, **transformer, dtype=dtype)


def main() -> None:
    args = whole_step.parse("detr_step", __doc__, batch=4, layers=6)
    model, scenes = coco_detector(args.width, args.layers, args.dtype), whole_step.coco_scenes(args.batch, args.size)
    state = initial_state(model, SCHEDULE, jax.random.key(0))
    whole_step.describe(args)
    plain_model = model.clone(ops=fastest_plain_ops(model, args.batch, args.size))
    print(f"Losses are {', '.join(LOSSES)}.")
    ours = train_step.lower(model, SCHEDULE, state, scenes)
    with jo.options(implementation="xla"):  # for `box_iou`, so that no kernel is left
        plain = train_step.lower(plain_model, SCHEDULE, state, scenes)
    whole_step.compare(ours, plain, (state, scenes), args.repeats)


if __name__ == "__main__":
    main()
