"""The one package that knows JAX's private names, and how its supported versions differ."""

from jax_ops.core.compat.lowering import (
    automatic_devices,
    can_call_back,
    dtype_of,
    is_exporting,
    lower_custom_partitioning,
    lowering_platforms,
    shardy_rule,
    tile_numbers,
    tiled_like,
)
from jax_ops.core.compat.tracing import (
    at_top_level,
    drop_unused_extras,
    jit_is_disabled,
    mapped_axes,
    new_primitive,
    result_aval,
    vary_alike,
    varying_axes,
    weak_if,
    without_a_mesh,
    without_source_locations,
)

__all__ = [
    "at_top_level",
    "automatic_devices",
    "can_call_back",
    "drop_unused_extras",
    "dtype_of",
    "is_exporting",
    "jit_is_disabled",
    "lower_custom_partitioning",
    "lowering_platforms",
    "mapped_axes",
    "new_primitive",
    "result_aval",
    "shardy_rule",
    "tile_numbers",
    "tiled_like",
    "vary_alike",
    "varying_axes",
    "weak_if",
    "without_a_mesh",
    "without_source_locations",
]
