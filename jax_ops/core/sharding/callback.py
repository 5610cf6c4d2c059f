"""Splits a call from Python, once XLA has chosen the shardings. This copies nothing, however an operand is shared."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_ops.core import compat
from jax_ops.core.sharding.call import KernelCall, origins

_Grid = np.ndarray[Any, Any]  # the devices' numbers, by their part of each batch axis and then by replica
_DEVICES = "devices"

# Part of the persistent compilation cache's key. Raise it when this file compiles the same call to other code.
_REVISION = 1


def split(call: KernelCall, operands: Sequence[Array]) -> list[Array]:
    return list(_split.bind(*operands, call=call))


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, call: KernelCall) -> Any:
    rule, whole = call.sharding_rule(len(call.batch))
    partitioned = custom_partitioning(lambda *operands: call(*operands))
    partitioned.def_partition(
        partial(_partition, call), decode_shardings=False, sharding_rule=rule, need_replication_factors=whole
    )
    return compat.lower_custom_partitioning(ctx, partitioned, values, identity=repr((_REVISION, call)))


def _partition(call: KernelCall, _: Any, arguments: Sequence[Any], outputs: Sequence[Any]) -> tuple[Any, ...]:
    grid = _grid([*outputs, *arguments], len(call.batch))

    def place(x: Any) -> Any:
        shared = [axis for axis, size in enumerate(x.shape[: grid.ndim - 1]) if size == 1]
        counts = [1 if axis in shared else count for axis, count in enumerate(grid.shape[:-1])]
        tiles = _last(grid, [*shared, -1]).reshape(*counts, *[1] * (x.ndim - len(counts)), -1)
        return compat.tiled_like(x.sharding, tiles)

    mesh = AbstractMesh((grid.size,), (_DEVICES,))
    return mesh, partial(_on_shards, call, grid), [place(x) for x in outputs], tuple(place(x) for x in arguments)


def _grid(arrays: Sequence[Any], batch_rank: int) -> _Grid:
    """Each batch axis is split as in the first array that splits it evenly, and independently of the other axes.

    This does not go by a mesh, since a reshape can divide one mesh axis among several batch axes.
    """
    parts = np.zeros((batch_rank, arrays[0].sharding.num_devices), int)  # which one each device has, along each axis
    for x in arrays:
        for axis, own in enumerate(compat.tile_numbers(x.sharding, x.ndim)[:batch_rank]):
            if not parts[axis].any() and x.shape[axis] % (own.max() + 1) == 0:
                parts[axis] = own
                holders = np.unique(parts, axis=1, return_counts=True)[1]
                if len(holders) != (parts.max(1) + 1).prod() or np.ptp(holders):
                    parts[axis] = 0
    return np.lexsort(parts[::-1]).reshape(*parts.max(1) + 1, -1)


def _last(grid: _Grid, axes: Sequence[int]) -> _Grid:
    return np.moveaxis(grid, axes, range(-len(axes), 0))


def _on_shards(call: KernelCall, grid: _Grid, *operands: Array) -> list[Array]:
    counts = grid.shape[:-1]
    split_axes = [axis for axis, count in enumerate(counts) if count > 1]

    def shard(x: ShapeDtypeStruct) -> ShapeDtypeStruct:
        batch = (max(size // count, 1) for size, count in zip(x.shape, counts, strict=False))
        return ShapeDtypeStruct((*batch, *x.shape[len(counts) :]), x.dtype)

    def total(part: Array, like: ShapeDtypeStruct) -> Array:
        if axes := [axis for axis in split_axes if call.is_summed(like, [axis])]:
            groups = _last(grid, axes).reshape(-1, math.prod(counts[axis] for axis in axes))
            part = jax.lax.psum(part, _DEVICES, axis_index_groups=groups.tolist())
        return part.astype(like.dtype)

    wide = call.widened(split_axes)
    local = dataclasses.replace(wide, operands=(*map(shard, wide.operands),), results=(*map(shard, wide.results),))
    with compat.without_a_mesh():  # the compiler calls this with the user's mesh still set
        if any(strides := call.position_strides) and split_axes:
            starts = [range(0, size, size // count) for size, count in zip(call.batch, counts, strict=True)]
            table = np.zeros((grid.size, 2), np.uint32)
            table[grid] = origins(starts, strides)[..., None, :]
            origin = jnp.asarray(table)[jax.lax.axis_index(_DEVICES)].reshape(*[1] * len(counts), 2)
            shapes, operands = (*local.operands, origin), (*operands, origin)
            local = local.with_origin().changed(shapes, local.results, shards=np.array(counts, np.int64))
        return list(map(total, local(*operands), call.results))


_split = compat.new_primitive("jax_ops_split_by_callback")
_split.def_abstract_eval(lambda *_, call: [ShapedArray(x.shape, x.dtype) for x in call.results])
mlir.register_lowering(_split, _lower)
