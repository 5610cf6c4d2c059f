"""A program's derivatives, against those that JAX gives for the function itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from tests.inputs import assert_close, normal
from tests.programs.format_1 import with_gradient

V = np.float32([1.3, 0.6])


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))


@jax.custom_vjp
def always_reversed(x):
    return x


always_reversed.defvjp(lambda x: (always_reversed(x), None), lambda _, cotangent: (always_reversed(-cotangent),))

MODES = {"f": jax.jacfwd, "r": jax.jacrev}
# For each function, the modes that JAX itself has for it, innermost first.
RULES = {
    "stop_gradient": (lambda v: v * jax.nn.relu(jax.lax.stop_gradient(v[::-1]) * v), "ff fr rf rr"),
    "straight-through": (lambda v: straight_through(v) * v[::-1] ** 2, "ff fr rf rr"),
    "reversal": (lambda v: with_gradient(jnp.negative)(v) * v[::-1] ** 2, "rf rr"),
    "reversal-that-calls-itself": (lambda v: always_reversed(v) * v[::-1] ** 2, "rr"),
    "clipping": (lambda v: with_gradient(lambda g: jnp.clip(g, -1, 1))(v**3) * v[::-1], "rf rr"),
}


def nest(modes, function):
    """Each level squares what it gets, so that values and cotangents are differentiated too."""
    for mode in modes:
        function = MODES[mode](lambda *args, inner=function: (inner(*args) ** 2).sum())
    return function


@functools.cache
def exported(name):
    return jo.export_program(RULES[name][0], V)


@pytest.mark.parametrize(("name", "modes"), [(name, m) for name, (_, modes) in RULES.items() for m in modes.split()])
def test_custom_rules_hold_in_every_mix_of_modes(device, name, modes):
    assert_close(*(jax.jit(nest(modes, run))(V) for run in (exported(name), RULES[name][0])))


@pytest.mark.parametrize("name", ["stop_gradient", "straight-through"])
def test_the_third_order(name):
    function = RULES[name][0]
    program = jo.export_program(function, V, order=3)
    for modes in ("rrr", "frf"):
        assert_close(*(jax.jit(nest(modes, run))(V) for run in (program, function)))


def test_a_gradient_comes_with_the_value_that_the_rule_gives():
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x + 1, None), lambda _, cotangent: (cotangent,))
    program = jo.export_program(function, 1.0, order=1)
    assert (program(1.0), *jax.value_and_grad(program)(1.0)) == (1, 2, 1)


def test_a_program_keeps_the_rules_of_one_inside_it():
    outer = jo.export_program(lambda v: exported("reversal")(v), V)
    assert_close(*(jax.jit(nest("rr", run))(V) for run in (outer, RULES["reversal"][0])))


def test_a_derivative_for_a_vector_needs_no_higher_order():
    def for_vectors(run):
        pull_back, push = jax.vjp(run, V)[1], jax.linearize(run, V)[1]
        return jax.jacrev(pull_back)(V), jax.jacrev(push)(V), jax.linear_transpose(push, V)(V)

    function = RULES["straight-through"][0]
    assert_close(for_vectors(jo.export_program(function, V, order=1)), for_vectors(function))
    clipped = jo.export_program(RULES["clipping"][0], V, order=1)
    with pytest.raises(NotImplementedError, match=r"not linear in the cotangent.*order=2"):
        jax.jacrev(jax.vjp(clipped, V)[1])(V)
    with pytest.raises(NotImplementedError, match="not known to be linear in its arguments"):
        jax.linear_transpose(clipped, V)(V)


def test_a_rule_that_only_the_outer_derivative_reaches():
    def penalty(run):
        return jax.grad(lambda w: jax.grad(run)(1.5, w) ** 2)(1.3)

    def with_rule(rule):
        return lambda x, w: x**2 * rule(w)

    assert_close(penalty(jo.export_program(with_rule(always_reversed), 1.0, 1.0)), penalty(with_rule(always_reversed)))
    program = jo.export_program(with_rule(straight_through), 1.0, 1.0)
    assert jax.grad(jax.grad(program))(1.5, 1.3) == 2
    for run in (program, jo.export_program(lambda x, w: program(x, w), 1.0, 1.0)):
        with pytest.raises(
            NotImplementedError, match=r"rule of straight_through .* calling the custom function itself"
        ):
            penalty(run)


def test_a_determinant_that_only_the_outer_derivative_reaches():
    def flow(x, w):
        return ((w @ x) ** 2).sum() * jnp.linalg.det(w)

    def penalty(run):
        return jax.jit(jax.grad(lambda w: (jax.grad(run)(x, w) ** 2).sum()))(w)

    x, w = np.ones(4, np.float32), np.float32(np.eye(4) + np.tri(4).T / 4)
    assert_close(penalty(jo.export_program(flow, x, w)), penalty(flow))


def by_differences(primals, tangents):
    value = (primals[0] + primals[1]) ** 2
    return value, ((primals[0] + tangents[0] / 8 + (primals[1] + tangents[1] / 8)) ** 2 - value) * 8


MIXING = {
    "differences": by_differences,
    "stack": lambda primals, tangents: tuple(2 * jnp.stack([primals[1], tangents[1]])),
    "sort": lambda primals, tangents: jax.lax.sort((primals[1], tangents[1])),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_rule_may_mix_values_with_tangents(device, name):
    ruled = jax.custom_jvp(lambda x, w: MIXING[name]((x, w), (x, w))[0])
    ruled.defjvp(MIXING[name])

    def function(x, w):
        return x * ruled(x, w)

    program = jo.export_program(function, V, V, order=1)
    assert_close(*(jax.jvp(lambda x, run=run: run(x, V), (V,), (V,)) for run in (program, function)))


@pytest.mark.parametrize("combine", [jnp.add, jnp.subtract])
def test_a_term_added_to_a_missing_cotangent_is_refused(combine):
    decay = jax.custom_vjp(lambda a, b: (a, b))
    decay.defvjp(lambda *x: (x, x), lambda x, g: tuple(map(combine, g, x)))
    program = jo.export_program(decay, V, V, order=1)
    with pytest.raises(NotImplementedError, match=r"adds a term to the cotangent.*0 \* result"):
        jax.grad(lambda b: program(V, b)[0].sum())(V)
    expected = jax.grad(lambda *x: decay(*x)[0].sum(), (0, 1))(V, V)

    def with_both(*x):
        a, b = program(*x)
        return a.sum() + 0 * b.sum()

    assert_close(jax.grad(with_both, (0, 1))(V, V), expected)


@pytest.mark.parametrize("solver", ["cg", "bicgstab", "gmres"])
def test_an_unused_solver_adds_nothing_of_its_guess(solver):
    def function(x, w):
        solved, _ = getattr(jax.scipy.sparse.linalg, solver)(np.float32([[3, 1], [1, 9]]), w, V, maxiter=1)
        return x * w, x + solved

    program = jo.export_program(function, V, V, order=1, platforms=["cpu"])
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(jax.grad(lambda w: program(V, w)[0].sum())(V), V)
        assert_close(jax.jvp(lambda x: program(x, V)[1], (V,), (V,))[1], V)


def singular(x, w):
    """At `x = 1` and `w = 0`, the derivatives of "std" and those for `w` are not finite."""
    total = (x**3).sum() + jnp.sqrt(w).sum()
    return {"loss": total * total, "std": x.std(), "root": jnp.sqrt(w)}


def in_a_loop(x, w):
    def step(carry, scale):
        found = singular(x * scale, w)
        return jax.tree.map(jnp.add, carry, found), found["std"]

    return jax.lax.scan(step, jax.tree.map(jnp.zeros_like, singular(x, w)), jnp.float32([1, 2]))[0]


def with_joint_clipping(x, w):
    function = jax.custom_vjp(lambda a, b: (a, b))
    function.defvjp(
        lambda a, b: (function(a, b), None), lambda _, g: tuple(y / jnp.maximum(abs(g[1]).max(), 1) for y in g)
    )
    a, b = function(x, x)
    return singular(a, w) | {"std": b.std()}


SINGULAR = {
    "plain": (singular, "n", "f r ff rf fr rr"),
    "scan": (in_a_loop, "n", "f r"),
    "cond": (lambda x, w: jax.lax.cond(x[0] > 0, jax.checkpoint(singular), singular, x, w), "3", "f r"),
    "custom-rule": (with_joint_clipping, "3", "r rr"),
}
X, W = np.ones(3, np.float32), np.zeros(3, np.float32)


@pytest.mark.parametrize("name", SINGULAR)
def test_what_nobody_asked_about_spreads_no_nan(device, name):
    def derivatives(run):
        def loss(x):
            return run(x, W)["loss"]

        return [nest(modes, loss)(X) for modes in mixes.split()]

    function, size, mixes = SINGULAR[name]
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(size), np.float32)
    program = jo.export_program(function, shape, shape, order=len(mixes.split()[-1]))
    got, expected = (jax.jit(functools.partial(derivatives, run))() for run in (program, function))
    assert np.isfinite(expected).all()
    assert_close(got, expected)


def test_a_kernel_with_two_gradients_spreads_no_nan(device):
    def function(x, w):
        return x * w, jnp.sqrt(jo.row_conv(x, w) - 2)

    def mixed(run):
        return jax.grad(lambda x: jax.jvp(lambda w: run(x, w)[0], (ones,), (ones,))[1].sum())(ones)

    ones = np.ones((2, 2), np.float32)
    assert_close(mixed(jo.export_program(function, ones, ones)), ones)


def test_zeros_stay_symbolic_around_a_program():
    program = jo.export_program(singular, X, W, order=1)
    assert jax.grad(lambda w: program(jnp.sqrt(w - 1), w)["root"].sum())(X).tolist() == [0.5] * 3
    assert jax.jvp(lambda x: (x + jnp.sqrt(program(x, W)["root"])).sum(), (X,), (X,))[1] == 3


def test_a_nan_that_was_asked_for_is_kept():
    program = jo.export_program(singular, X, W, order=1)
    assert np.isnan(jax.grad(lambda x: program(x, W)["std"])(X)).all()
    assert np.isposinf(jax.grad(lambda w: program(X, w)["loss"])(W)).all()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_batch_stays_sharded_through_a_kernel(rng, kind):
    def function(x, w):
        return jnp.tanh(jo.row_conv(x, w)), w * x.sum()

    def both(run, x, w):
        return run(x, w), jax.grad(lambda *args: (run(*args)[0] ** 2).sum(), (0, 1))(x, w)

    x, w, mesh = normal(rng, 8, 5, 3), normal(rng, 2, 3), Mesh(jax.devices("cpu"), "batch", axis_types=kind)
    program, placed = jo.export_program(function, x, w, order=1), jax.device_put(x, NamedSharding(mesh, P("batch")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(functools.partial(both, program)).lower(placed, w).compile()
        found = compiled(placed, w)
    assert "all-gather" not in compiled.as_text()
    assert all(side[0].sharding.is_equivalent_to(placed.sharding, 3) for side in found)
    assert_close(found, both(function, x, w))


def test_removing_terms_keeps_a_batch_sharded():
    x = jax.device_put(np.ones((8, 3), np.float32), NamedSharding(Mesh(jax.devices("cpu"), "batch"), P("batch")))

    def function(x):
        """JAX's Cholesky kernel has a sharding rule, which must outlast the export."""
        return jax.lax.linalg.cholesky(x[..., None, None] ** 4), x.std(1)

    program = jo.export_program(function, x, order=1)
    gradient = jax.jit(jax.grad(lambda x: program(x)[0].sum())).lower(x).compile()
    assert "all-gather" not in gradient.as_text()
    assert gradient(x).sharding.is_equivalent_to(x.sharding, 2)
    assert (gradient(x) == 2).all()
