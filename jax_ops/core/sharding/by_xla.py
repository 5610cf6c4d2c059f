"""Splits a call with XLA's own batch partitioner, which needs no callback.

That partitioner cuts every buffer alike, even where one has size 1. So shared operands are broadcast first, and summed
results come in parts that are added afterwards. On the last axis that may be cut, this need not be done for each item:
the axis is reshaped to `[groups, items]`, and only the groups are cut.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_ops.core.sharding.call import KernelCall, origins


def axes_within(call: KernelCall, budget: int) -> int:
    """How many leading batch axes can be cut item by item, for at most `budget` bytes of copies."""
    batch, buffers = call.batch, (*call.operands, *call.results)
    for axis, stride in enumerate(call.position_strides):
        spans = math.prod(batch[: axis + 1])
        copies = sum((spans * math.prod(x.shape[axis + 1 :]) - x.size) * x.dtype.itemsize for x in buffers)
        if copies > budget or (stride and batch[axis] > 1):
            return axis
    return len(batch)


def split(call: KernelCall, operands: Sequence[Array], axes: int, devices: int) -> list[Array]:
    """Keeps the first `axes` batch axes sharded, and the next one too, with at most a copy for each device."""
    batch, strides, wanted = call.batch, call.position_strides, call.results
    last = min(axes, len(batch) - 1)
    cut = (*batch[:last], batch[last] if last < axes else math.gcd(batch[last], devices))
    items = batch[last] // cut[last]

    def grouped(shape: tuple[int, ...]) -> tuple[int, ...]:
        """The axis of items stays if it has size 1, since XLA gathers a buffer that has only axes to cut."""
        return (*shape[:last], *((1, 1) if shape[last] == 1 else (cut[last], items)), *shape[last + 1 :])

    def expanded(x: Any) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((*cut, *grouped(x.shape)[last + 1 :]), x.dtype)

    wide = call.widened(range(last + 1))
    arrays = [jnp.broadcast_to(x.reshape(grouped(x.shape)), expanded(x).shape) for x in operands]
    shapes, attributes = [*map(expanded, wide.operands)], {"batch_rank": len(batch) + 1}
    if strides[last]:
        table = origins([range(0, batch[last], items)], [strides[last]])
        shapes.append(ShapeDtypeStruct((*cut, *[1] * (len(batch) - last), 2), table.dtype))
        arrays.append(jnp.broadcast_to(table.reshape(shapes[-1].shape[last:]), shapes[-1].shape))
        wide, attributes["item_rank"] = wide.with_origin(), call.integer("item_rank") + 1
    parts = wide.changed(shapes, [*map(expanded, wide.results)], **attributes)(*arrays, split_axes=last + 1)

    def joined(x: Array, like: ShapeDtypeStruct) -> Array:
        if shared := [axis for axis in range(last + 1) if like.shape[axis] == 1 and cut[axis] > 1]:
            x = x.sum(shared, x.dtype)  # nothing reads the sum of scratch, so XLA drops it
        return jax.lax.reshape(x, like.shape).astype(like.dtype)

    return list(map(joined, parts, wanted))
