"""JAX's private names for lowering a call and splitting it over devices."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import custom_partitioning, custom_partitioning_sharding_rule, sharding_impls
from jax._src.interpreters import mlir as private_mlir
from jax.interpreters import mlir
from jaxlib import xla_client


def is_exporting(ctx: mlir.LoweringRuleContext) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


def lowering_platforms(ctx: mlir.LoweringRuleContext) -> Sequence[str]:
    return ctx.platforms or ctx.module_context.platforms


def lowering_devices(ctx: mlir.LoweringRuleContext) -> Sequence[Any]:
    """This process's devices that the module may run on. There are none if it is lowered for later use."""
    context, backend = ctx.module_context.axis_context, ctx.module_context.backend
    if is_exporting(ctx) or backend is None:
        return ()
    assigned = getattr(context, "device_assignment", None)
    return [device for device in backend.local_devices() if assigned is None or device in assigned]


def automatic_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Over how many devices XLA may split an op: those of the mesh axes that no `shard_map` has made manual."""
    context = ctx.module_context.axis_context
    if isinstance(context, sharding_impls.ShardingContext):
        return context.num_devices
    return math.prod(size for name, size in context.mesh.shape.items() if name not in context.manual_axes)


def can_call_back(ctx: mlir.LoweringRuleContext) -> bool:
    """XLA's partitioner cannot call Python for an exported module, nor inside a `shard_map`."""
    context = ctx.module_context.axis_context
    if is_exporting(ctx) or not isinstance(context, sharding_impls.ShardingContext):
        return False
    return context.device_assignment is not None


def shardy_rule(ctx: Any, rule: str, whole: tuple[str, ...]) -> Any:
    """The attribute for a rule in einsum's notation, in which the factors `whole` need replication."""
    parsed = custom_partitioning_sharding_rule.str_to_sdy_sharding_rule(rule, need_replication_factors=whole)
    types: list[Any] = [
        [mlir.ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in side]
        for side in (ctx.avals_in, ctx.avals_out)
    ]
    return custom_partitioning_sharding_rule.sdy_sharding_rule_to_mlir(parsed, *types)


def dtype_of(element_type: Any) -> np.dtype[Any]:
    return next(dtype for dtype, make in private_mlir._dtype_to_ir_type.items() if make() == element_type)


def tile_numbers(sharding: Any, rank: int) -> Sequence[np.ndarray[Any, Any]]:
    """For each axis, which tile each device holds. It is empty where nothing is split."""
    tiling = sharding._to_xla_hlo_sharding(rank)
    if tiling.is_replicated() or not tiling.is_tiled():
        return ()
    return np.unravel_index(np.argsort(tiling.tile_assignment_devices()), tiling.tile_assignment_dimensions())[:rank]


def tiled_like(sharding: Any, tiles: np.ndarray[Any, Any]) -> Any:
    """A sharding on the same devices, from their numbers by tile along each axis and then by replica."""
    tiling = xla_client.HloSharding.subgroup_with_device_ordering(tiles, [xla_client.OpSharding.Type.REPLICATED])
    return sharding_impls.GSPMDSharding(sharding._device_assignment, tiling)


def lower_custom_partitioning(
    ctx: Any, partitioned: Callable[..., Any], values: Sequence[Any], *, identity: str
) -> Any:
    """Lowers a `custom_partitioning` whose callback `identity` determines, so that the persistent cache knows it.

    JAX writes only the callback's address into the module. That differs between processes, and Python reuses it for
    other callbacks. Here a digest takes its place, and stands in a second attribute too, since
    `jax_remove_custom_partitioning_ptr_from_cache_key` blanks the first.
    """
    (equation,) = jax.make_jaxpr(partitioned)(*ctx.avals_in).eqns
    results = custom_partitioning._custom_partitioning_lowering_rule(ctx, *values, **equation.params)
    attributes, callbacks = results[0].owner.attributes, custom_partitioning._sharding_callbacks
    callback = callbacks[attributes["backend_config"].value.encode()]
    place = ([device.id for device in ctx.module_context.axis_context.device_assignment], lowering_platforms(ctx))
    digest = hashlib.sha256(repr((identity, place)).encode()).hexdigest()
    ctx.module_context.add_keepalive(callbacks.setdefault(digest.encode(), callback))
    attributes["backend_config"] = mlir.ir_attribute(digest)
    attributes["mhlo.frontend_attributes"] = mlir.ir_attribute({"jax_ops_call": digest})
    return results
