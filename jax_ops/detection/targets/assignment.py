"""One-to-one matching at the least total cost."""

from __future__ import annotations

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.core.plain import for_each_item
from jax_ops.core.primitive import Op
from jax_ops.core.result_methods import Padded
from jax_ops.core.results import result_class
from jax_ops.detection.targets import assignment_plain

_check = Checks("linear_sum_assignment")

_HEADROOM = 2.0**64  # the solver's sums stay below the largest cost times a small multiple of the size of the matrix


@result_class
class Assignment(Padded):
    """The pairs that `linear_sum_assignment` chose. `K` is the smaller of `N` and `M`.

    Attributes:
        rows: int32 `[..., K]`, the row of each pair, rising, and padded with -1.
        cols: int32 `[..., K]`, the column of each pair, padded with -1.
        row_to_col: int32 `[..., N]`, each row's column, or -1 if it has none.
        col_to_row: int32 `[..., M]`, each column's row, or -1 if it has none.
        count: int32 `[...]`, the number of pairs.
        complete: bool `[...]`, whether every valid row or every valid column is in a pair.
    """

    rows: Array
    cols: Array
    row_to_col: Array
    col_to_row: Array
    count: Array
    complete: Array

    _COLUMNS, _LISTED_BY = ("rows", "cols"), "rows"

    def _keeping(self, kept: Array) -> Self:
        def pruned(partners: Array, own: Array) -> Array:
            places = jnp.where(kept, own, partners.shape[-1])  # those past the end are dropped
            stays = jnp.put_along_axis(jnp.zeros_like(partners, bool), places, True, -1, inplace=False, mode="drop")
            return jnp.where(stays, partners, -1)

        return self.replace(
            row_to_col=pruned(self.row_to_col, self.rows),
            col_to_row=pruned(self.col_to_row, self.cols),
            complete=self.complete & (kept == self.valid).all(-1),
        )


def linear_sum_assignment(
    cost: ArrayLike, *, row_valid: ArrayLike | None = None, col_valid: ArrayLike | None = None, maximize: bool = False
) -> Assignment:
    """Pairs rows with columns, each at most once, at the least total cost. This is DETR's Hungarian matching.

    A pair is allowed if its row and column are valid and its cost is finite. The result has as many allowed pairs as
    can be had and, of all such sets, the least total. It is the same on CPU and GPU, and a constant under `jax.grad`.

    Args:
        cost: `[..., N, M]`, of any real dtype. It is summed in float64, whether or not `jax_enable_x64` is on.
        row_valid: bool `[..., N]`. Other rows may hold anything, and take no part. The batch axes of the three
            arrays broadcast.
        col_valid: bool `[..., M]`, likewise.
        maximize: Whether to seek the greatest total instead.

    Returns:
        The pairs as a padded list, `rows` and `cols`, and as two maps, `row_to_col` and `col_to_row`. Gather through
        them with `take_valid`, since plain indexing would wrap -1 around.

    Examples:
        >>> found = jo.linear_sum_assignment(jnp.array([[1, 2], [1, 5], [4, 4]]))
        >>> found.rows.tolist(), found.cols.tolist(), found.row_to_col.tolist()
        ([0, 1], [1, 0], [1, 0, -1])
    """
    return _linear_sum_assignment(
        _check.exact("cost", cost),
        _check.optional("row_valid", row_valid),
        _check.optional("col_valid", col_valid),
        maximize=_check.flag("maximize", maximize),
    )


@jit(static_argnames="maximize")
def _linear_sum_assignment(
    cost: Array, row_valid: Array | None, col_valid: Array | None, *, maximize: bool
) -> Assignment:
    _check.float_dtype(cost=cost)
    _check.rank("cost", cost, "N", "M")
    batch, reason = BatchShape(_check, cost, 2), f"cost {cost.shape}"
    sides = ("rows", "row_valid", row_valid, cost.shape[-2]), ("columns", "col_valid", col_valid, cost.shape[-1])
    for side, name, mask, size in sides:
        _check.count(f"the number of {side}", size)
        batch.mask(name, mask, (size,), reason, adds_axes=True)
    if cost.dtype == np.float64:
        cost = _without_overflow(jax.lax.stop_gradient(cost), row_valid, col_valid)
    return Assignment(*_assignment_op(cost.astype(_kernel_dtype(cost.dtype)), row_valid, col_valid, maximize=maximize))


def _without_overflow(cost: Array, row_valid: Array | None, col_valid: Array | None) -> Array:
    """Scales down each problem that has a huge allowed cost. A power of two changes no rounding and no comparison."""
    info, size = np.finfo(np.float64), jnp.abs(cost)
    huge = (size > float(info.max) / _HEADROOM) & jnp.isfinite(cost)
    for mask, other_axis in ((row_valid, -1), (col_valid, -2)):
        if mask is not None:
            huge = jnp.where(jnp.expand_dims(mask, other_axis), huge, False)
    # Only some back ends would flush a subnormal product, so it is made 0 on all.
    scaled = jnp.where(size < float(info.tiny) * _HEADROOM, 0, cost * (1 / _HEADROOM))
    return jnp.where(huge.any((-2, -1), keepdims=True), scaled, cost)


def _kernel_dtype(dtype: np.dtype[Any]) -> Any:
    """One that holds every value, except that 64-bit integers are rounded to float64, as SciPy rounds them."""
    if dtype.itemsize == 8:
        return np.float64
    return dtype if dtype.itemsize == 4 or dtype in (np.float16, jnp.bfloat16) else np.float32


def _out_shapes(cost: ShapeDtypeStruct, *_: Any, **__: Any) -> list[ShapeDtypeStruct]:
    pairs = (jax.core.min_dim(*cost.shape),)
    indices = [ShapeDtypeStruct(shape, np.int32) for shape in (pairs, pairs, cost.shape[:1], cost.shape[1:], ())]
    return [*indices, ShapeDtypeStruct((), bool)]


def _scratch_bytes(cost: ShapeDtypeStruct, *_: Any, **__: Any) -> int:
    """The scratch for one problem. `AssignmentParams` in csrc/detection/targets/assignment.h divides it up."""
    rows, cols = cost.shape
    size: int = 32 * (rows + cols) + cols * (rows * cost.dtype.itemsize + 32) + 64
    return size


_assignment_op = Op(
    "linear_sum_assignment",
    core_ranks=(2, 1, 1),
    out_shapes=_out_shapes,
    workspace=_scratch_bytes,
    plain=for_each_item(assignment_plain.assign),
)
