"""Gathering with padded indices."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from jax_ops.core import compat
from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.batched import broadcast_like
from jax_ops.core.checks import Checks, as_int32
from jax_ops.core.jit import jit
from jax_ops.core.result_methods import Padded, Result

_check = Checks("take_valid")

# A scan by doubling makes log K passes and not two, but compiles in under half the time of `associative_scan`.
_FEW_INDICES, _SHORT_ROW = 128, 16
_FEW_ELEMENTS = 2**13


@overload
def take_valid(x: ArrayLike, indices: ArrayLike | Padded, *, fill: ArrayLike = 0) -> Array: ...
@overload
def take_valid(x: Any, indices: ArrayLike | Padded, *, fill: Any = 0) -> Any: ...
def take_valid(x: Any, indices: ArrayLike | Padded, *, fill: Any = 0) -> Any:
    """Gathers rows of `x`, giving `fill` for padding, where `x[indices]` would wrap around to the last row.

    Rows that are not taken get a gradient of exactly 0. A row taken several times sums its gradient in a fixed order.

    Args:
        x: `[..., N, *rest]`, of any dtype. It starts with every batch axis, and those broadcast. A vector `[N]`
            may leave them out. It may also be a pytree of such arrays, such as `(boxes, scores)`.
        indices: Integers `[..., K]`; their leading axes are the batch axes. Any outside `0 .. N-1` is padding.
            A result that has `indices`, such as that of `nms`, stands for them.
        fill: A scalar, or a row that broadcasts to `rest`. It is converted to the dtype of `x`, and an integer that
            is too large for that is refused. For a pytree, it is one for all leaves, or a pytree like `x`.

    Returns:
        `[..., K, *rest]`, with the dtype of `x`, or a pytree of those.

    Examples:
        >>> jo.take_valid(jnp.array([10, 20, 30]), jnp.array([2, 0, -1]))
        Array([30, 10,  0], dtype=int32)
    """
    given: Any = indices
    if isinstance(given, Result):
        if not hasattr(given, "indices"):
            hint = "Pass one of its fields, such as matched, rows or cols."
            _check.fail(TypeError, "indices", "be integers, or a result with indices", type(given).__name__, hint)
        given = given.indices
    given = _check.integers("indices", given)
    is_array = x is None or _is_one_array(x)
    leaves, structure = jax.tree.flatten_with_path(x, is_leaf=lambda part: is_array or _is_one_array(part))
    fills = [fill] * len(leaves) if is_array or jax.tree_util.all_leaves([fill]) else _fills(structure, fill)

    def taken(path: Any, leaf: Any, fill: Any) -> Array:
        name = f"x{jax.tree_util.keystr(path)}"
        leaf = _check.exact(name, leaf)
        return _take_valid(leaf, given, _as_fill(fill, leaf), name=name)

    return jax.tree.unflatten(structure, [taken(*leaf, fill) for leaf, fill in zip(leaves, fills, strict=True)])


def _is_one_array(x: Any) -> bool:
    """Nested lists of numbers are one array, and a list that holds an array is a pytree."""
    if isinstance(x, list | tuple):
        return all(_is_one_array(part) and not getattr(part, "ndim", 0) for part in x)
    return hasattr(x, "shape") or jax.tree_util.all_leaves([x])


def _fills(structure: Any, fill: Any) -> list[Any]:
    try:
        return list(structure.flatten_up_to(fill))
    except ValueError:
        _check.fail(ValueError, "fill", f"be one for all leaves, or have the structure {structure}", repr(fill))


def _as_fill(fill: Any, x: Any) -> Any:
    """Integers that fill integers must keep their value, so they cannot go by way of floats."""
    if isinstance(x, float) or getattr(x.dtype, "kind", "") not in ("i", "u"):
        return _check.array("fill", fill)
    return _check.converted("fill", fill, x.dtype)


@jit(static_argnames="name")
def _take_valid(x: Array, indices: Array, fill: Array, *, name: str) -> Array:
    if indices.ndim == 0:
        _check.fail(ValueError, "indices", "have shape [..., K]", indices.shape)
    batch, axis = BatchShape(_check, indices, 1), indices.ndim - 1
    if x.ndim == 1:
        x = jax.lax.expand_dims(x, range(axis))
    if x.ndim <= axis or not batch.includes(x, x.shape[axis:]):
        form = ", ".join([*map(str, batch.shape), "N", "..."])
        hint = f"To share one table with the whole batch, pass {name}[{', '.join(['None'] * axis)}]." * (
            axis * x.ndim > 0
        )
        _check.fail(ValueError, name, f"have shape ({form}) to match indices {indices.shape}", x.shape, hint)
    n, rest = x.shape[axis], x.shape[indices.ndim :]
    _check.count("the number of rows", n, limit=2**31 - 1)
    if fill.ndim > len(rest) or any(a not in (1, b) for a, b in zip(fill.shape[::-1], rest[::-1], strict=False)):
        _check.fail(ValueError, "fill", f"be a scalar or broadcast to a row's shape {rest}", f"shape {fill.shape}")

    indices = as_int32(indices)
    valid = (indices >= 0) & (indices < n)
    rows = _gather(_with_a_row(x, axis), jnp.where(valid, indices, 0))
    fill = broadcast_like(fill, jax.typeof(rows)).astype(x.dtype)  # so its gradient is summed in its own dtype
    return jnp.where(_over_rows(valid, rows), rows, fill)


def _with_a_row(x: Array, axis: int) -> Array:
    """Gives an empty array one row, since XLA cannot gather from an empty axis."""
    return jnp.pad(x, [(0, int(a == axis)) for a in range(x.ndim)]) if x.shape[axis] == 0 else x


def _over_rows(a: Array, rows: Array) -> Array:
    return jax.lax.expand_dims(a, range(a.ndim, rows.ndim))


def _take(x: Array, indices: Array, mode: str) -> Array:
    return jnp.take_along_axis(x, _over_rows(indices, x), axis=indices.ndim - 1, mode=mode, fill_value=0)


def _mapped_like(x: Array, indices: Array) -> Array:
    """`x`, mapped and sharded by any `vmap` that maps `indices`."""
    return jnp.where(_over_rows(indices[..., :1].any(-1), x), x, x)


def _gather(x: Array, indices: Array) -> Array:
    """A plain gather, with the derivatives of `take_repeatably`."""
    constant = jax.lax.stop_gradient(x)
    if jax.typeof(indices).sharding.mesh.explicit_axes:  # JAX cannot infer how a gather from a shared x is sharded
        constant = _mapped_like(constant, indices)
    rows: Array = _gathered_p.bind(_take(constant, indices, "clip"), x, indices, vmaps=())[0]
    return rows


def _gathered_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, vmaps: Sequence[Any]) -> tuple[Any, Any]:
    def take(x: Array, indices: Array) -> Array:
        return take_repeatably(partial(take_distinct, x), indices)

    mapped: Callable[..., Array] = take
    for rows_axis, *in_axes in vmaps:
        mapped = jax.vmap(mapped, tuple(in_axes), rows_axis)
    return _gathered_p.bind(*primals, vmaps=vmaps), [mapped(ad.instantiate_zeros(tangents[1]), primals[2])]


def _gathered_batch(arrays: Sequence[Array], axes: Sequence[int | None], *, vmaps: Sequence[Any]) -> tuple[Any, Any]:
    return _gathered_p.bind(*arrays, vmaps=(*vmaps, tuple(axes))), axes[:1]


# `(rows, x, indices) -> rows`, where `vmaps` lists the operands' axes in each `vmap`, from the innermost. JAX would
# drop a `custom_jvp` when it linearises a loop, and an outer gradient would then be the plain gather's scatter.
_gathered_p = compat.new_primitive("jax_ops_gathered")
_gathered_p.def_abstract_eval(lambda rows, *_, vmaps: [rows])
mlir.register_lowering(_gathered_p, lambda ctx, rows, *_, vmaps: [rows])
ad.primitive_jvps[_gathered_p] = _gathered_jvp
batching.primitive_batchers[_gathered_p] = _gathered_batch


def take_distinct(x: Array, indices: Array) -> Array:
    """`take_valid` for indices that repeat only as padding. `x` may have batch axes of size 1.

    Its transpose is a scatter that never collides, not even between batch items that share `x`.
    """
    n = x.shape[indices.ndim - 1]
    x = _mapped_like(_with_a_row(x, indices.ndim - 1), indices)
    return _take(x, jnp.where((indices >= 0) & (indices < n), indices, x.shape[indices.ndim - 1]), "fill")


def take_repeatably(take: Callable[[Array], Array], indices: Array) -> Array:
    """`take(indices)`, with a transpose that is repeatable. `take` sees each index once, and must give zeros for -1.

    A plain gather transposes to a scatter, which adds repeated indices with atomics on the GPU. Here indices are
    sorted, only the first of each run is gathered, and a scan copies it along the run. That transposes to a sum over
    each run, in a fixed order.
    """
    axis = indices.ndim - 1
    if indices.shape[axis] == 0:
        return take(indices)
    if isinstance(indices.shape[axis], int) and indices.shape[axis] <= _FEW_INDICES:
        row = jax.eval_shape(take, indices).shape[axis + 1 :]
        if all(isinstance(size, int) for size in row) and math.prod(row) <= _SHORT_ROW:
            return _take_by_comparing(take, indices)
    order = jnp.argsort(indices, axis=axis)
    ranked = jnp.take_along_axis(indices, order, axis=axis)
    starts = _shifted(ranked, axis, 1, -1) != ranked
    heads = take(jnp.where(starts, ranked, -1))
    runs = heads.astype(jnp.float32) if heads.dtype.itemsize < 4 else heads

    def carry(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] | right[0], jnp.where(_over_rows(right[0], right[1]), right[1], left[1])

    size = math.prod(runs.shape[axis:])
    if isinstance(size, int) and size <= _FEW_ELEMENTS:
        for step in (2**i for i in range((indices.shape[axis] - 1).bit_length())):
            same = _shifted(ranked, axis, step, -1) == ranked
            runs += jnp.where(_over_rows(same, runs), _shifted(runs, axis, step, 0), 0)
    elif isinstance(indices.shape[axis], int):
        _, runs = jax.lax.associative_scan(carry, (starts, runs), axis=axis)
    else:
        runs = _double_while_needed(runs, ranked)
    return _take(runs, jnp.argsort(order, axis=axis), "clip").astype(heads.dtype)


def _take_by_comparing(take: Callable[[Array], Array], indices: Array) -> Array:
    """For a few short rows. It compares each index with every other, which compiles in a fraction of the time."""
    axis = indices.ndim - 1
    same = indices[..., :, None] == indices[..., None, :]
    earlier = jax.lax.broadcast_to_rank(jnp.tri(indices.shape[axis], k=-1, dtype=bool), same.ndim)
    heads = take(jnp.where((same & earlier).any(-1), -1, indices))
    rows = jnp.expand_dims(heads.astype(jnp.float32) if heads.dtype.itemsize < 4 else heads, axis)
    return jnp.where(_over_rows(same, rows), rows, 0).sum(axis + 1).astype(heads.dtype)


def _double_while_needed(runs: Array, ranked: Array) -> Array:
    """The scan by doubling for a symbolic count. Only a loop of fixed length transposes, so it skips spare passes."""
    axis = ranked.ndim - 1
    count = ranked.shape[axis]

    def shifted(x: Array, step: Array, fill: int) -> Array:
        widths = [(count * (a == axis), 0, 0) for a in range(x.ndim)]
        return jax.lax.dynamic_slice_in_dim(jax.lax.pad(x, np.array(fill, x.dtype), widths), count - step, count, axis)

    def double(runs: Array, step: Array) -> Array:
        same = shifted(ranked, step, -1) == ranked
        return runs + jnp.where(_over_rows(same, runs), shifted(runs, step, 0), 0)

    def maybe_double(runs: Array, step: Array) -> tuple[Array, None]:
        return jax.lax.cond(step < count, double, lambda runs, _: runs, runs, step), None

    return jax.lax.scan(maybe_double, runs, jnp.array([2**i for i in range(31)], np.int32))[0]


def _shifted(x: Array, axis: int, step: int, fill: int) -> Array:
    widths = [(step, -step, 0) if a == axis else (0, 0, 0) for a in range(x.ndim)]
    return jax.lax.pad(x, np.array(fill, x.dtype), widths)
