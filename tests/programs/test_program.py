import collections
import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jax_ops as jo
from tests.inputs import assert_close, assert_same, clustered_boxes, conv_norm, normal
from tests.programs.format_1 import with_gradient

KERNEL = normal(np.random.default_rng(5), 2, 3)


def smooth(x, lengths):
    return jnp.tanh(jo.row_conv(x, KERNEL, lengths=lengths)), lengths + 1


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "smooth.jaxops"
    (b,) = jax.export.symbolic_shape("b")
    jo.export_program(smooth, jax.ShapeDtypeStruct((b, 4, 3), np.float32), jax.ShapeDtypeStruct((b,), np.int32)).save(
        path
    )
    return jo.load_program(path)


@pytest.fixture
def reloaded(tmp_path):
    def through_a_file(*args, **options):
        jo.export_program(*args, **options).save(tmp_path / "program")
        return jo.load_program(str(tmp_path / "program"))

    return through_a_file


def arguments(rng, *batch):
    return normal(rng, *batch, 4, 3), rng.integers(2, 5, batch, np.int32)


@pytest.mark.parametrize("batch", [1, 5])
def test_runs_at_any_batch_size(device, rng, program, batch):
    args = arguments(rng, batch)
    for run in (program, jax.jit(program), jax.jit(lambda *args: jo.run_program(program, *args))):
        result = run(*args)
        assert result[0].devices() == {device}
        assert_close(result, smooth(*args))


def test_prints_its_arguments(program):
    assert repr(program) == "<Program smooth(args[0]: float32[b, 4, 3], args[1]: int32[b]) for cpu, cuda>"
    assert program.platforms == ("cpu", "cuda")


TRANSFORMS = {
    "grad": jax.grad,
    "jacfwd": jax.jacfwd,
    "hessian": jax.hessian,
    "reverse-twice": lambda f: jax.jacrev(jax.grad(f)),
    "reverse-of-forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "forward-twice": lambda f: jax.jacfwd(jax.jacfwd(f)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(lambda x: jax.lax.scan(lambda c, _: (c * f(c) / 9, None), x, length=2)[0].sum()),
    "vmap-of-grad": lambda f: lambda x: jax.vmap(jax.grad(f), 1, 2)(jnp.stack([x, -x, x * x], 1)),
    "grad-of-vmap": lambda f: jax.grad(lambda x: jax.vmap(jax.vmap(f))(jnp.stack([x, x * x])[None]).prod()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_is_part_of_a_larger_model(device, rng, program, name):
    x, lengths = arguments(rng, 2)
    got, expected = (
        jax.jit(TRANSFORMS[name](lambda x, run=run: (run(jnp.sin(x), lengths)[0] ** 2).sum()))(x)
        for run in (program, smooth)
    )
    assert_close(got, expected)


def test_gradients_match_finite_differences(device, rng, x64):
    args = normal(rng, 3, dtype=float), normal(rng, 3, dtype=np.complex128)
    program = jo.export_program(lambda x, z: (jnp.sin(x) * abs(z), jo.multiply(z, z)), *args, order=3)
    check_grads(program, args, order=2, modes=["fwd", "rev"])
    third = jax.grad(jax.grad(jax.grad(lambda t: program(t * np.ones(3), np.ones(3, complex))[0][0])))
    assert_close(third(0.5), -np.cos(0.5))


@pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
def test_takes_a_sharded_batch(rng, program, manual):
    mesh, args = Mesh(jax.devices("cpu"), "batch"), arguments(rng, 8)
    run = jax.shard_map(program, mesh=mesh, in_specs=P("batch"), out_specs=P("batch")) if manual else program
    got = jax.jit(jax.value_and_grad(lambda *a: run(*a)[0].sum()))(
        *jax.device_put(args, NamedSharding(mesh, P("batch")))
    )
    assert_close(got, jax.value_and_grad(lambda *a: smooth(*a)[0].sum())(*args))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_mesh_leaves_no_trace_in_a_program(rng, reloaded, kind):
    mesh, x = Mesh(jax.devices("cpu"), "batch", axis_types=kind), normal(rng, 4, 4, 3)
    placed = jax.device_put(x, NamedSharding(mesh, P("batch")))

    def run(x):
        return jnp.tanh(jo.row_conv(x, KERNEL))

    def transformed(function, x):
        return jax.grad(lambda x: function(x).sum())(x), jax.vmap(function)(jnp.stack([x] * 4, 1))

    with jax.set_mesh(mesh):
        program = reloaded(run, placed, order=1)
        found = transformed(program, placed)
    assert_close(found, transformed(run, x))
    assert_close(program(jax.device_put(x, jax.devices("cpu")[1])), run(x))


def test_weights_on_an_explicit_mesh_are_refused():
    weights = jax.device_put(
        np.ones(4), NamedSharding(Mesh(jax.devices("cpu"), "a", axis_types=AxisType.Explicit), P())
    )
    with pytest.raises(TypeError, match=r"closes over arrays on a mesh\. Fetch them"):
        jo.export_program(lambda x: x * weights, 1.0)


def test_a_first_call_in_an_eager_shard_map_leaks_nothing(rng, reloaded):
    args, spec = arguments(rng, 4), P("batch")
    program = reloaded(smooth, *(x[:1] for x in args), order=0)
    sharded = jax.shard_map(program, mesh=Mesh(jax.devices("cpu"), "batch"), in_specs=spec, out_specs=spec)
    assert_close(sharded(*args), smooth(*args))
    assert_close(program(*(x[:1] for x in args)), smooth(*(x[:1] for x in args)))


def test_like_restores_the_classes_of_an_optimisers_state(reloaded):
    optimiser = optax.adam(0.1)

    def step(state):
        updates, inner = optimiser.update(state[0], state[1])
        return optax.apply_updates(state[0], updates), inner

    state = ({"w": jnp.ones(3)}, optimiser.init({"w": jnp.ones(3)}))
    program = reloaded(step, state, order=0)
    assert_close(jax.lax.fori_loop(0, 2, lambda _, state: program(state, like=state), state), step(step(state)))
    with pytest.raises(TypeError, match=r"like must have the result's keys.*result\[0\]\['w'\]"):
        program(state, like=(None, state[1]))


def test_odd_keys_are_kept_or_refused(reloaded):
    renamed = collections.namedtuple("Odd", ["def", "b"], rename=True)
    assert reloaded(lambda x: {np.int64(3): renamed(x, x)}, 1.0, order=0)(2.0)[3]._0 == 2
    with pytest.raises(TypeError, match=r"must be strings or integers, got \(0, 1\)"):
        jo.export_program(lambda x: {(0, 1): x}, 1.0)


def test_stop_gradient_keeps_an_unused_slope_out(reloaded):
    program = reloaded(lambda x: (2 * x, jax.lax.stop_gradient(x).std()), np.ones(3, np.float32), order=1)
    assert jax.grad(lambda x: program(x)[0].sum())(np.ones(3, np.float32)).tolist() == [2, 2, 2]


def test_a_loaded_program_can_be_exported_and_saved_again(rng, program, reloaded):
    args = arguments(rng, 2)
    outer = reloaded(lambda *args: program(*args)[0].sum(), *args, order=1)
    assert_close(jax.grad(outer)(*args), jax.grad(lambda *args: smooth(*args)[0].sum())(*args))


def test_returns_our_result_types(device, rng, reloaded):
    def run(x, main, boxes, key):
        unit = jo.resnet_unit(x, main, training=True)
        drawn = jo.sample_matches(jo.match_boxes(boxes, boxes[:2]), key=key, num_samples=3)
        return {"unit": unit, "rest": [jo.nms(boxes, unit.y.ravel()[:6], 0.5), (drawn, None)]}

    args = normal(rng, 2, 3, 3, 2), conv_norm(rng, 3, 3, 2, 4), clustered_boxes(rng, 6), jax.random.key(3)
    got, expected = reloaded(run, *args, order=0)(*args), run(*args)
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    assert_close(got, expected)


def test_other_classes_are_dicts_and_named_tuples(reloaded):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:
        step: jax.Array
        loss: jax.Array

    pair = collections.namedtuple("Pair", "first second")
    program = reloaded(lambda state: pair(State(state.step + 1, state.loss / 2), {3: state.loss}), State(1, 1.0))
    for state in (State(1, 3.0), {"loss": 3.0, "step": 1}):
        result = program(state)
        assert result.first == {"step": 2, "loss": 1.5}
        assert result.second == {3: 3.0}


def test_keys_go_in_and_out(reloaded):
    key, stored = jax.random.key(1), jax.random.key(2)

    def run(key):
        return jax.random.split(key), jax.random.normal(stored)

    (keys, drawn), expected = reloaded(run, key)(key), run(key)
    assert (keys == expected[0]).all()
    assert_close(drawn, expected[1])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_weights_are_stored_once(rng, tmp_path, wrap):
    weights = jnp.asarray(normal(rng, 500, 500), jnp.bfloat16)
    run, x = wrap(lambda x: jnp.tanh(weights @ x)), normal(rng, 500) / 100
    jo.export_program(run, x).save(tmp_path / "program")
    assert weights.nbytes < (tmp_path / "program").stat().st_size < 1.1 * weights.nbytes
    assert_close(jo.load_program(tmp_path / "program")(x), run(x))


def test_another_process_needs_no_source(rng, program, tmp_path):
    x, lengths = arguments(rng, 3)
    program.save(tmp_path / "program")
    np.savez(tmp_path / "args.npz", x, lengths)
    script = (
        "import sys, jax, jax_ops as jo, numpy as np\n"
        "program, args = jo.load_program(sys.argv[1] + '/program'), np.load(sys.argv[1] + '/args.npz').values()\n"
        "np.save(sys.argv[1] + '/found.npy', jax.grad(lambda *a: jo.run_program(program, *a)[0].sum())(*args))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert_close(np.load(tmp_path / "found.npy"), jax.grad(lambda x: smooth(x, lengths)[0].sum())(x))


def test_a_function_with_only_a_reverse_rule_has_both_modes(reloaded):
    @jax.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (3 * cotangent,))
    program = reloaded(double, 1.0)
    assert jax.grad(program)(1.0) == jax.jacfwd(program)(1.0) == 3


def test_a_missing_derivative_says_why(reloaded):
    program = reloaded(lambda x: jax.lax.while_loop(lambda y: y < 10, lambda y: y * 2, x), 1.0, order=1)
    assert jax.jvp(program, (3.0,), (1.0,)) == (12, 4)
    with pytest.raises(NotImplementedError, match=r"no reverse derivative of order 1.*while_loop"):
        jax.grad(program)(3.0)
    with pytest.raises(NotImplementedError, match=r"no forward derivative of order 2. Export it with order=2"):
        jax.jacfwd(jax.jacfwd(program))(3.0)


def test_numbers_take_the_examples_dtype(reloaded):
    program = reloaded(lambda x, n: x * n, jnp.bfloat16(1), np.int8(1))
    assert_same(program(1.5, 2), jnp.bfloat16(3))


X, LENGTHS = np.ones((2, 4, 3), np.float32), np.ones(2, np.int32)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((X,), TypeError, r"structure: missing args\[1\]"),
        ((X, {"n": LENGTHS}), TypeError, r"missing args\[1\]; unexpected args\[1\]\['n'\]"),
        ((X[:, :3], LENGTHS), ValueError, r"args\[0\] must be float32\[b, 4, 3\], got float32\[2, 3, 3\]"),
        ((X[0], LENGTHS), ValueError, r"args\[0\] must be float32\[b, 4, 3\], got float32\[4, 3\]"),
        ((X, X[:, 0, 0]), TypeError, r"args\[1\] must be int32\[b\], got float32\[2\]"),
        ((X, LENGTHS[:1]), ValueError, r"the shapes \(2, 4, 3\), \(1,\) give no valid symbolic sizes"),
        ((X[:0], LENGTHS[:0]), ValueError, "no valid symbolic sizes"),
        ((X, "two"), TypeError, r"args\[1\] must"),
        ((jo.view(X), LENGTHS), TypeError, "a View cannot enter"),
    ],
)
def test_arguments_that_do_not_fit(program, args, error, message):
    with pytest.raises(error, match=f"^run_program: .*{message}"):
        program(*args)


def test_a_64_bit_program_needs_x64():
    with jax.enable_x64(True):
        program = jo.export_program(jnp.sin, np.ones(2), order=0)
    with pytest.raises(TypeError, match="float64 arrays, so it needs jax_enable_x64"):
        program(np.ones(2))


def test_a_program_for_one_platform_is_refused_on_the_other():
    program = jo.export_program(jnp.sin, 1.0, platforms=["cuda"], order=0)
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match=r"^run_program: .*cuda.*cpu"):
        program(1.0)


def test_bad_calls():
    with pytest.raises(TypeError, match="export_program: fn must be callable"):
        jo.export_program(X)
    for platforms in (["gpu"], ["CUDA"], ["cpu,cuda"], [], [3]):
        with pytest.raises(ValueError, match=r"export_program: each of platforms must .*cuda.*tpu"):
            jo.export_program(jnp.sin, X, platforms=platforms)
    with pytest.raises(TypeError, match="closes over a traced value"):
        jax.jit(lambda y: jo.export_program(lambda x: x + y, X) and y)(X)
    with pytest.raises(TypeError, match="call load_program first"):
        jo.run_program("model.jaxops", X)


@pytest.mark.parametrize("platforms", [["cpu"], ["cpu", "cuda"]])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("debug.print", lambda x: jax.debug.print("{}", x) or x),
        ("debug.callback", lambda x: jax.debug.callback(print, x, ordered=True) or x),
        ("pure_callback", lambda x: jax.pure_callback(np.sin, x, x)),
    ],
)
def test_a_callback_is_named(name, call, platforms):
    with pytest.raises(ValueError, match=f"^export_program: fn uses jax.{name}, and a program cannot call back"):
        jo.export_program(lambda x: jax.lax.map(call, x), np.ones(2, np.float32), platforms=platforms)


def test_a_callback_in_a_gradient_is_named():
    program = jo.export_program(with_gradient(lambda g: jax.debug.print("{}", g) or g), 1.0, order=1)
    with pytest.raises(NotImplementedError, match=r"no reverse derivative of order 1.*jax\.debug\.print"):
        jax.grad(program)(1.0)
