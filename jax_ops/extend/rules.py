"""Turns an outside op's derivative rules into the factory's, and checks what they return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ops.core import primitive
from jax_ops.core.checks import Checks
from jax_ops.core.primitive import Op
from jax_ops.extend.attributes import Attributes


@dataclass(frozen=True)
class Linear:
    """Stands, in a `transpose` rule, for an operand whose cotangent is wanted.

    Attributes:
        core_shape: The operand's shape without batch axes.
        dtype: Its dtype.
    """

    core_shape: tuple[int, ...]
    dtype: np.dtype[Any]


class NoRuleError(NotImplementedError):
    """A derivative was asked for that the op's author has not given."""


def _moves(x: Any) -> bool:
    return x is not None and jnp.issubdtype(x.dtype, jnp.inexact)


def _alike(x: Any, tangent: Any) -> tuple[Any, ...]:
    """An operand and its tangent in one shape: `vmap` may have mapped only one of them."""
    if tangent is None:
        return x, jnp.zeros_like(x) if _moves(x) else None
    return tuple(jnp.broadcast_arrays(x, tangent))


def cores_of(operands: Sequence[Any], ranks: Sequence[int]) -> list[Any]:
    def core(x: Any, rank: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(x.core_shape if isinstance(x, Linear) else x.shape[x.ndim - rank :], x.dtype)

    return [x if x is None else core(x, rank) for x, rank in zip(operands, ranks, strict=True)]


def batches_of(operands: Sequence[Any], ranks: Sequence[int]) -> list[tuple[int, ...]]:
    return [x.shape[: x.ndim - rank] for x, rank in zip(operands, ranks, strict=True) if x is not None]


class Rules:
    def __init__(
        self,
        name: str,
        core_ranks: tuple[int, ...],
        results: Callable[..., Any],
        *,
        jvp: Callable[..., Any] | None,
        transpose: Callable[..., Any] | None,
        vjp: Callable[..., Any] | None,
    ) -> None:
        self._check, self._ranks, self._results_of = Checks(name), core_ranks, results
        self._jvp, self._transpose, self._vjp = jvp, transpose, vjp
        # With `vjp`, the results' tangents are an op of the operands and their tangents, which transposes to it.
        count = len(core_ranks)
        self._tangent = Op(
            f"{name}_tangent",
            core_ranks=core_ranks * 2,
            out_shapes=lambda *x, attributes: [
                *filter(_moves, jax.tree.leaves(results(*x[:count], attributes=attributes)))
            ],
            composed=self._push,
            jvp=primitive.differentiate(self._push),
            transpose=self._pull,
        )

    def jvp(self, operands: Sequence[Any], tangents: Sequence[Any], *, attributes: Attributes, **_: Any) -> list[Any]:
        results = jax.tree.leaves(self._results(operands, attributes))
        if not any(map(_moves, results)):
            return [None] * len(results)
        if self._jvp is None and self._vjp is None:
            self._lacks(
                "it has no gradient rule. Pass jvp= or vjp= to define_op, or call it on jax.lax.stop_gradient(x)."
            )
        found = iter((self._push if self._vjp is None else self._tangent)(*operands, *tangents, attributes=attributes))
        return [next(found) if _moves(x) else None for x in results]

    def transpose(self, cotangents: Sequence[Any], operands: Sequence[Any], *, attributes: Attributes) -> list[Any]:
        if self._transpose is None:
            raise NotImplementedError(
                f"{self._check.op}: a jvp rule passes a tangent through this op, so reverse mode needs its transpose. "
                "Pass transpose= to define_op."
            )
        linear = [isinstance(x, primitive.Linear) for x in operands]
        given = [Linear(x.core.shape, x.core.dtype) if each else x for x, each in zip(operands, linear, strict=True)]
        results = self._results(given, attributes)
        return self._for_operands("transpose", self._transpose, given, linear, results, cotangents, attributes)

    def _push(self, *arrays: Any, attributes: Attributes, **_: Any) -> list[Array]:
        if self._jvp is None:
            self._lacks("vjp gives only reverse mode. For forward mode, also pass jvp= to define_op.")
        operands, tangents = arrays[: len(self._ranks)], arrays[len(self._ranks) :]
        operands, dense = zip(*map(_alike, operands, tangents), strict=True)
        results = self._results(operands, attributes)
        found = self._jvp(operands, dense, **attributes.as_keywords())
        listed = self._listed("jvp", found, len(results), "result") if isinstance(results, tuple) else [found]
        batch, moved = jnp.broadcast_shapes(*batches_of(operands, self._ranks)), []
        for i, (core, t) in enumerate(zip(jax.tree.leaves(results), listed, strict=True)):
            if _moves(core):
                t = jnp.zeros(core.shape, core.dtype) if t is None else t
                moved.append(self._fitted(f"the tangent that jvp gives for result {i}", t, core, batch))
        return moved

    def _pull(self, cotangents: Sequence[Any], arrays: Sequence[Any], *, attributes: Attributes) -> list[Any]:
        assert self._vjp is not None
        operands, wanted = (
            arrays[: len(self._ranks)],
            [isinstance(t, primitive.Linear) for t in arrays[len(self._ranks) :]],
        )
        results, floating = self._results(operands, attributes), iter(cotangents)
        padded = [next(floating) if _moves(x) else None for x in jax.tree.leaves(results)]
        return self._for_operands("vjp", self._vjp, operands, wanted, results, padded, attributes)

    def _for_operands(
        self,
        label: str,
        rule: Callable[..., Any],
        operands: Sequence[Any],
        wanted: Sequence[bool],
        results: Any,
        cotangents: Sequence[Any],
        attributes: Attributes,
    ) -> list[Any]:
        """Calls a rule that takes cotangents, and gives those of the wanted operands."""
        pairs = list(zip(jax.tree.leaves(results), cotangents, strict=True))
        given = tuple(x if _moves(core) else None for core, x in pairs)
        batch = next(x.shape[: x.ndim - core.ndim] for core, x in pairs if _moves(core))
        found = rule(tuple(operands), given if isinstance(results, tuple) else given[0], **attributes.as_keywords())
        listed = self._listed(label, found, len(operands), "operand")
        entries = zip(listed, cores_of(operands, self._ranks), wanted, strict=True)
        return [
            None if x is None else self._fitted(f"the cotangent that {label} gives for operand {i}", x, core, batch)
            for i, (x, core, each) in enumerate(entries)
            if each
        ]

    def _results(self, operands: Sequence[Any], attributes: Attributes) -> Any:
        return self._results_of(*cores_of(operands, self._ranks), attributes=attributes)

    def _listed(self, label: str, found: Any, count: int, each: str) -> Sequence[Any]:
        if not isinstance(found, tuple | list) or len(found) != count:
            got = len(found) if isinstance(found, tuple | list) else "no tuple"
            self._check.fail(TypeError, label, f"return a tuple of {count}, one for each {each}", got)
        return found

    def _fitted(self, label: str, x: Any, core: ShapeDtypeStruct, batch: tuple[int, ...]) -> Array:
        """It may have size 1 on batch axes, or leave the first ones out."""
        wanted = f"be {core.dtype}{[*batch, *core.shape]}"
        if not isinstance(x, Array | np.ndarray):
            self._check.fail(TypeError, label, wanted, type(x).__name__)
        rank = x.ndim - core.ndim
        fits = 0 <= rank <= len(batch) and x.shape[rank:] == core.shape and x.dtype == core.dtype
        if not fits or any(n not in (1, m) for n, m in zip(x.shape, batch[len(batch) - rank :], strict=False)):
            self._check.fail(TypeError, label, wanted, f"{x.dtype}{list(x.shape)}")
        return jax.lax.expand_dims(x, range(len(batch) - rank))

    def _lacks(self, advice: str) -> NoReturn:
        raise NoRuleError(f"{self._check.op}: {advice}")
