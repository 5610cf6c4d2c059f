"""Adapts an outside op's derivative rules to `Op`, and checks what they return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ops.core import primitive
from jax_ops.core.checks import Checks
from jax_ops.core.primitive import is_floating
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


def _alike(x: Any, tangent: Any) -> tuple[Any, ...]:
    """An operand and its tangent in one shape: `vmap` may have mapped only one of them."""
    if tangent is None:
        return x, jnp.zeros_like(x) if is_floating(x) else None
    return tuple(jnp.broadcast_arrays(x, tangent))


def cores_of(operands: Sequence[Any], ranks: Sequence[int]) -> list[Any]:
    def core(x: Any, rank: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(x.core_shape if isinstance(x, Linear) else x.shape[x.ndim - rank :], x.dtype)

    return [x if x is None else core(x, rank) for x, rank in zip(operands, ranks, strict=True)]


def batches_of(operands: Sequence[Any], ranks: Sequence[int]) -> list[tuple[int, ...]]:
    return [x.shape[: x.ndim - rank] for x, rank in zip(operands, ranks, strict=True) if x is not None]


class Rules:
    """The methods `jvp`, `transpose` and `vjp` are the rules of the same names for `Op`."""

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

    def jvp(self, operands: Sequence[Any], tangents: Sequence[Any], *, attributes: Attributes, **_: Any) -> list[Any]:
        cores = jax.tree.leaves(results := self._results(operands, attributes))
        if not any(map(is_floating, cores)):
            return [None] * len(cores)
        if self._jvp is None and self._vjp is None:
            self._lacks(
                "it has no gradient rule. Pass jvp= or vjp= to define_op, or call it on jax.lax.stop_gradient(x)."
            )
        if self._jvp is None:
            self._lacks("vjp gives only reverse mode. For forward mode, also pass jvp= to define_op.")
        operands, dense = zip(*map(_alike, operands, tangents), strict=True)
        found = attributes.call(self._check, "jvp", self._jvp, operands, dense)
        listed = self._listed("jvp", found, len(cores), "result") if isinstance(results, tuple) else [found]
        batch = jnp.broadcast_shapes(*batches_of(operands, self._ranks))

        def checked(i: int, core: ShapeDtypeStruct) -> Array:
            tangent = jnp.zeros(core.shape, core.dtype) if listed[i] is None else listed[i]
            return self._fitted(f"the tangent that jvp gives for result {i}", tangent, core, batch)

        return [checked(i, core) if is_floating(core) else None for i, core in enumerate(cores)]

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

    def vjp(
        self, cotangents: Sequence[Any], operands: Sequence[Any], wanted: Sequence[Any], *, attributes: Attributes
    ) -> list[Any]:
        assert self._vjp is not None
        results, flags = self._results(operands, attributes), [x is not None for x in wanted]
        return self._for_operands("vjp", self._vjp, operands, flags, results, cotangents, attributes)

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
        given = tuple(x if is_floating(core) else None for core, x in pairs)
        batch = next(x.shape[: x.ndim - core.ndim] for core, x in pairs if is_floating(core))
        found = attributes.call(
            self._check, label, rule, tuple(operands), given if isinstance(results, tuple) else given[0]
        )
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
        """Checks an array from a rule, which may have size 1 on batch axes or leave the first ones out."""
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
