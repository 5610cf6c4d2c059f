"""The primitive factory: from core ranks and a shape rule to a kernel that works under every JAX transformation.

An operand's shape is `(*batch, *core)`. All operands of a bound primitive have the same number of batch axes, and
one of size 1 is shared: the kernel reads it with stride 0. So `vmap` only ever adds an axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.interpreters import ad, batching, mlir

from jax_ops.core import compat, library, sharding


@dataclass(frozen=True)
class Linear:
    """Stands, in a transpose rule, for the operand whose cotangent is wanted."""

    shared: tuple[int, ...]  # batch axes on which it has size 1


class Op:
    """A registered kernel as a JAX primitive.

    Call it with positional operands, `None` for an optional one left out, and hashable keyword parameters. It returns
    a list of results. `summed=(axes)` asks a kernel that supports it to sum its results over those batch axes, which
    keep size 1. The rules below get the same operands and parameters.

    Args:
        name: The kernel's name in `xla_ffi/registry.cc`. Operand 0 picks its dtype.
        core_ranks: Each operand's rank without batch axes.
        out_shapes: `(*core shapes, **params) -> core shapes of the results`, all as `ShapeDtypeStruct`s.
        workspace: `(*core shapes, **params) -> bytes` of scratch for each batch item.
        lower: `(call, *operands, platform=, **params) -> call(*operands, **attributes)`, traced for each device's
            share of the work. By default, the parameters are the attributes.
        jvp: `(operands, tangents, summed=, **params) -> tangents of the results`, with `None` for zero. An op with
            only integer results needs none.
        transpose: `(cotangents, operands, **params) -> cotangent` of the one operand that is a `Linear`. The factory
            sums it over any of that operand's shared axes that the rule has not.
    """

    def __init__(
        self,
        name: str,
        *,
        core_ranks: Sequence[int],
        out_shapes: Callable[..., Sequence[ShapeDtypeStruct]],
        workspace: Callable[..., int] | None = None,
        lower: Callable[..., Sequence[Array]] = lambda call, *operands, platform, **params: call(*operands, **params),
        jvp: Callable[..., Sequence[Array | None]] | None = None,
        transpose: Callable[..., Array] | None = None,
    ) -> None:
        self.name = name
        self._core_ranks = tuple(core_ranks)
        self._out_shapes, self._workspace, self._lower = out_shapes, workspace, lower
        self._jvp_rule, self._transpose_rule = jvp, transpose

        self._primitive = compat.new_primitive(library.target(name))
        self._primitive.def_abstract_eval(self._abstract_eval)
        mlir.register_lowering(self._primitive, self._refuse)
        for platform in library.PLATFORMS:
            mlir.register_lowering(self._primitive, partial(self._lowering, platform), platform=platform)
        batching.primitive_batchers[self._primitive] = self._batch
        ad.primitive_jvps[self._primitive] = self._jvp
        if transpose is not None:
            ad.primitive_transposes[self._primitive] = self._transpose

    def __call__(self, *operands: Array | None, summed: tuple[int, ...] = (), **params: Any) -> list[Array]:
        absent = tuple(i for i, x in enumerate(operands) if x is None)
        given = [(x, x.ndim - rank) for x, rank in zip(operands, self._core_ranks, strict=True) if x is not None]
        batch_rank = max(rank for _, rank in given)
        arrays = compat.vary_alike([jax.lax.expand_dims(x, range(batch_rank - rank)) for x, rank in given])
        return list(self._primitive.bind(*arrays, absent=absent, summed=summed, **params))

    def _with_gaps(self, values: Sequence[Any], absent: tuple[int, ...]) -> list[Any]:
        rest = iter(values)
        return [None if i in absent else next(rest) for i in range(len(self._core_ranks))]

    def _batch_rank(self, first_operand: Any) -> int:
        return len(first_operand.shape) - self._core_ranks[0]

    def _split(self, arrays: Sequence[Any], absent: tuple[int, ...]) -> tuple[tuple[int, ...], list[Any]]:
        """The batch shape, and each operand's core shape."""
        rank = self._batch_rank(arrays[0])
        batch = jnp.broadcast_shapes(*(x.shape[:rank] for x in arrays))
        return batch, self._with_gaps([ShapeDtypeStruct(x.shape[rank:], x.dtype) for x in arrays], absent)

    def _results(
        self, arrays: Sequence[Any], absent: tuple[int, ...], summed: tuple[int, ...], params: dict[str, Any]
    ) -> list[ShapeDtypeStruct]:
        batch, cores = self._split(arrays, absent)
        batch = tuple(1 if axis in summed else size for axis, size in enumerate(batch))
        return [ShapeDtypeStruct(batch + core.shape, core.dtype) for core in self._out_shapes(*cores, **params)]

    def _abstract_eval(
        self, *avals: ShapedArray, absent: tuple[int, ...], summed: tuple[int, ...], **params: Any
    ) -> list[ShapedArray]:
        library.check_dtype(self.name, "operand 0", avals[0].dtype)
        spec = sharding.explicit_spec(self.name, avals, self._batch_rank(avals[0]), summed)
        return [compat.result_aval(avals, x.shape, x.dtype, spec) for x in self._results(avals, absent, summed, params)]

    def _run_on_one_device(
        self, platform: str, *arrays: Array, absent: tuple[int, ...], summed: tuple[int, ...], **params: Any
    ) -> list[Array]:
        batch, cores = self._split(arrays, absent)
        results = self._results(arrays, absent, summed, params)
        scratch = [ShapeDtypeStruct((*batch, self._workspace(*cores, **params)), np.uint8)] if self._workspace else []

        def call(*operands: Array | None, **attributes: Any) -> Sequence[Array]:
            return jax.ffi.ffi_call(library.target(self.name), results + scratch)(
                *(x for x in operands if x is not None),
                batch_rank=len(batch),
                absent=sum(1 << i for i, x in enumerate(operands) if x is None),
                **attributes,
            )

        return list(self._lower(call, *self._with_gaps(arrays, absent), platform=platform, **params)[: len(results)])

    def _refuse(self, ctx: mlir.LoweringRuleContext, *_: Any, **__: Any) -> NoReturn:
        library.refuse_platforms(self.name, compat.lowering_platforms(ctx))

    def _lowering(self, platform: str, ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
        if not compat.is_exporting(ctx):  # an exported program may run where there are more kernels
            library.check_loaded(self.name, platform)
        run: Callable[..., Any] = partial(self._run_on_one_device, platform, **params)
        batch_rank = self._batch_rank(ctx.avals_in[0])
        if batch_rank > 0 and compat.will_be_partitioned(ctx):
            run = sharding.over_batch_axes(run, ctx.avals_in, ctx.avals_out, batch_rank, params["summed"])
        return mlir.lower_fun(run, multiple_results=True)(ctx, *values)

    def _batch(
        self, arrays: Sequence[Array], axes: Sequence[int | None], *, summed: tuple[int, ...], **params: Any
    ) -> tuple[list[Array], list[int]]:
        leading = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
        results = self._primitive.bind(*leading, summed=tuple(axis + 1 for axis in summed), **params)
        return results, [0] * len(results)

    def _jvp(
        self, arrays: Sequence[Array], tangents: Sequence[Any], *, absent: tuple[int, ...], **params: Any
    ) -> tuple[list[Array], list[Any]]:
        results = self._primitive.bind(*arrays, absent=absent, **params)
        moved: Sequence[Array | None] = [None] * len(results)
        if self._jvp_rule is not None:
            nonzero = [None if isinstance(t, ad.Zero) else t for t in tangents]
            moved = self._jvp_rule(self._with_gaps(arrays, absent), self._with_gaps(nonzero, absent), **params)
        elif any(jnp.issubdtype(x.dtype, jnp.inexact) for x in results):
            raise NotImplementedError(f"{self.name}: this op has floating results but no jvp rule.")
        return results, [
            ad.Zero(jax.typeof(x).to_tangent_aval()) if t is None else t for x, t in zip(results, moved, strict=True)
        ]

    def _transpose(
        self, cotangents: Sequence[Any], *arrays: Any, absent: tuple[int, ...], summed: tuple[int, ...], **params: Any
    ) -> list[Any]:
        assert self._transpose_rule is not None
        (wanted,) = [x for x in arrays if ad.is_undefined_primal(x)]
        if all(isinstance(ct, ad.Zero) for ct in cotangents):
            return [None] * len(arrays)
        shape = wanted.aval.shape
        first = arrays[0].aval if arrays[0] is wanted else arrays[0]
        linear = Linear(tuple(axis for axis in range(self._batch_rank(first)) if shape[axis] == 1))
        operands = self._with_gaps([linear if x is wanted else x for x in arrays], absent)
        result = self._transpose_rule([ad.instantiate_zeros(ct) for ct in cotangents], operands, **params)

        if unsummed := [axis for axis in linear.shared if result.shape[axis] != 1]:
            result = result.sum(unsummed, keepdims=True)
        if result.shape != shape:  # it was the only operand to span a summed axis
            result = result + ad.zeros_like_aval(wanted.aval)
        return [result if x is wanted else None for x in arrays]
