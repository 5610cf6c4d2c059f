"""A kernel as a JAX primitive with batch axes: its shapes, its `vmap` rule and its lowering. `Op` adds derivatives.

An operand's shape is `(*batch, *core)`. All operands of a bound primitive have the same number of batch axes, and
one of size 1 is shared: the kernel reads it with stride 0. So `vmap` only ever adds an axis.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.interpreters import batching, mlir

from jax_ops.core import compat, library, plain
from jax_ops.core.checks import Checks
from jax_ops.core.implementation import uses_kernel
from jax_ops.core.limits import Sizes, public_caller
from jax_ops.core.options import chosen_implementation
from jax_ops.core.plain import Form, Summed
from jax_ops.core.sharding import lowering


def leaving_out(*names: str) -> Callable[..., Sequence[Array]]:
    """The `lower` rule that passes every parameter but these on as an attribute."""

    def lower(call: Callable[..., Sequence[Array]], *operands: Any, platform: str, **params: Any) -> Sequence[Array]:
        return call(*operands, **{name: value for name, value in params.items() if name not in names})

    return lower


class BatchedPrimitive:
    """The part of `Op` that computes values. `Op` describes the arguments."""

    def __init__(
        self,
        name: str,
        kernel: str,
        core_ranks: Sequence[int],
        out_shapes: Callable[..., Sequence[ShapeDtypeStruct]],
        flat: bool,
        extras: str,
        workspace: Callable[..., int] | None,
        limits: Callable[..., None] | None,
        lower: Callable[..., Sequence[Array]] | None,
        plain: Form | None,
        composed: Callable[..., Sequence[Array]] | None,
    ) -> None:
        self.name, self._kernel = name, kernel or name
        self._core_ranks, self._flat, self._limits = tuple(core_ranks), flat, limits
        self._out_shapes, self._workspace, self._composed = out_shapes, workspace, composed
        self._lower, self._plain = lower or leaving_out(), plain

        self._primitive = compat.new_primitive(library.target(self._kernel))
        self._primitive.def_abstract_eval(self._abstract_eval)
        for platform in (None, *library.PLATFORMS):
            mlir.register_lowering(self._primitive, partial(self._lowering, platform), platform=platform)
        batching.primitive_batchers[self._primitive] = self._batch
        if extras:
            compat.drop_unused_extras(self._primitive, extras)

    def __call__(self, *operands: Array | None, summed: Summed = (), **params: Any) -> list[Array]:
        absent = tuple(i for i, x in enumerate(operands) if x is None)
        given = [(x, x.ndim - rank) for x, rank in zip(operands, self._core_ranks, strict=True) if x is not None]
        batch_rank = max(rank for _, rank in given)
        arrays = compat.vary_alike([jax.lax.expand_dims(x, range(batch_rank - rank)) for x, rank in given])
        params["implementation"] = chosen_implementation.value
        return list(self._primitive.bind(*arrays, absent=absent, summed=summed, **params))

    def _with_gaps(self, values: Sequence[Any], absent: tuple[int, ...]) -> list[Any]:
        rest = iter(values)
        return [None if i in absent else next(rest) for i in range(len(self._core_ranks))]

    def _batch_rank(self, first: Any, absent: tuple[int, ...]) -> int:
        """From the first operand that is given."""
        return len(first.shape) - next(rank for i, rank in enumerate(self._core_ranks) if i not in absent)

    def _split(self, arrays: Sequence[Any], absent: tuple[int, ...]) -> tuple[tuple[int, ...], list[Any]]:
        """The batch shape, and each operand's core shape."""
        rank = self._batch_rank(arrays[0], absent)
        batch = jnp.broadcast_shapes(*(x.shape[:rank] for x in arrays))
        return batch, self._with_gaps([ShapeDtypeStruct(x.shape[rank:], x.dtype) for x in arrays], absent)

    def _results(
        self, arrays: Sequence[Any], absent: tuple[int, ...], summed: Summed, params: dict[str, Any]
    ) -> list[ShapeDtypeStruct]:
        batch, cores = self._split(arrays, absent)
        return [
            ShapeDtypeStruct((*(1 if axis in axes else n for axis, n in enumerate(batch)), *core.shape), core.dtype)
            for core, axes in zip(self._out_shapes(*cores, **params), _for_each_result(summed), strict=False)
        ]

    def _abstract_eval(
        self, *avals: ShapedArray, absent: tuple[int, ...], summed: Summed, implementation: str, **params: Any
    ) -> list[ShapedArray]:
        if self._composed is None:
            advice = " Convert it with astype, or add that dtype to the kernel's Declare."
            hint = advice * self._kernel.startswith(library.OUTSIDE)
            library.check_dtype(self._kernel, "operand 0", avals[0].dtype, hint, caller=self.name)
        results = self._results(avals, absent, summed, params)
        if self._composed is None and not self._kernel.startswith(library.OUTSIDE):
            self._check_limits(avals, results, absent, params)
        spec = _explicit_spec(self.name, avals, self._batch_rank(avals[0], absent))
        return [
            compat.result_aval(avals, x.shape, x.dtype, [None if i in axes else name for i, name in enumerate(spec)])
            for x, axes in zip(results, _for_each_result(summed), strict=False)
        ]

    def _check_limits(
        self, operands: Sequence[Any], results: Sequence[Any], absent: tuple[int, ...], params: dict[str, Any]
    ) -> None:
        batch, cores = self._split(operands, absent)
        check = Checks(public_caller(default=self.name))
        sizes = Sizes(check, batch, [x.shape for x in operands], [x.shape for x in results])
        if not self._flat:
            sizes.check_items()
            sizes.check_axes()
        sizes.check_elements()
        if self._limits is not None:
            self._limits(sizes, *cores, **params)

    def _run(
        self,
        platform: str,
        launch: Callable[..., Sequence[Array]],
        *arrays: Array,
        absent: tuple[int, ...],
        summed: Summed,
        **params: Any,
    ) -> list[Array]:
        batch, cores = self._split(arrays, absent)
        usual = self._results(arrays, absent, summed, params)
        scratch = [ShapeDtypeStruct((*batch, self._workspace(*cores, **params)), np.uint8)] if self._workspace else []

        def passed(shape: tuple[int, ...]) -> tuple[int, ...]:
            return shape[:-1] if self._flat and shape[len(batch) :] == (1,) else shape

        def call(
            *operands: Array | None,
            scratch_bytes: int | None = None,
            jax_ops_cores: Sequence[ShapeDtypeStruct] = (),
            **attributes: Any,
        ) -> Sequence[Array]:
            results = [ShapeDtypeStruct((*batch, *x.shape), x.dtype) for x in jax_ops_cores] or usual
            shared = [] if scratch_bytes is None else [ShapeDtypeStruct((*[1] * len(batch), scratch_bytes), np.uint8)]
            outputs = [ShapeDtypeStruct(passed(x.shape), x.dtype) for x in results] + scratch + shared
            attributes |= {"batch_rank": len(batch), "absent": sum(1 << i for i, x in enumerate(operands) if x is None)}
            inputs = [x.reshape(passed(x.shape)) for x in operands if x is not None]
            found = launch(library.target(self._kernel), attributes, inputs, outputs)
            return [x.reshape(like.shape) for x, like in zip(found, results, strict=False)]

        return list(self._lower(call, *self._with_gaps(arrays, absent), platform=platform, **params))

    def _lowering(
        self, platform: str | None, ctx: mlir.LoweringRuleContext, *values: Any, implementation: str, **params: Any
    ) -> Any:
        if self._composed is not None:
            with chosen_implementation(implementation):
                composed = partial(self._compose, ctx.avals_out, **params)
                return mlir.lower_fun(composed, multiple_results=True)(ctx, *values)
        has_form = self._plain is not None
        if uses_kernel(self.name, self._kernel, platform, ctx, asked=implementation, has_plain_form=has_form):
            assert platform is not None
            return lowering.lower_kernel(ctx, partial(self._run, platform, **params), values)
        return plain.lower(ctx, partial(self._run_plain, ctx.avals_out, **params), values)

    def _run_plain(self, avals: Sequence[Any], *arrays: Array, absent: tuple[int, ...], **params: Any) -> list[Array]:
        assert self._plain is not None
        rank = self._batch_rank(arrays[0], absent)
        if any(size == 0 for x in arrays for size in x.shape[:rank]) or all(x.size == 0 for x in avals):
            return [jnp.zeros(x.shape, x.dtype) for x in avals]
        return list(self._plain(*self._with_gaps(arrays, absent), batch_rank=rank, **params))

    def _compose(self, avals: Sequence[Any], *arrays: Array, absent: tuple[int, ...], **params: Any) -> list[Array]:
        assert self._composed is not None
        return list(map(broadcast_like, self._composed(*self._with_gaps(arrays, absent), **params), avals))

    def _batch(
        self, arrays: Sequence[Array], axes: Sequence[int | None], *, summed: Summed, **params: Any
    ) -> tuple[list[Array], list[int]]:
        leading = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
        summed = tuple(tuple(axis + 1 for axis in axes) for axes in summed)
        results = self._primitive.bind(*leading, summed=summed, **params)
        return results, [0] * len(results)


def _for_each_result(summed: Summed) -> Iterable[tuple[int, ...]]:
    return summed or repeat(())


def _explicit_spec(op: str, avals: Sequence[Any], batch_rank: int) -> list[Any]:
    """The sharding of the batch axes, where sharding is part of an array's type."""
    specs = [tuple(x.sharding.spec) for x in avals]
    for x, spec in zip(avals, specs, strict=True):
        if any(spec[batch_rank:]):
            raise ValueError(f"{op}: only batch axes may be sharded, got {x}. Gather it with jax.sharding.reshard.")
    result = []
    for axis in range(batch_rank):
        names = {spec[axis] for spec in specs} - {None}
        if len(names) > 1:
            raise ValueError(f"{op}: operands must shard batch axis {axis} alike, got {', '.join(map(str, avals))}.")
        result.append(names.pop() if names else None)
    return result


def broadcast_like(x: Array, aval: Any) -> Array:
    """Broadcasts what a rule gave along the batch axes that none of its terms spans."""
    if x.shape == aval.shape:
        return x
    return jnp.broadcast_to(x, aval.shape, out_sharding=aval.sharding if any(aval.sharding.spec) else None)
