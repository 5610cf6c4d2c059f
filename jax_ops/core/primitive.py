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
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching, mlir

from jax_ops.core import compat, library, sharding
from jax_ops.core.checks import Checks
from jax_ops.core.limits import Sizes
from jax_ops.core.sharding import Shard, Summed


@dataclass(frozen=True)
class Linear:
    """Stands, in a transpose rule, for an operand whose cotangent is wanted."""

    core: ShapeDtypeStruct
    shared: tuple[int, ...]  # batch axes on which it has size 1


def leaving_out(*names: str) -> Callable[..., Sequence[Array]]:
    """The `lower` rule that passes every parameter but these on as an attribute."""

    def lower(call: Callable[..., Sequence[Array]], *operands: Any, shard: Shard, **params: Any) -> Sequence[Array]:
        return call(*operands, **{name: value for name, value in params.items() if name not in names})

    return lower


class Op:
    """A registered kernel as a JAX primitive.

    Call it with positional operands, `None` for an optional one left out, and hashable keyword parameters. It returns
    a list of results. `summed=(axes, ...)` asks a kernel that supports it to sum each result over those batch axes,
    which keep size 1. The rules below get the same operands and parameters.

    Args:
        name: The kernel's name in `xla_ffi/registry.cc`. Operand 0 picks its dtype.
        kernel: Its name in the library, if that is another, as for an outside op.
        core_ranks: Each operand's rank without batch axes.
        flat: Whether each core is one axis, which the kernel lets a buffer leave out if its size is 1. It is then left
            out, because XLA's CPU backend in JAX 0.10 copies a 16-bit array to give it such an axis.
        extras: A parameter that asks for the results after the first. It is turned off where none of them is used.
        out_shapes: `(*core shapes, **params) -> core shapes of the results`, all as `ShapeDtypeStruct`s.
        workspace: `(*core shapes, **params) -> bytes` of scratch for each batch item.
        limits: `(Sizes, *core shapes, **params)`, which refuses sizes that only this kernel cannot count. The factory
            checks those that hold for every kernel of ours.
        lower: `(call, *operands, shard=, **params) -> call(*operands, **attributes)`, traced for each device's
            `Shard` of the work. By default, the parameters are the attributes. `call` also takes `scratch_bytes=`,
            for scratch that is not per batch item.
        composed: `(*operands, summed=, **params) -> results`, for an op with no kernel. It is a function of other
            primitives that is one only for the sake of its rules.
        jvp: `(operands, tangents, summed=, **params) -> tangents of the results`, with `None` for zero. An op with
            only integer results needs none.
        transpose: `(cotangents, operands, **params) -> cotangents` of the operands that are a `Linear`, in order, with
            `None` for zero. The factory sums each over any of that operand's shared axes that the rule has not.
    """

    def __init__(
        self,
        name: str,
        *,
        kernel: str = "",
        core_ranks: Sequence[int],
        out_shapes: Callable[..., Sequence[ShapeDtypeStruct]],
        flat: bool = False,
        extras: str = "",
        workspace: Callable[..., int] | None = None,
        limits: Callable[..., None] | None = None,
        lower: Callable[..., Sequence[Array]] | None = None,
        composed: Callable[..., Sequence[Array]] | None = None,
        jvp: Callable[..., Sequence[Array | None]] | None = None,
        transpose: Callable[..., Sequence[Array | None]] | None = None,
    ) -> None:
        self.name, self._kernel = name, kernel or name
        self._core_ranks, self._flat, self._limits = tuple(core_ranks), flat, limits
        self._out_shapes, self._workspace, self._composed = out_shapes, workspace, composed
        self._lower = lower or leaving_out()
        self._jvp_rule, self._transpose_rule = jvp, transpose

        self._primitive = compat.new_primitive(library.target(self._kernel))
        self._primitive.def_abstract_eval(self._abstract_eval)
        mlir.register_lowering(self._primitive, self._refuse)
        for platform in library.PLATFORMS:
            mlir.register_lowering(self._primitive, partial(self._lowering, platform), platform=platform)
        batching.primitive_batchers[self._primitive] = self._batch
        ad.primitive_jvps[self._primitive] = self._jvp
        if extras:
            compat.drop_unused_extras(self._primitive, extras)
        if transpose is not None:
            ad.primitive_transposes[self._primitive] = self._transpose

    def __call__(self, *operands: Array | None, summed: Summed = (), **params: Any) -> list[Array]:
        absent = tuple(i for i, x in enumerate(operands) if x is None)
        given = [(x, x.ndim - rank) for x, rank in zip(operands, self._core_ranks, strict=True) if x is not None]
        batch_rank = max(rank for _, rank in given)
        arrays = compat.vary_alike([jax.lax.expand_dims(x, range(batch_rank - rank)) for x, rank in given])
        return list(self._primitive.bind(*arrays, absent=absent, summed=summed, **params))

    def _with_gaps(self, values: Sequence[Any], absent: tuple[int, ...]) -> list[Any]:
        rest = iter(values)
        return [None if i in absent else next(rest) for i in range(len(self._core_ranks))]

    def _batch_rank(self, first_operand: Any) -> int:
        """Operand 0 is never optional."""
        return len(first_operand.shape) - self._core_ranks[0]

    def _split(self, arrays: Sequence[Any], absent: tuple[int, ...]) -> tuple[tuple[int, ...], list[Any]]:
        """The batch shape, and each operand's core shape."""
        rank = self._batch_rank(arrays[0])
        batch = jnp.broadcast_shapes(*(x.shape[:rank] for x in arrays))
        return batch, self._with_gaps([ShapeDtypeStruct(x.shape[rank:], x.dtype) for x in arrays], absent)

    def _results(
        self, arrays: Sequence[Any], absent: tuple[int, ...], summed: Summed, params: dict[str, Any]
    ) -> list[ShapeDtypeStruct]:
        batch, cores = self._split(arrays, absent)
        return [
            ShapeDtypeStruct((*(1 if axis in axes else n for axis, n in enumerate(batch)), *core.shape), core.dtype)
            for core, axes in zip(self._out_shapes(*cores, **params), sharding.for_each_result(summed), strict=False)
        ]

    def _abstract_eval(
        self, *avals: ShapedArray, absent: tuple[int, ...], summed: Summed, **params: Any
    ) -> list[ShapedArray]:
        if self._composed is None:
            library.check_dtype(self._kernel, "operand 0", avals[0].dtype, caller=self.name)
        results = self._results(avals, absent, summed, params)
        if self._composed is None and not self._kernel.startswith(library.OUTSIDE):
            self._check_limits(avals, results, absent, params)
        spec = sharding.explicit_spec(self.name, avals, self._batch_rank(avals[0]))
        return [
            compat.result_aval(avals, x.shape, x.dtype, [None if i in axes else name for i, name in enumerate(spec)])
            for x, axes in zip(results, sharding.for_each_result(summed), strict=False)
        ]

    def _check_limits(
        self, operands: Sequence[Any], results: Sequence[Any], absent: tuple[int, ...], params: dict[str, Any]
    ) -> None:
        batch, cores = self._split(operands, absent)
        sizes = Sizes(Checks(self.name), batch, [x.shape for x in operands], [x.shape for x in results])
        if not self._flat:
            sizes.check_items()
            sizes.check_axes()
        sizes.check_elements()
        if self._limits is not None:
            self._limits(sizes, *cores, **params)

    def _run_on_one_device(
        self, shard: Shard, *arrays: Array, absent: tuple[int, ...], summed: Summed, **params: Any
    ) -> list[Array]:
        batch, cores = self._split(arrays, absent)
        results = self._results(arrays, absent, summed, params)
        scratch = [ShapeDtypeStruct((*batch, self._workspace(*cores, **params)), np.uint8)] if self._workspace else []

        def passed(shape: tuple[int, ...]) -> tuple[int, ...]:
            return shape[:-1] if self._flat and shape[len(batch) :] == (1,) else shape

        def call(*operands: Array | None, scratch_bytes: int | None = None, **attributes: Any) -> Sequence[Array]:
            shared = [] if scratch_bytes is None else [ShapeDtypeStruct((*[1] * len(batch), scratch_bytes), np.uint8)]
            outputs = [ShapeDtypeStruct(passed(x.shape), x.dtype) for x in results] + scratch + shared
            found = jax.ffi.ffi_call(library.target(self._kernel), outputs)(
                *(x.reshape(passed(x.shape)) for x in operands if x is not None),
                batch_rank=len(batch),
                absent=sum(1 << i for i, x in enumerate(operands) if x is None),
                **attributes,
            )
            return [x.reshape(like.shape) for x, like in zip(found, results, strict=False)]

        return list(self._lower(call, *self._with_gaps(arrays, absent), shard=shard, **params))

    def _refuse(self, ctx: mlir.LoweringRuleContext, *_: Any, **__: Any) -> NoReturn:
        library.refuse_platforms(self.name, compat.lowering_platforms(ctx))

    def _lowering(self, platform: str, ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
        if self._composed is None and not compat.is_exporting(ctx):  # a program may run where there are more kernels
            library.check_loaded(self.name, self._kernel, platform)
        on_shard, whole = partial(self._run_on_one_device, **params), Shard(platform)
        run: Callable[..., Any] = partial(on_shard, whole)
        batch_rank = self._batch_rank(ctx.avals_in[0])
        if self._composed is not None:
            run = partial(self._compose, ctx.avals_out, **params)
        elif batch_rank > 0 and compat.will_be_partitioned(ctx):
            run = sharding.over_batch_axes(on_shard, whole, ctx.avals_in, ctx.avals_out, batch_rank, params["summed"])
        return mlir.lower_fun(run, multiple_results=True)(ctx, *values)

    def _compose(self, avals: Sequence[Any], *arrays: Array, absent: tuple[int, ...], **params: Any) -> list[Array]:
        assert self._composed is not None
        return list(map(spread, self._composed(*self._with_gaps(arrays, absent), **params), avals))

    def _batch(
        self, arrays: Sequence[Array], axes: Sequence[int | None], *, summed: Summed, **params: Any
    ) -> tuple[list[Array], list[int]]:
        leading = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
        summed = tuple(tuple(axis + 1 for axis in axes) for axes in summed)
        results = self._primitive.bind(*leading, summed=summed, **params)
        return results, [0] * len(results)

    def _jvp(
        self, arrays: Sequence[Array], tangents: Sequence[Any], *, absent: tuple[int, ...], **params: Any
    ) -> tuple[list[Array], list[Any]]:
        results = self._primitive.bind(*arrays, absent=absent, **params)
        moved: Sequence[Array | None] = [None] * len(results)
        if self._jvp_rule is not None:
            nonzero = [*map(unless_zero, tangents)]
            moved = self._jvp_rule(self._with_gaps(arrays, absent), self._with_gaps(nonzero, absent), **params)
        elif any(jnp.issubdtype(x.dtype, jnp.inexact) for x in results):
            raise NotImplementedError(f"{self.name}: this op has floating results but no jvp rule.")
        return results, [
            ad.Zero(jax.typeof(x).to_tangent_aval()) if t is None else spread(t, jax.typeof(x))
            for x, t in zip(results, moved, strict=True)
        ]

    def _transpose(
        self, cotangents: Sequence[Any], *arrays: Any, absent: tuple[int, ...], summed: Summed, **params: Any
    ) -> list[Any]:
        assert self._transpose_rule is not None
        if all(isinstance(ct, ad.Zero) for ct in cotangents):
            return [None] * len(arrays)
        avals = {i: x.aval for i, x in enumerate(arrays) if ad.is_undefined_primal(x)}
        rank = self._batch_rank(avals.get(0, arrays[0]))
        wanted = {
            i: Linear(ShapeDtypeStruct(x.shape[rank:], x.dtype), tuple(a for a in range(rank) if x.shape[a] == 1))
            for i, x in avals.items()
        }
        operands = self._with_gaps([wanted.get(i, x) for i, x in enumerate(arrays)], absent)
        found = self._transpose_rule([ad.instantiate_zeros(ct) for ct in cotangents], operands, **params)

        results: list[Array | None] = [None] * len(arrays)
        for (i, linear), result in zip(wanted.items(), found, strict=True):
            if result is None:
                continue
            if unsummed := [axis for axis in linear.shared if result.shape[axis] != 1]:
                wide = np.float32 if result.dtype.itemsize < 4 else None
                result = result.sum(unsummed, wide, keepdims=True).astype(result.dtype)
            results[i] = spread(result, avals[i])
        return results


def unless_zero(tangent: Any) -> Any:
    """`None` for a symbolic zero, of a primitive's rule or of a `custom_jvp`."""
    return None if isinstance(tangent, ad.Zero | SymbolicZero) else tangent


def spread(x: Array, aval: Any) -> Array:
    """Broadcasts what a rule gave along the batch axes that none of its terms spans."""
    if x.shape == aval.shape:
        return x
    return jnp.broadcast_to(x, aval.shape, out_sharding=aval.sharding if any(aval.sharding.spec) else None)


def differentiate(composed: Callable[..., Sequence[Array]]) -> Callable[..., Sequence[Array]]:
    """The jvp rule of an op that equals `composed(*operands, summed=, **params)`."""

    def jvp(operands: Sequence[Any], tangents: Sequence[Array | None], **params: Any) -> Sequence[Array]:
        def of_moving(moving: dict[int, Array]) -> Sequence[Array]:
            return composed(*(moving.get(i, x) for i, x in enumerate(operands)), **params)

        moving = {i: t for i, t in enumerate(tangents) if t is not None}
        return jax.jvp(of_moving, ({i: operands[i] for i in moving},), (moving,))[1]  # type: ignore[no-any-return]

    return jvp
