"""Finds what matters to a program in a traced function: its custom rules, and its calls back into Python."""

import re
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops.core.primitive import floating
from jax_ops.programs.modules import Rule

# JAX's own functions whose rules do not call them. The rules are the true derivatives, so removing one changes nothing.
_EXACT = re.compile(r"_(det|i0) at .*jax._src.numpy")
_Reach = tuple[int, int]  # a bit for each input that surely reaches a value, and for each that possibly does


class _Use(NamedTuple):
    source: str | None  # identifies the rule; None for one inside another program, which is known to be removed
    reverse: bool  # whether it may have a gradient that is not the transpose of a forward derivative
    rule: Rule


def _inner(equation: Any) -> list[Any]:
    # Here, since it would add 30 ms to `import jax_ops`.
    from jax.extend.core import jaxprs_in_params  # type: ignore[attr-defined, unused-ignore]

    return list(jaxprs_in_params(equation.params))


def callback_in(jaxpr: Any) -> str | None:
    for equation in jaxpr.eqns:
        if (name := equation.primitive.name) in ("debug_print", "debug_callback", "pure_callback", "io_callback"):
            return f"jax.{name.replace('debug_', 'debug.').replace('io_', 'experimental.io_')}"
        if found := next(filter(None, map(callback_in, _inner(equation))), None):
            return found
    return None


def custom_rules(
    function: Callable[..., list[Any]], shapes: Sequence[Any], weights: int, order: int
) -> tuple[bool, list[Rule]]:
    """Whether the derivatives up to `order` must be nested, and the rules that differentiating removes.

    A `custom_jvp` whose rule calls the function itself, as most of JAX's own do, outlasts differentiation. It is then
    no different from a primitive.
    """
    varied = floating(shapes, weights)
    seeds = [(1 << i, 1 << i) if i in varied else (0, 0) for i in range(len(shapes))]

    def differentiated(run: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        def both(*point: Any) -> list[Any]:
            def of_floats(floats: dict[int, Any]) -> list[Any]:
                results = run(*(floats.get(i, x) for i, x in enumerate(point)))
                return [results[i] for i in floating(results)]

            floats = {i: point[i] for i in varied}
            return jax.tree.leaves(jax.jvp(of_floats, (floats,), (jax.tree.map(jnp.ones_like, floats),)))

        return both

    def uses_in(run: Callable[..., list[Any]]) -> list[_Use]:
        found: list[_Use] = []
        _follow(jax.make_jaxpr(run)(*shapes).jaxpr, seeds, found)
        return [use for use in found if use.rule.possibly]

    uses = uses_in(function)
    nested, removed = any(use.reverse for use in uses), set()
    for _ in range(max(order - 1, 1)):
        try:
            later = uses_in(function := differentiated(function))
        except Exception:  # exporting that derivative keeps the error
            later = uses if nested else []
        sources = {use.source for use in later} - {None}
        gone = [use for use in uses if use.source not in sources]
        removed |= {use.rule for use in gone if not _EXACT.match(use.source or "")}
        nested, uses = nested or bool(gone) or any(use.reverse for use in later), later
    return nested, sorted(removed, key=lambda rule: (rule.name, sorted(rule.surely), sorted(rule.possibly)))


def _union(reaches: Sequence[_Reach]) -> _Reach:
    return reduce(or_, (x[0] for x in reaches), 0), reduce(or_, (x[1] for x in reaches), 0)


def _rule(name: str, reach: _Reach) -> Rule:
    return Rule(name, *(frozenset(i for i in range(bits.bit_length()) if bits >> i & 1) for bits in reach))


def _follow(jaxpr: Any, inputs: Sequence[_Reach], found: list[_Use]) -> list[_Reach]:
    """What reaches each output. A jaxpr inside an equation takes the last of that equation's inputs."""
    known = dict(zip(map(id, reversed(jaxpr.invars)), reversed(inputs), strict=False))
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        given = [known.get(id(x), (0, 0)) for x in equation.invars]
        every = (0, 0) if name == "stop_gradient" else _union(given)
        results = [every] * len(equation.outvars)
        if name in ("custom_jvp_call", "custom_vjp_call"):
            about = params["call_jaxpr"].jaxpr.debug_info
            found.append(_Use(about.func_src_info, name == "custom_vjp_call", _rule(about.func_name, every)))
        elif name == "jax_ops_run_program" and (modules := params["call"].modules).nested:
            found.append(_Use(name, True, _rule(name, every)))
            for rule in modules.rules:
                reach = _union([given[i] for i in rule.surely])[0], _union([given[i] for i in rule.possibly])[1]
                found.append(_Use(None, True, _rule(rule.name, reach)))
        elif inner := _inner(equation):
            if name in ("scan", "while"):  # any input may get into the carry
                given = [(surely, every[1]) for surely, _ in given]
            outputs = [x for x in (_follow(each, given, found) for each in inner) if len(x) == len(results)]
            if outputs and name in ("jit", "remat2", "shard_map", "cond", "scan", "while"):
                results = [_union(column) for column in zip(*outputs, strict=True)]
        for x, reach in zip(equation.outvars, results, strict=True):
            if jnp.issubdtype(getattr(x.aval, "dtype", float), jnp.inexact):
                known[id(x)] = reach
    return [known.get(id(x), (0, 0)) for x in jaxpr.outvars]
