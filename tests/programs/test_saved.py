"""Programs that were saved by earlier builds, on a machine without a GPU, still give their answers.

If one fails, a kernel's name, operands or attributes have changed. docs/programs.md says what to do instead.
"""

import re

import jax
import numpy as np
import pytest

import jax_ops as jo
from tests.contract_table import CASES
from tests.inputs import assert_close
from tests.programs import record

NAMES = sorted(path.stem for path in record.FOLDER.glob("*.npz"))


def recorded(name):
    with np.load(record.FOLDER / f"{name}.npz") as arrays:
        return [[arrays[key] for key in arrays if key.startswith(side)] for side in ("in", "out")]


@pytest.mark.parametrize("name", NAMES)
def test_gives_its_recorded_answers(device, name):
    inputs, outputs = recorded(name)
    result = jo.load_program(record.FOLDER / f"{name}.jaxops")(*inputs)
    assert jax.tree.leaves(result)[0].devices() == {device}
    assert_close(record.plain(result), outputs)


def test_every_row_and_every_kernel_is_in_a_saved_program():
    assert {case.name for case in CASES if case.kernels} <= set(NAMES), record.__doc__
    called = set()
    for name in NAMES:
        program, inputs = jo.load_program(record.FOLDER / f"{name}.jaxops"), recorded(name)[0]
        called.update(re.findall(r"custom_call @jax_ops_(\w+)", jax.jit(program).lower(*inputs).as_text()))
    assert called == {kernel.op for kernel in jo.kernels()}


def test_format_1_opens_whole(device):
    program = jo.load_program(record.FOLDER / "format-1.jaxops")
    run, (inputs, key) = record.model()
    got, expected = program(inputs, key), run(inputs, key)
    assert jax.tree.structure(got["ours"]) == jax.tree.structure(expected["ours"])
    assert got["others"][0] is None
    assert got["others"][2]._fields == ("sign", "logabsdet")
    assert_close(record.plain(got), record.plain(expected))

    def derivatives(function):
        def loss(x):
            return function(inputs | {"x": x}, key)["loss"]

        x = inputs["x"]
        return jax.jvp(loss, (x,), (x,)), jax.jvp(jax.grad(loss), (x,), (x,))

    assert_close(jax.jit(lambda: derivatives(program))(), jax.jit(lambda: derivatives(run))())
