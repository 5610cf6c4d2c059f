"""The primitive factory: from core ranks and a shape rule to a kernel that works under every JAX transformation.

This file has the derivatives. Shapes, `vmap` and lowering are in batched.py.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jax_ops.core import compat
from jax_ops.core.batched import BatchedPrimitive, broadcast_like
from jax_ops.core.options import chosen_implementation
from jax_ops.core.plain import Form, Summed, sum_over


@dataclass(frozen=True)
class Linear:
    """Stands, in a `transpose` or `vjp` rule, for an operand whose cotangent is wanted."""

    core: ShapeDtypeStruct
    shared: tuple[int, ...]  # batch axes on which it has size 1


class Op(BatchedPrimitive):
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
        extras: A parameter that asks for the results after the first. It is set to false where none of them is used.
        out_shapes: `(*core shapes, **params) -> core shapes of the results`, all as `ShapeDtypeStruct`s.
        workspace: `(*core shapes, **params) -> bytes` of scratch for each batch item.
        limits: `(Sizes, *core shapes, **params)`, which refuses sizes that only this kernel cannot count. The factory
            checks those that hold for every kernel of ours.
        lower: `(call, *operands, platform=, **params) -> call(*operands, **attributes)`. By default, the parameters
            are the attributes. `call` also takes `scratch_bytes=`, for scratch that is not per batch item, and
            `jax_ops_cores=`, for the core shapes of the kernel's results if they are not the op's.
        plain: `(*operands, batch_rank=, summed=, **params) -> results`: the kernel in `jax.numpy` and `lax`, for other
            back ends and for `implementation="xla"`. It never sees an empty batch. `for_each_item` makes one from a
            function of one item.
        composed: `(*operands, summed=, **params) -> results`, for an op with no kernel. It is a function of other
            primitives that is one only for the sake of its rules.
        jvp: `(operands, tangents, summed=, **params) -> tangents of the results`, with `None` for zero. An op with
            only integer results needs none.
        transpose: `(cotangents, operands, **params) -> cotangents` of the operands that are a `Linear`, in order, with
            `None` for zero. The factory sums each over any of that operand's shared axes that the rule has not.
        vjp: `(cotangents, operands, wanted, **params) -> cotangents` as from `transpose`, for a backward kernel that
            makes several gradients in one pass. `wanted` has a `Linear` or `None` for each operand, and an integer
            result's cotangent is `None`. It needs a `jvp`, which gives forward mode and the higher orders.
        residuals: `(operands, tangents, **params) -> (operands, tangents)`, which are what `jvp` and `vjp` then get.
            An operand that it replaces with `None` is not kept for the backward pass, and is `None` in `out_shapes`.
        multilinear: Whether the op is linear in each floating operand by itself. A lone tangent then takes its
            operand's place in another call, so `jvp` and `vjp` serve only where there are several.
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
        plain: Form | None = None,
        composed: Callable[..., Sequence[Array]] | None = None,
        jvp: Callable[..., Sequence[Array | None]] | None = None,
        transpose: Callable[..., Sequence[Array | None]] | None = None,
        vjp: Callable[..., Sequence[Array | None]] | None = None,
        residuals: Callable[..., tuple[Sequence[Any], Sequence[Any]]] | None = None,
        multilinear: bool = False,
    ) -> None:
        super().__init__(name, kernel, core_ranks, out_shapes, flat, extras, workspace, limits, lower, plain, composed)
        self._jvp_rule, self._transpose_rule = jvp, transpose
        self._residuals, self._multilinear = residuals, multilinear
        ad.primitive_jvps[self._primitive] = _as_implemented(self._jvp)
        if transpose is not None:
            ad.primitive_transposes[self._primitive] = _as_implemented(self._transpose)
        assert vjp is not None or residuals is None, f"{name}: residuals are for a vjp rule."
        if vjp is not None:
            assert jvp is not None, f"{name}: an op with a vjp rule also needs a jvp rule."
            self._jvp_rule = Tangent(
                f"{name}_tangent",
                core_ranks=core_ranks,
                tangent_ranks=core_ranks,
                out_shapes=lambda *cores, **params: out_shapes(*cores[: len(core_ranks)], **params),
                jvp=jvp,
                vjp=vjp,
            )

    def tangent(self, operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Sequence[Any]:
        """The tangents of the results, for another op's rule. The arguments are as `jvp` gets them."""
        assert self._jvp_rule is not None
        if self._multilinear and sum(map(is_floating, tangents)) == 1:
            return self(*(t if is_floating(t) else x for x, t in zip(operands, tangents, strict=True)), **params)
        return self._jvp_rule(operands, tangents, **params)

    def _jvp(
        self, arrays: Sequence[Array], tangents: Sequence[Any], *, absent: tuple[int, ...], **params: Any
    ) -> tuple[list[Array], list[Any]]:
        results = self._primitive.bind(*arrays, absent=absent, implementation=chosen_implementation.value, **params)
        operands: Sequence[Any] = self._with_gaps(arrays, absent)
        tangents = self._with_gaps([*map(unless_zero, tangents)], absent)
        found: Sequence[Array | None] = [None] * len(results)
        if self._residuals is not None:
            operands, tangents = self._residuals(operands, tangents, **params)
            frame = _frame(tangents, results[0], self._batch_rank(arrays[0], absent))
            found = self.tangent(operands, tangents, frame=frame, **params)
        elif self._jvp_rule is not None:
            found = self.tangent(operands, tangents, **params)
        elif any(map(is_floating, results)):
            raise NotImplementedError(f"{self.name}: this op has floating results but no jvp rule.")
        return results, [
            ad.Zero(jax.typeof(x).to_tangent_aval()) if t is None else broadcast_like(t, jax.typeof(x))
            for x, t in zip(results, found, strict=True)
        ]

    def _transpose(
        self, cotangents: Sequence[Any], *arrays: Any, absent: tuple[int, ...], summed: Summed, **params: Any
    ) -> list[Any]:
        assert self._transpose_rule is not None
        if all(isinstance(ct, ad.Zero) for ct in cotangents):
            return [None] * len(arrays)
        avals = {i: x.aval for i, x in enumerate(arrays) if ad.is_undefined_primal(x)}
        rank = self._batch_rank(avals.get(0, arrays[0]), absent)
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
            unsummed = [axis for axis in linear.shared if result.shape[axis] != 1]
            results[i] = broadcast_like(sum_over(result, unsummed), avals[i])
        return results


class Tangent:
    """A linear map of tangents that runs as the formula `jvp`, and transposes to the backward pass `vjp`.

    It is one primitive, so that its transpose sees all the tangents at once. `Op` makes one from its own `vjp`. Make
    one directly for a part of a backward pass that has several stages.

    Args:
        name: The primitive's name.
        core_ranks: Each operand's rank without batch axes.
        tangent_ranks: Likewise for each tangent.
        out_shapes: As in `Op`, from the core shapes of the operands and then of the tangents.
        jvp: As in `Op`.
        vjp: As in `Op`. `wanted` has an entry for each tangent.
    """

    def __init__(
        self,
        name: str,
        *,
        core_ranks: Sequence[int],
        tangent_ranks: Sequence[int],
        out_shapes: Callable[..., Sequence[ShapeDtypeStruct]],
        jvp: Callable[..., Sequence[Array | None]],
        vjp: Callable[..., Sequence[Array | None]],
    ) -> None:
        self._count, self._ranks = len(core_ranks), (*core_ranks, *tangent_ranks)
        self._out_shapes, self._jvp, self._vjp = out_shapes, jvp, vjp
        # Its operands are the operands, the tangents and a `_frame`. Its results are only the floating ones.
        self._op = Op(
            name,
            core_ranks=(*self._ranks, 1),
            out_shapes=lambda *cores, **params: [*filter(is_floating, out_shapes(*cores[:-1], **params))],
            composed=self._formula,
            jvp=differentiate(self._formula),
            transpose=self._transpose,
        )

    def __call__(
        self,
        operands: Sequence[Any],
        tangents: Sequence[Any],
        *,
        frame: Array | None = None,
        summed: Summed = (),
        **params: Any,
    ) -> list[Any]:
        assert not summed, f"{self._op.name}: a vjp rule cannot serve summed results."
        results = self._results([*operands, *tangents], params)
        if not any(map(is_floating, results)):
            return [None] * len(results)
        return _for_floating(results, self._op(*operands, *tangents, frame, **params))

    def _results(self, arrays: Sequence[Any], params: dict[str, Any]) -> Sequence[ShapeDtypeStruct]:
        def core(x: Any, rank: int) -> ShapeDtypeStruct:
            return x.core if isinstance(x, Linear) else ShapeDtypeStruct(x.shape[x.ndim - rank :], x.dtype)

        cores = [None if x is None else core(x, rank) for x, rank in zip(arrays, self._ranks, strict=True)]
        return self._out_shapes(*cores, **params)

    def _formula(self, *arrays: Any, summed: Summed, **params: Any) -> list[Array]:
        found = self._jvp(arrays[: self._count], arrays[self._count : -1], summed=summed, **params)
        pairs = zip(self._results(arrays[:-1], params), found, strict=True)
        return [jnp.zeros(x.shape, x.dtype) if t is None else t for x, t in pairs if is_floating(x)]

    def _transpose(self, cotangents: Sequence[Array], arrays: Sequence[Any], **params: Any) -> list[Array | None]:
        *arrays, frame = arrays
        wanted = [t if isinstance(t, Linear) else None for t in arrays[self._count :]]
        padded = _for_floating(self._results(arrays, params), cotangents)
        return [*self._vjp(padded, arrays[: self._count], wanted, **params), *[None] * isinstance(frame, Linear)]


def _as_implemented(rule: Callable[..., Any]) -> Callable[..., Any]:
    """The ops that a rule binds get the implementation of the op itself, whose `options` block may have ended."""

    def run(*args: Any, implementation: str, **params: Any) -> Any:
        with chosen_implementation(implementation):
            return rule(*args, **params)

    return run


def _frame(tangents: Sequence[Any], result: Array, batch_rank: int) -> Array:
    """An empty array with a result's batch axes and their sharding, which the residuals alone may not span.

    It is made from a tangent so that it is never a residual, and stays dead code. To compile a live empty array, XLA
    takes a step for each batch item.
    """
    tangent, like = next(t for t in tangents if t is not None), jax.typeof(result)
    empty = tangent.reshape(*tangent.shape[:batch_rank], math.prod(tangent.shape[batch_rank:]))[..., :0]
    spec = tuple(like.sharding.spec)[:batch_rank]
    return broadcast_like(empty, compat.result_aval([like], (*like.shape[:batch_rank], 0), empty.dtype, spec))


def _for_floating(results: Sequence[ShapeDtypeStruct], values: Sequence[Array]) -> list[Array | None]:
    """The values in the places of the floating results, and `None` in the others."""
    rest = iter(values)
    return [next(rest) if is_floating(x) else None for x in results]


def is_floating(x: Any) -> bool:
    """Whether it can have a tangent: it is real or complex, and not an operand that was left out."""
    return x is not None and jnp.issubdtype(x.dtype, jnp.inexact)


def floating(arrays: Sequence[Any], first: int = 0) -> list[int]:
    """The places, from `first` on, of the arrays that can have a tangent."""
    return [i for i, x in enumerate(arrays) if i >= first and is_floating(x)]


def unless_zero(tangent: Any) -> Any:
    """`None` for a symbolic zero, of a primitive's rule or of a `custom_jvp`."""
    return None if isinstance(tangent, ad.Zero | SymbolicZero) else tangent


def differentiate(composed: Callable[..., Sequence[Array]]) -> Callable[..., Sequence[Array]]:
    """The jvp rule of an op that equals `composed(*operands, summed=, **params)`."""

    def jvp(operands: Sequence[Any], tangents: Sequence[Array | None], **params: Any) -> Sequence[Array]:
        def of_varied(varied: dict[int, Array]) -> Sequence[Array]:
            return composed(*(varied.get(i, x) for i, x in enumerate(operands)), **params)

        nonzero = {i: t for i, t in enumerate(tangents) if t is not None}
        found: Sequence[Array] = jax.jvp(of_varied, ({i: operands[i] for i in nonzero},), (nonzero,))[1]
        return found

    return jvp
