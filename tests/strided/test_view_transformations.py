"""A transformation of a View gives what it gives for the array that the View stands for, or is refused."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from tests.inputs import assert_same, normal
from tests.strided import oracle

SQUARE = np.arange(9, dtype=np.float32).reshape(3, 3)

# Each takes a View or an array, whose axes all have the same size so that no shape gives a wrong axis away.
PICKS = {
    "whole": lambda v: v,
    "last reversed": lambda v: v[..., ::-1],
    "first reversed": lambda v: v[::-1],
    "transposed": lambda v: v.T,
    "last dropped": lambda v: v[..., 1],
    "first dropped": lambda v: v[1],
    "last added": lambda v: v[..., None],
    "first added": lambda v: v[None],
    "last dropped and another reversed": lambda v: v[..., ::-1, 1],
    "diagonal": lambda v: v.diagonal(0, -2, -1),
}
each_pick = pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)


def cube(rank, side=3):
    return jnp.arange(side**rank, dtype=np.float32).reshape((side,) * rank)


def elements(v):
    """Read on the host from the layout, which saves compiling a copy for each."""
    return np.asarray(v.base).ravel()[oracle.places(v.shape, v.strides, v.offset)]


def unless_refused(call):
    try:
        return call()
    except (ValueError, IndexError):
        return None


@each_pick
@pytest.mark.parametrize("rank", [2, 3])
def test_vmap_takes_the_views_own_axis_or_refuses(pick, rank):
    v, expected = pick(jo.view(cube(rank))), pick(np.asarray(cube(rank)))
    for axis in range(-4, 4):
        got = unless_refused(lambda: elements(jax.vmap(lambda item: item, in_axes=axis)(v)))  # noqa: B023
        if got is not None:
            assert_same(got, np.moveaxis(expected, axis, 0))


@pytest.mark.parametrize("axis", [0, 1, -2, -3])
def test_vmap_maps_any_batch_axis(device, axis):
    got = jax.vmap(jo.View.copy, in_axes=axis)(jo.view(cube(3))[..., ::-1])
    assert_same(got, np.moveaxis(cube(3)[..., ::-1], axis, 0))


@each_pick
@pytest.mark.parametrize(("rank", "count"), [(2, 3), (3, 3), (2, 1), (2, 9)])
def test_vmap_puts_its_axis_where_it_is_asked_to_or_refuses(pick, rank, count):
    x = np.float32([cube(rank) + 100 * i for i in range(count)])
    expected = np.stack([pick(item) for item in x])
    for axis in range(-5, 5):
        got = unless_refused(lambda: elements(jax.vmap(lambda item: pick(jo.view(item)), out_axes=axis)(x)))  # noqa: B023
        if got is not None:
            assert_same(got, np.moveaxis(expected, 0, axis))
        else:
            assert axis not in (0, -1) and not (expected.ndim == x.ndim and -x.ndim <= axis < x.ndim)


def test_a_view_that_vmap_returned_is_read_and_mapped_again(device):
    v = jax.vmap(lambda row: jo.view(row)[::-1], out_axes=1)(SQUARE)
    assert_same((v.copy(), jo.add(v, 0), jax.jit(jo.View.copy)(v)), (SQUARE[:, ::-1].T,) * 3)
    assert_same(jax.vmap(jo.View.copy, in_axes=1)(v), SQUARE[:, ::-1])


def test_a_layout_that_runs_across_the_new_axis_is_refused():
    v = jax.vmap(lambda item: jo.view(item).as_strided((2, 4), (1, 1)), out_axes=1)(cube(3))
    for read in (jo.View.copy, lambda v: jo.add(v, 0), lambda v: v.shape):
        with pytest.raises(ValueError, match=r"^View: base must keep the axes \(3, 3\) .* transform its .copy"):
            read(v)
    assert repr(v).startswith("View(Array(")


@each_pick
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev, jax.hessian])
def test_jacobians_of_a_function_that_returns_a_view(pick, jacobian):
    def product(x):
        return x @ SQUARE @ x

    got = jax.jit(jacobian(lambda x: pick(jo.view(product(x)))))(SQUARE)
    whole = np.asarray(jax.jit(jacobian(product))(SQUARE))
    assert_same(elements(got), whole.reshape(9, *whole.shape[2:])[pick(np.arange(9).reshape(3, 3))])


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobians_with_respect_to_a_view(device, jacobian):
    got = jacobian(lambda v: v.copy() @ SQUARE[1])(jo.view(SQUARE).T[::-1])
    assert_same(got.copy(), jacobian(lambda x: x @ SQUARE[1])(SQUARE.T[::-1]))


@each_pick
def test_loops_split_and_stack_the_first_axis_or_refuse(pick):
    x = cube(3)
    got = unless_refused(lambda: elements(jax.lax.map(lambda item: item, pick(jo.view(x)))))
    if got is not None:
        assert_same(got, pick(np.asarray(x)))
    stacked = jax.lax.map(lambda item: pick(jo.view(item)), x)
    assert_same(elements(stacked), np.stack([pick(item) for item in np.asarray(x)]))


def test_lax_map_splits_a_view_into_batches(device):
    assert_same(jax.lax.map(jo.View.copy, jo.view(SQUARE)[:, ::-1], batch_size=2), SQUARE[:, ::-1])


def test_a_view_is_carried_chosen_and_differentiated(device):
    def run(v):
        def step(v, _):
            return jax.lax.cond(v.copy().sum() > 0, lambda: jo.view(2 * v.base)[:, 1], lambda: v), None

        return jax.lax.scan(jax.checkpoint(step), v, length=2)[0]

    v = jo.view(SQUARE)[:, 1]
    assert_same(jax.jvp(run, (v,), (v,))[1].copy(), 4 * SQUARE[:, 1])
    assert jax.grad(lambda v: run(v).copy().sum())(v).base.tolist() == [[0, 4, 0]] * 3
    assert jax.eval_shape(run, v).shape == (3,)


@each_pick
@pytest.mark.parametrize("move", [lambda x: x.swapaxes(0, 1), lambda x: x[:, 0], lambda x: x[..., None], jnp.transpose])
def test_tree_map_moves_the_views_own_axes_or_refuses(pick, move):
    got = unless_refused(lambda: elements(jax.tree.map(move, pick(jo.view(cube(3))))))
    if got is not None:
        assert_same(got, move(pick(np.asarray(cube(3)))))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_views_are_split_along_batch_axes_only(rng, kind):
    mesh, x = jax.make_mesh((2,), ("a",), (kind,), devices=jax.devices("cpu")[:2]), normal(rng, 4, 4)
    rows, columns = NamedSharding(mesh, P("a")), NamedSharding(mesh, P(None, "a"))
    v = jo.view(jax.device_put(x, rows))[:, ::-1]
    assert_same(jax.vmap(jo.View.copy)(v), x[:, ::-1])
    for mapped in (jax.vmap(lambda item: item[1:]), jax.jit(jax.vmap(lambda item: item[1:]))):
        assert_same(mapped(v).copy(), x[:, -2::-1])
    with jax.set_mesh(mesh):
        assert_same(jax.grad(lambda v: v.copy().sum())(v).base, np.ones_like(x))
    assert_same(jax.shard_map(lambda v: v[:, 1:], mesh=mesh, in_specs=P("a"), out_specs=P("a"))(v).copy(), x[:, -2::-1])
    assert_same(elements(jax.device_put(jo.view(x).T, columns)), x.T)
    with pytest.raises(ValueError, match=r"^View: base must keep the axes \(4,\)|^in_specs"):
        split = jax.shard_map(jo.View.copy, mesh=mesh, in_specs=columns.spec, out_specs=columns.spec)
        split(jax.device_put(v, columns))
    with pytest.raises(ValueError, match=r"^View: base must keep the axes \(2, 4\)"):
        jax.shard_map(lambda x: jo.view(x)[::-1], mesh=mesh, in_specs=P("a"), out_specs=P("a"))(v.base).copy()


def test_a_view_with_a_symbolic_batch_is_mapped():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32)
    program = jo.export_program(lambda x: jax.vmap(jo.View.copy)(jo.view(x)[:, ::-1]), shape, order=0)
    assert_same(program(SQUARE), SQUARE[:, ::-1])


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
def test_comparisons_are_elementwise(device, compare):
    v = jo.view(SQUARE).T
    for other, plain in [(4, 4), (SQUARE, SQUARE), (jnp.asarray(SQUARE), SQUARE), (v.T, SQUARE), (v, SQUARE.T)]:
        assert_same(compare(v, other), compare(SQUARE.T, plain))
        assert_same(compare(other, v), compare(plain, SQUARE.T))
    assert_same(jax.jit(lambda v: compare(v, 4))(v), compare(SQUARE.T, 4))


def test_truth_membership_and_iteration_are_those_of_an_array(device):
    v = jo.view(SQUARE)
    assert [bool(x) for x in (v[0, :1], v[0, 1:2], v[0, 0], v[0, 1])] == [False, True, False, True]
    assert [4 in v, 4 in v[0], 4 in v[1]] == [True, False, True]
    assert [row.offset for row in v] == [0, 3, 6]
    with pytest.raises(ValueError, match="truth value"):
        bool(v)
    with pytest.raises(TypeError, match="no axes"):
        list(v[0, 0])
    with pytest.raises(TypeError, match="unhashable"):
        hash(v)


@pytest.mark.parametrize("read", [jnp.sum, jnp.asarray, lambda v: jnp.stack([v, v]), lambda v: jnp.array([v, v])])
def test_jax_numpy_reads_the_elements(device, read):
    assert_same(read(jo.view(SQUARE).T[1:]), read(jnp.asarray(SQUARE.T[1:])))
