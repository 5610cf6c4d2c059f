"""Reading a layout and adding into one: two linear primitives, each the other's transpose.

Every operand and result is `[..., n]`: batch axes, then one flat axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ops.core.limits import Sizes
from jax_ops.core.primitive import Linear, Op
from jax_ops.elementwise.summing import sum_to
from jax_ops.strided import plain
from jax_ops.strided.layout import Layout

_SECTOR_BYTES = 32  # the least that a GPU reads at once
_NEAR = 256  # updates whose places are this close are used by one block, while their sector is in its cache


def gather(x: Array, layout: Layout) -> Array:
    """The elements of `x` at the layout's places."""
    return x if layout.is_identity(x.shape[-1]) else _gather_op(x, layout=layout)[0]


def scatter(updates: Array, layout: Layout, like: ShapeDtypeStruct, base: Array | None = None) -> Array:
    """`base`, or else zeros with the core shape and dtype of `like`, plus `updates` at the layout's places."""
    (length,) = like.shape
    if base is None and updates.dtype == like.dtype and (inverse := layout.inverse(length)):
        return gather(updates, inverse)
    return _scatter_op(updates, base, layout=layout, length=length, dtype=like.dtype)[0]


def astype(x: Array, dtype: np.dtype[Any]) -> Array:
    """`x.astype`, but it takes the real part without a warning."""
    return (x if jnp.issubdtype(dtype, jnp.complexfloating) or not jnp.iscomplexobj(x) else x.real).astype(dtype)


def as_read(x: Array | None, layout: Layout) -> tuple[Array | None, Layout]:
    """An operand as its kernel gets it. The copy is made while lowering, so derivatives and sharding never see it."""
    if x is None or not layout.copy_first:
        return x, layout
    return gather(x, layout), Layout.dense(layout.shape)


def loop_attributes(**layouts: Layout) -> dict[str, Any]:
    """What xla_ffi/elementwise/loop.h reads, from layouts of one shape."""
    (shape,) = {layout.shape for layout in layouts.values()}
    return {"shape": np.array(shape, np.int64)} | {f"{name}_layout": x.attribute() for name, x in layouts.items()}


_gather_op: Op = Op(
    "as_strided",
    core_ranks=(1,),
    flat=True,
    out_shapes=lambda x, layout: [ShapeDtypeStruct((layout.size,), x.dtype)],
    lower=lambda call, x, platform, layout: call(x, **loop_attributes(x=layout)),
    plain=plain.gather,
    jvp=lambda operands, tangents, summed, layout: [gather(tangents[0], layout)],
    transpose=lambda cotangents, operands, layout: [scatter(cotangents[0], layout, operands[0].core)],
)


def _scatter_lower(
    call: Callable[..., Sequence[Array]], updates: Array, base: Array | None, *, layout: Layout, **_: Any
) -> Sequence[Array]:
    """The kernel sums each result in one thread, and reads along the finest axis. This prepares layouts that would
    make that slow: a broadcast, whose few results have many terms, and a transposition."""
    distinct = layout.unbroadcast()
    if distinct != layout:
        updates, layout = sum_to(updates, layout.shape, distinct.shape), distinct
    order = layout.coarsest_first()
    source = Layout.dense(layout.shape).transpose(order)
    steps = [step for size, step in source.axes if size > 1]
    strides = [stride for size, stride in layout.axes if size > 1]
    if steps and steps[-1] * updates.dtype.itemsize > _SECTOR_BYTES and abs(strides[-1]) > _NEAR:
        updates, layout = gather(updates, source), layout.transpose(order)
    return call(updates, base, **loop_attributes(x=layout))


def _scatter_limits(sizes: Sizes, *_: Any, length: int, **__: Any) -> None:
    """xla_ffi/strided/as_strided.h merges short batch items into one, if they share no operand."""
    if length >= 64 or any(shape[:-1] != sizes.batch for shape in sizes.operands):
        sizes.check_items()


def _scatter_jvp(
    operands: Sequence[Any], tangents: Sequence[Any], *, layout: Layout, length: int, dtype: np.dtype[Any], **_: Any
) -> list[Array]:
    updates, base = tangents
    return [base if updates is None else scatter(updates, layout, ShapeDtypeStruct((length,), dtype), base)]


def _scatter_transpose(
    cotangents: Sequence[Array], operands: Sequence[Any], *, layout: Layout, **_: Any
) -> list[Array]:
    (cotangent,), (updates, base) = cotangents, operands
    found = [astype(gather(cotangent, layout), updates.core.dtype)] if isinstance(updates, Linear) else []
    return found + [cotangent] * isinstance(base, Linear)


_scatter_op = Op(
    "as_strided_add",
    core_ranks=(1, 1),
    flat=True,
    out_shapes=lambda updates, base, length, dtype, **_: [ShapeDtypeStruct((length,), dtype)],
    limits=_scatter_limits,
    lower=_scatter_lower,
    plain=plain.scatter,
    jvp=_scatter_jvp,
    transpose=_scatter_transpose,
)
