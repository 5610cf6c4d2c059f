"""One primitive for the casts of many arrays, each of which may first get an update added.

Its kernel serves one device. It equals a `cast` for each array, and runs as that wherever the arrays may be sharded,
which includes exported programs, and under `vmap` and in derivatives.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.interpreters import ad, batching, mlir

from jax_ops.core import compat, library
from jax_ops.core.implementation import uses_kernel
from jax_ops.core.options import chosen_implementation
from jax_ops.core.primitive import differentiate, unless_zero
from jax_ops.elementwise.cast import ROUNDINGS, cast

_KERNEL = "cast_many"


@dataclass(frozen=True)
class Job:
    dtype: np.dtype[Any]
    rounding: str
    saturate: bool
    in_place: bool = False  # whether each result takes its array's memory; XLA copies an array that is still needed


def cast_many(job: Job, leaves: Sequence[tuple[Array, ...]], keys: Array | None) -> list[Array]:
    """Each leaf is an array, or an array and its update, with the types of the other leaves. `keys` has a row each."""
    arrays = [x for side in zip(*leaves, strict=True) for x in side]
    operands = arrays if keys is None else [*arrays, keys]
    params = {"job": job, "count": len(leaves), "implementation": chosen_implementation.value}
    known = library.dtypes_of(_KERNEL)
    has_kernel = job.dtype.name in known and all(x.dtype.name in known for x in leaves[0])
    if not has_kernel or any(any(jax.typeof(x).sharding.spec) for x in arrays):
        return _one_by_one(*operands, **params)
    return list(_primitive.bind(*compat.vary_alike(operands), **params))


def _adds(operands: Sequence[Any], job: Job, count: int) -> bool:
    return len(operands) - (job.rounding == "stochastic") > count


def _in_float32(x: Array) -> Array:
    """Without the barrier, XLA on a GPU skips the rounding of an array that has just been narrowed."""
    wide: Array = (jax.lax.optimization_barrier(x) if x.dtype.itemsize < 4 else x).astype(np.float32)
    return wide


def _one_by_one(*operands: Array, job: Job, count: int, implementation: str) -> list[Array]:
    def one(i: int) -> Array:
        x, key = operands[i], operands[-1][i] if job.rounding == "stochastic" else None
        if _adds(operands, job, count):
            x = _in_float32(x) + _in_float32(operands[count + i])
        return cast(x, job.dtype, rounding=job.rounding, saturate=job.saturate, key=key)

    with chosen_implementation(implementation):
        return [*map(one, range(count))]


def _together(*operands: Array, job: Job, count: int) -> Any:
    results = [ShapeDtypeStruct(x.shape, job.dtype) for x in operands[:count]]
    aliases = {i: i for i in range(count)} if job.in_place else None
    return jax.ffi.ffi_call(library.target(_KERNEL), results, input_output_aliases=aliases)(
        *operands,
        adds=_adds(operands, job, count),
        rounding=ROUNDINGS.index(job.rounding),
        saturate=job.saturate,
        batch_rank=0,
        absent=0,
    )


def _lower(platform: str | None, ctx: Any, *values: Any, job: Job, count: int, implementation: str) -> Any:
    alone = compat.automatic_devices(ctx) == 1 and not compat.is_exporting(ctx)
    if alone and uses_kernel(_KERNEL, _KERNEL, platform, ctx, asked=implementation, has_plain_form=True):
        run = partial(_together, job=job, count=count)
    else:
        run = partial(_one_by_one, job=job, count=count, implementation=implementation)
    return mlir.lower_fun(run, multiple_results=True)(ctx, *values)


def _abstract_eval(*avals: ShapedArray, job: Job, count: int, implementation: str) -> list[ShapedArray]:
    return [compat.result_aval([x], x.shape, job.dtype, ()) for x in avals[:count]]


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    results = _primitive.bind(*operands, **params)
    return results, differentiate(_one_by_one)(operands, [*map(unless_zero, tangents)], **params)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
    return jax.vmap(partial(_one_by_one, **params), tuple(axes))(*operands), [0] * params["count"]


_primitive = compat.new_primitive(library.target(_KERNEL))
_primitive.def_abstract_eval(_abstract_eval)
for _platform in (None, *library.PLATFORMS):
    mlir.register_lowering(_primitive, partial(_lower, _platform), platform=_platform)
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
