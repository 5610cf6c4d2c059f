import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from tests.inputs import assert_close, assert_same, normal, python
from tests.strided import oracle

READERS = {
    "cast": lambda v: jo.cast(v, jnp.float16),
    "add": lambda v: jo.add(v, v),
    "subtract": lambda v: jo.subtract(1, v),
    "multiply": lambda v: jo.multiply(v, 2),
    "divide": lambda v: jo.divide(v, 3),
}


def draw_step(draw, where, length):
    """An operation on a View, and its result on `where`, which holds each element's place in the base."""
    rank = where.ndim
    axes = st.integers(-rank, rank - 1)
    kinds = ["index", "index", "transpose", "T", "broadcast", "restride"] + ["unfold"] * (
        where.size > 0 and 0 < rank < 6
    )
    kind = draw(st.sampled_from(kinds + ["diagonal"] * (rank > 1)))
    if kind == "index":
        key = draw(basic_indices(where.shape, allow_newaxis=True, max_dims=6))
        return lambda v: v[key], np.asarray(where[key])
    if kind == "transpose":
        order = draw(st.permutations(range(rank)))
        return lambda v: v.transpose(order), where.transpose(order)
    if kind == "broadcast":
        shape = [2] * draw(st.integers(0, rank < 6)) + [draw(st.integers(1, 3)) if n == 1 else n for n in where.shape]
        return lambda v: v.broadcast_to(shape), np.broadcast_to(where, shape)
    if kind == "unfold":
        axis = draw(axes)
        size, step = draw(st.integers(1, where.shape[axis])), draw(st.integers(1, 3))
        return lambda v: v.unfold(size, step, axis=axis), oracle.unfold(where, size, step, axis)
    if kind == "diagonal":
        options = draw(st.integers(-3, 3)), *draw(st.permutations(range(rank)))[:2]
        return lambda v: v.diagonal(*options), where.diagonal(*options)
    if kind == "restride":
        layout = (2, (length + 1) // 2), (-(length // 2), 1), length // 2
        return lambda v: v.as_strided(*layout), oracle.places(*layout)
    return lambda v: v.T, where.T


def draw_chain(data):
    shape = data.draw(array_shapes(min_dims=0, max_dims=4, max_side=6))
    x = normal(np.random.default_rng(0), *shape)
    where, steps = np.arange(x.size).reshape(shape), []
    for _ in range(data.draw(st.integers(1, 5))):
        step, where = draw_step(data.draw, where, x.size)
        steps.append(step)

    def chain(x):
        v = jo.view(x)
        for step in steps:
            v = step(v)
        return v

    return x, chain, where


@settings(max_examples=400)
@given(st.data())
def test_chains_have_the_layouts_of_numpy(data):
    x, chain, where = draw_chain(data)
    v = chain(x)
    assert (v.shape, v.ndim, v.size, v.dtype) == (where.shape, where.ndim, where.size, x.dtype)
    assert (oracle.places(v.shape, v.strides, v.offset) == where).all()


@given(st.data())
def test_chains_are_read_and_differentiated(device, data):
    x, chain, where = draw_chain(data)
    rng, expected = np.random.default_rng(1), np.asarray(x.ravel()[where])
    y, g = normal(rng, *where.shape[-1:]), normal(rng, *where.shape)

    @jax.jit
    def run(x, y):
        product, pull = jax.vjp(lambda x, y: jo.multiply(chain(x), y), x, y)
        return (chain(x).copy(), jo.cast(chain(x), jnp.float16), product), pull(g)

    values, gradients = run(x, y)
    assert_same(values, (expected, expected.astype(np.float16), expected * y))
    for_y = (g * expected).sum(tuple(range(g.ndim - 1)))
    assert_close(gradients, (oracle.add_at(np.zeros_like(x), where, g * y), for_y))


def test_a_view_holds_its_base_and_passes_through_transformations(device, rng):
    x = jnp.asarray(normal(rng, 4, 5, 6))
    v, expected = jo.view(x)[:, ::-1].transpose(0, 2, 1), np.asarray(x)[:, ::-1].transpose(0, 2, 1)
    assert v.base is x and jo.view(v) is v
    assert [leaf is x for leaf in jax.tree.leaves(v) if leaf.size] == [True]
    assert repr(v) == "View(shape=(4, 6, 5), dtype=float32, strides=(30, 1, -6), offset=24)"
    assert_same(jax.jit(lambda v: v[1:])(v).copy(), expected[1:])
    assert_same(jax.vmap(lambda item: item.T.copy())(v), expected.transpose(0, 2, 1))
    assert_same(jax.vmap(lambda item: jo.view(item)[::-1].T)(x).copy(), expected)
    assert_same(jax.lax.map(lambda item: jo.add(item, 0), v), expected)
    assert_same(jax.grad(lambda v: v.copy().sum())(v).base, np.ones(x.shape, np.float32))
    assert_same(np.stack([np.asarray(item) for item in v]), expected)
    assert_same(jo.unfold(v, 2), oracle.unfold(expected, 2))
    assert_same(jo.as_strided(v, 7, 1), expected.ravel()[:7])


def test_as_strided_starts_where_the_view_does_unless_told(device):
    v = jo.view(np.arange(8))[3:]
    assert v.as_strided(2, 2).copy().tolist() == [3, 5]
    assert v.as_strided(2, 2, 0).copy().tolist() == [0, 2]


def test_a_view_of_other_than_batch_axes_gathers_or_is_refused(rng):
    x = normal(rng, 4, 6)

    def place(kind):
        mesh = jax.make_mesh((2,), ("a",), (kind,), devices=jax.devices("cpu")[:2])
        return jax.device_put(x, NamedSharding(mesh, P("a")))

    assert_same(jo.add(jo.view(place(AxisType.Auto)).T, 0), x.T)
    with pytest.raises(ValueError, match="add: an operand must be sharded only on its 0 batch axes"):
        jo.add(jo.view(place(AxisType.Explicit)).T, 0)


def temporary_bytes(jitted, x):
    return jitted.lower(x).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.kernels
@pytest.mark.parametrize("name", READERS)
def test_views_are_read_in_place_unless_an_option_says_otherwise(device, rng, name):
    x = normal(rng, 256, 256)
    run = jax.jit(lambda x: READERS[name](jo.view(x).T[::-1].unfold(8, 4)))  # jitted once, before any option is set
    expected, others = run(x), [other for other in READERS if other != name]
    gradient = jax.vjp(run, x)[1](expected)
    assert temporary_bytes(run, x) < 1024
    for options, copies in [
        ({"use_stride_kernel": False}, True),
        ({"stride_kernel_blacklist": [name]}, True),
        ({"stride_kernel_blacklist": others}, False),
    ]:
        with jo.options(**options):
            assert (temporary_bytes(run, x) > x.nbytes) == copies
            assert_same(run(x), expected)
            assert_same(jax.vjp(run, x)[1](expected), gradient)
    assert temporary_bytes(run, x) < 1024


@pytest.mark.parametrize("dtype", [jnp.float8_e5m2, jnp.bfloat16, jnp.float32], ids=lambda t: t.__name__)
def test_arrays_and_broadcasts_are_read_in_place(device, dtype):
    x = jnp.ones((256, 256), dtype)
    for read in (*READERS.values(), lambda x: jo.multiply(x, jo.view(x)[0]), lambda x: jo.add(x, x[0])):
        assert temporary_bytes(jax.jit(read), x) < x.nbytes / 10


@pytest.mark.kernels
def test_options_reach_a_call_that_was_already_compiled_and_nest():
    copies, x = [], jnp.ones((2, 3))
    inner = jax.jit(lambda x: READERS["cast"](jo.view(x).T))
    run = jax.jit(lambda x: copies.append("jax_ops_as_strided" in inner.lower(x).as_text()))
    run(x)
    with jo.options(use_stride_kernel=False):
        run(x)
        with jo.options(stride_kernel_blacklist="add, divide"):
            run(x)
            with jo.options(use_stride_kernel=True):
                run(x)
    run(x)
    assert copies == [False, True, True, False]


@pytest.mark.parametrize("use_stride_kernel", [True, False])
def test_overlapping_gradients_are_summed_before_they_are_rounded(device, use_stride_kernel):
    """Each term overflows float16, and neighbours cancel."""
    weights, x = np.float32([1e5, -1e5]), np.ones(4, np.float16)
    reads = [lambda v: jo.multiply(v, weights), lambda v: jo.cast(v, jnp.float32) * weights]
    with jo.options(use_stride_kernel=use_stride_kernel):
        for read in reads:
            assert jax.grad(lambda x: read(jo.view(x).unfold(2)).sum())(x)[1:3].tolist() == [0, 0]  # noqa: B023
            assert jax.grad(lambda x: read(jo.view(x).broadcast_to(2)).sum())(x[0]) == 0  # noqa: B023


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"JAX_OPS_USE_STRIDE_KERNEL": "False"}, "True True False"),
        ({"JAX_OPS_STRIDE_KERNEL_BLACKLIST": "cast, multiply"}, "False True True"),
        ({"JAX_OPS_STRIDE_KERNEL_BLACKLIST": "mul"}, "BLACKLIST must be one of 'cast', 'add', 'subtract', 'multiply'"),
        ({"JAX_OPS_USE_STRIDE_KERNEL": "maybe"}, "JAX_OPS_USE_STRIDE_KERNEL must be one of '1'"),
    ],
)
def test_options_from_the_environment(environment, expected):
    code = """if True:
        import jax, jax_ops as jo, numpy as np
        copies = lambda op: "as_strided" in jax.jit(lambda x: op(jo.view(x)[::2], 1)).lower(np.ones(4)).as_text()
        print(copies(jo.add), copies(jo.multiply), end=" ")
        with jo.options(use_stride_kernel=True):
            print(copies(jo.multiply))
    """
    result = python(["-c", code], **environment)
    assert expected in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda v: v[2], IndexError, "View: an index must be within an axis of size 2, got 2"),
        (lambda v: v[0, -4], ValueError, "View: an index must be within an axis of size 3, got -4"),
        (lambda v: v[0, 0, 0], IndexError, "View: an index must fit 2 axes"),
        (lambda v: v[..., ...], IndexError, "View: an index must fit 2 axes, with at most one"),
        (lambda v: v[::0], ValueError, "View: a slice's step must not be 0"),
        (lambda v: v[[0, 1]], TypeError, "View: an index must be an integer, a slice, None or ..., got list"),
        (lambda v: v[True], TypeError, "View: an index must be an integer"),
        (lambda v: jax.jit(lambda i: v[i])(0), TypeError, "View: an index must be a static integer, got a traced"),
        (lambda v: v.transpose(0, 0), ValueError, "View.transpose: axes must name each of 2 axes once"),
        (lambda v: v.broadcast_to((3, 3)), ValueError, r"View.broadcast_to: shape must be one that \(2, 3\)"),
        (lambda v: v.diagonal(0, 1, -1), ValueError, "View.diagonal: axis2 must differ from axis1"),
        (lambda v: v[1].as_strided(4, 1), ValueError, "View.as_strided: the layout must stay within the base's 6"),
        (lambda v: jax.vmap(jo.View.copy)(v.T), ValueError, r"vmap got inconsistent sizes(?s:.*)batch_axes"),
        (lambda v: jax.tree.map(jnp.ravel, v.T).copy(), ValueError, r"View: base must keep the axes \(2, 3\)"),
        (
            lambda v: jo.options(stride_kernel_blacklist=["nms"]).__enter__(),
            ValueError,
            "options: .* 'divide', got 'nms'",
        ),
        (
            lambda v: jo.options(use_stride_kernel="no").__enter__(),
            TypeError,
            "options: use_stride_kernel must be True",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call(jo.view(np.zeros((2, 3))))
