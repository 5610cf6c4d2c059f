"""Programs that were saved by earlier builds, on a machine without a GPU, still give their answers.

If one fails, a kernel's name, operands or attributes have changed. docs/programs.md says what to do instead.
"""

import hashlib
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from tests.inputs import assert_close
from tests.programs import format_1, record
from tests.programs.test_derivatives import MODES, V, nest
from tests.specs import CASES

NAMES = sorted(path.stem for path in record.FOLDER.glob("*.npz"))


@pytest.fixture(autouse=True)
def _expired(monkeypatch):
    """JAX reads its own format for only six months."""

    def refuse(*_):
        raise ValueError("too old")

    monkeypatch.setattr(jax.export, "deserialize", refuse)
    monkeypatch.setattr("jax._src.export.serialization.deserialize", refuse)


def load(name):
    return jo.load_program(record.FOLDER / f"{name}.jaxops")


@pytest.fixture(params=["0.10.2", "0.11.2", "0.12.2"])
def writer(request):
    if jax.__version_info__ < tuple(map(int, request.param.split("."))):
        pytest.skip("was written by a later JAX")
    return request.param


def recorded(name):
    with np.load(record.FOLDER / f"{name}.npz") as arrays:
        return [[arrays[key] for key in arrays if key.startswith(side)] for side in ("in", "out")]


@pytest.mark.parametrize("name", NAMES)
def test_gives_its_recorded_answers(device, name):
    inputs, outputs = recorded(name)
    result = load(name)(*inputs)
    assert jax.tree.leaves(result)[0].devices() == {device}
    assert_close(record.plain(result), outputs)


def test_every_case_and_every_kernel_is_in_a_saved_program():
    assert {case.name for case in CASES if case.kernels} <= set(NAMES), record.__doc__
    called = set()
    for name in NAMES:
        program, inputs = load(name), recorded(name)[0]
        called.update(re.findall(r"custom_call @jax_ops_(\w+)", jax.jit(program).lower(*inputs).as_text()))
    assert called == {kernel.op for kernel in jo.kernels()} - {"cast_many"}  # which is exported as a `cast` a leaf


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_opens_whole(device, version):
    program = load(f"format-{version}")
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


def test_format_2_keeps_static_fields_and_rules(device):
    def penalty(run):
        return jax.jit(nest("rr", lambda x: run(format_1.Layer(x, record.STATIC), 0.3)))(V)

    program = load("format-2-nested")
    assert_close(penalty(program), penalty(record.with_rules))
    with pytest.raises(ValueError, match="has the static fields"):
        program(format_1.Layer(V, (5.0, *record.STATIC[1:])), 0.3)
    with pytest.raises(NotImplementedError, match="custom rule"):
        jax.grad(lambda w: jax.grad(lambda x: program({"x": x}, w).sum())(V).sum())(0.3)


def test_format_1_with_symbolic_sizes_and_keys(device, writer, tmp_path):
    x, key = jnp.ones((4, 2)), jax.random.key(3, impl="rbg")
    load(f"format-1-symbolic-{writer}").save(tmp_path / "format-2")
    for program in (load(f"format-1-symbolic-{writer}"), jo.load_program(tmp_path / "format-2")):
        assert_close(record.plain(program(x, key)), record.plain(jax.jit(format_1.symbolic)(x, key)), 1e-3)
    with pytest.raises(ValueError, match="no valid symbolic sizes"):
        program(x[:3], key)
    # The derivative of the unused "std" is NaN here.
    assert_close(*(jax.grad(lambda x, run=run: run(x, key)["loss"])(x) for run in (program, format_1.symbolic)))


def test_format_1_with_a_mesh(writer):
    program, x = load(f"format-1-sharded-{writer}"), np.arange(8, dtype=np.float32)
    placed = jax.device_put(x, NamedSharding(Mesh(jax.devices("cpu"), "batch"), P("batch")))
    assert program(placed, 0.0).tolist() == [56, 84]
    assert jax.jit(jax.grad(lambda x: program(x, 0.0).sum()))(placed).tolist() == (2 * x).tolist()
    with pytest.raises(ValueError, match="names a mesh of 4 devices, and the call has 1"):
        program(x, 0.0)


def test_format_1_with_an_effect_in_a_process_that_has_not_loaded_lapack(writer):
    script = "import sys, jax_ops as jo\nprint(jo.load_program(sys.argv[1])(jo.cast([[9]], 'float32')).item())"
    command = [sys.executable, "-c", script, record.FOLDER / f"format-1-effectful-{writer}.jaxops"]
    assert float(subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"})) == 3


def test_a_kernel_that_jax_has_dropped_is_named(tmp_path):
    data = (record.FOLDER / "format-1-effectful-0.10.2.jaxops").read_bytes()[:-32].replace(b"spotrf", b"sgone_")
    (tmp_path / "program").write_bytes(data + hashlib.sha256(data).digest())
    program = jo.load_program(tmp_path / "program")
    with (
        jax.default_device(jax.devices("cpu")[0]),
        pytest.raises(NotImplementedError, match="calls lapack_sgone__ffi, "),
    ):
        program(np.ones((1, 1), np.float32))


@pytest.mark.parametrize("outer", MODES)
def test_format_1_with_an_asymmetric_second_derivative(device, outer):
    def penalty(run):
        def size(point):
            return sum((abs(x) ** 2).sum() for x in jax.grad(run, (0, 1))(point[:2], jax.lax.complex(*point[2:])))

        return jax.jit(MODES[outer](size))(np.float32([1.3, 3, 0.5, -2]))

    assert_close(penalty(load("format-1-reversal")), penalty(format_1.reversal))


def test_format_1_refuses_to_differentiate_a_nonlinear_gradient_for_its_cotangent():
    program = load("format-1-clipped")
    assert_close(*(nest("r", jax.grad(lambda v, f=f: (f(v) * 2).sum()))(V) for f in (program, format_1.clipped)))
    with pytest.raises(NotImplementedError, match="not linear in the cotangent"):
        nest("rr", program)(V)


def test_format_1_does_not_guess_static_fields():
    program, layer = load("format-1-scaled"), format_1.Layer(jnp.ones(2), 2.0)
    assert program({"x": layer.x}).tolist() == [2, 2]
    with pytest.raises(TypeError, match=r"format 1 did not store .* export_program\(program, \*args\)"):
        program(layer)
    renewed = jo.export_program(program, layer, order=1)
    assert jax.grad(lambda layer: renewed(layer).sum())(layer).x.tolist() == [2, 2]
    with pytest.raises(ValueError, match="has the static fields"):
        renewed(format_1.Layer(layer.x, 5.0))


def test_a_stored_plain_form_is_known_to_be_linear(device):
    def total(x):
        quotient, zero = load("format-2-plain")(x, 4.0, 0.0)
        return quotient + jnp.sqrt(zero)

    assert [float(x) for x in jax.jvp(total, (2.0,), (1.0,))] == [0.5, 0.25]
