"""Calls a program's modules through one primitive that is closed under differentiation.

A jvp adds a tangent or replaces a vector, and a transpose changes the free slot; `modules.py` defines those words. The
operands are only the arrays that JAX does not know to be zero, and the results only those that it asks for.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching, mlir

from jax_ops.core import compat
from jax_ops.programs import symmetry
from jax_ops.programs.modules import POINT, Derivative, Key, Modules

Operands = dict[Key, Any]


@dataclass(frozen=True)
class _Call:
    modules: Modules
    derivative: Derivative
    wanted: tuple[int, ...]  # indices in the free slot
    # Inputs, each with the name of a custom rule that they reach and that an earlier derivative may have left in place.
    unknown: frozenset[tuple[int, str]] = frozenset()

    def bind(self, operands: Operands) -> list[Array]:
        keys = tuple(sorted(operands))
        return list(_call.bind(*compat.vary_alike([operands[key] for key in keys]), call=self, keys=keys))

    def nonzero(self, operands: Operands, derivative: Derivative, wanted: Sequence[int]) -> dict[int, Array]:
        """Calls another derivative. Results that the operands cannot reach are left out, as JAX leaves them out."""
        modules = self.modules
        # A forward module may be the transpose of a custom gradient, and says little of one that is not linear.
        states = modules.flow(derivative, list(operands)) if derivative.free or modules.linear else {}
        if modules.nested and derivative.free and any(states[i].offset for i in wanted if i in states):
            raise NotImplementedError(
                "run_program: a custom gradient adds a term to the cotangent of a result that this derivative does "
                "not involve, and the program does not say if JAX would run that rule. To include the term, add "
                "0 * result.sum() to the loss. To leave it out, export the result under stop_gradient."
            )
        wanted = tuple(i for i in wanted if not (i in states and states[i].zero and not states[i].doubtful))
        results = replace(self, derivative=derivative, wanted=wanted).bind(operands) if wanted else []
        return dict(zip(wanted, results, strict=True))


def run(modules: Modules, inputs: Sequence[Array]) -> list[Array]:
    call = _Call(modules, Derivative(), tuple(range(len(modules.outputs))))
    return call.bind({(POINT, i): x for i, x in enumerate(inputs)})


def _resharded(x: Any, spec: Iterable[Any]) -> Any:
    """Matters only on a mesh with explicit axes, where sharding is part of an array's type."""
    sharding, spec = jax.typeof(x).sharding, tuple(spec)
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec))) if any((*sharding.spec, *spec)) else x


def _batch_spec(shape: Sequence[int], inputs: Sequence[Any]) -> Sequence[Any]:
    """A result's leading axes are sharded as those of the first sharded input that has their sizes."""
    for x in inputs:
        spec = [axis for n, axis in enumerate(x.sharding.spec, 1) if x.shape[:n] == shape[:n]]
        if any(spec):
            return spec
    return ()


def _in_slot(slot: int, vector: dict[int, Any]) -> Operands:
    return {(slot, i): x for i, x in vector.items()}


def _vector(operands: Operands, slot: int) -> dict[int, Any]:
    return {i: x for (own, i), x in operands.items() if own == slot}


def _without(operands: Operands, slot: int) -> Operands:
    return {key: x for key, x in operands.items() if key[0] != slot}


def _abstract_eval(*avals: Any, call: _Call, keys: tuple[Key, ...]) -> list[Any]:
    types, layout = call.modules.types(avals), call.modules.layout(call.derivative)
    inputs = avals[: len(call.modules.inputs)]

    def result(like: int) -> Any:
        x = types[like]
        spec = inputs[like].sharding.spec if like < len(inputs) else _batch_spec(x.shape, inputs)
        return compat.result_aval(avals or [jax.typeof(0)], x.shape, x.dtype, spec)

    return [result(layout.outputs[layout.places[i]].like) for i in call.wanted]


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, call: _Call, keys: tuple[Key, ...]) -> Any:
    modules, derivative, platforms = call.modules, call.derivative, compat.lowering_platforms(ctx)
    stored = derivative
    if derivative.free > 1 and not modules.find(derivative) and not modules.failure(derivative):
        stored = derivative._replace(free=1)  # format 1 has no other reverse module
    if (module := modules.find(stored)) is None:
        raise modules.missing(stored)
    for platform in platforms:
        if platform not in modules.platforms:
            only = " and ".join(modules.platforms)
            raise ValueError(f"run_program: the program was exported for {only}, so it cannot run on {platform}.")
        if not compat.is_exporting(ctx):
            module.prepare(platform, compat.lowering_devices(ctx))

    def directly(*arrays: Array) -> list[Array]:
        operands, types, layout = dict(zip(keys, arrays, strict=True)), modules.types(arrays), modules.layout(stored)
        inputs = [operands[key] if key in operands else _zeros(types[x.like]) for key, x in layout.inputs.items()]
        outputs = [types[x.like] for x in layout.outputs]
        results = module.call(inputs, modules.states(stored, keys), outputs, modules.platforms)
        return [results[layout.places[i]] for i in call.wanted]

    def transposed(*arrays: Array) -> list[Array]:
        operands = {key: _resharded(x, ()) for key, x in zip(keys, arrays, strict=True)}

        def matrix(vector: dict[int, Array], wanted: Iterable[int]) -> dict[int, Array]:
            inner = replace(call, derivative=stored, wanted=tuple(wanted))
            results = inner.bind(_without(operands, 1) | _in_slot(derivative.free, vector))
            return dict(zip(inner.wanted, results, strict=True))

        tolerance = symmetry.tolerance(module, platforms)
        return list(symmetry.transpose(matrix, _vector(operands, 1), call.wanted, tolerance).values())

    def placed(*arrays: Array) -> list[Array]:
        results = (directly if stored == derivative else transposed)(*arrays)
        return [_resharded(x, aval.sharding.spec) for x, aval in zip(results, ctx.avals_out, strict=True)]

    return mlir.lower_fun(placed, multiple_results=True)(ctx, *values)


def _zeros(like: Any) -> Array:
    return jnp.zeros(like.shape, like.dtype)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[list[Array], list[int]]:
    """Compiled code cannot be given another axis, so this is a loop."""

    def one(items: dict[int, Array]) -> Any:
        return _call.bind(*(items.get(i, x) for i, x in enumerate(operands)), **params)

    def in_front(x: Array, axis: int) -> Any:
        x = jnp.moveaxis(x, axis, 0)
        return _resharded(x, (None, *jax.typeof(x).sharding.spec[1:]))

    results = jax.lax.map(one, {i: in_front(operands[i], a) for i, a in enumerate(axes) if a is not None})
    return results, [0] * len(results)


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, call: _Call, keys: tuple[Key, ...]) -> tuple[Any, Any]:
    modules, operands = call.modules, dict(zip(keys, arrays, strict=True))
    changes = {key: x for key, x in zip(keys, tangents, strict=True) if not isinstance(x, ad.Zero)}
    if modules.nested and changes:
        call, operands, changes = _nest(_past_rules(call, set(_vector(changes, POINT))), operands, changes)
    steps, order, free = call.derivative
    if modules.nested and changes and order == 0:  # under differentiation, custom rules compute the value too
        best = max((*steps, 0), (*steps, 1), key=modules.count_from)
        results = replace(call, derivative=Derivative(best if modules.count_from(best) else steps)).bind(operands)
    else:
        results = call.bind(operands)
    wanted = [i for i, x in zip(call.wanted, results, strict=True) if jnp.issubdtype(x.dtype, jnp.inexact)]
    totals: dict[int, Array] = {}
    for slot in sorted({slot for slot, _ in changes}):
        if slot == POINT:
            given, derivative = (
                operands | _in_slot(order + 1, _vector(changes, slot)),
                Derivative(steps, order + 1, free),
            )
        else:
            _check_linear(call, slot)
            given, derivative = _without(operands, slot) | _in_slot(slot, _vector(changes, slot)), call.derivative
        for i, term in call.nonzero(given, derivative, wanted).items():
            totals[i] = totals[i] + term if i in totals else term
    zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
    return results, [totals.get(i, zero) for i, zero in zip(call.wanted, zeros, strict=True)]


def _nest(call: _Call, operands: Operands, changes: Operands) -> tuple[_Call, Operands, Operands]:
    """Restates a first derivative as a function in its own right, if it has derivatives and they are needed."""
    steps, order, free = call.derivative
    if order != 1 or all(slot == 1 for slot, _ in changes):
        return call, operands, changes
    if call.modules.count_from((*steps, free)) < 2 and all(slot == 0 for slot, _ in changes):
        return call, operands, changes
    layout = call.modules.layout(call.derivative)
    keys = {key: (POINT, i) for i, key in enumerate(layout.inputs)}
    call = replace(call, derivative=Derivative((*steps, free)), wanted=tuple(layout.places[i] for i in call.wanted))
    return call, {keys[key]: x for key, x in operands.items()}, {keys[key]: x for key, x in changes.items()}


def _past_rules(call: _Call, varied: set[int]) -> _Call:
    """A stored derivative is for every argument, so it removes custom rules that JAX would leave for a later one."""
    for i, name in sorted(call.unknown):
        if i in varied:
            raise NotImplementedError(
                f"run_program: the custom rule of {name} is reached by an argument of this derivative and by none of "
                "an inner one, and the program does not hold that case. Take the inner derivative for that argument "
                "too, or export a rule that gets its value by calling the custom function itself."
            )
    left = {(i, rule.name) for rule in call.modules.rules if not rule.surely & varied for i in rule.possibly - varied}
    return replace(call, unknown=call.unknown | left) if varied else call


def _check_linear(call: _Call, slot: int) -> None:
    if slot != 0 or not any(x.nonlinear for x in call.modules.gradient):
        return
    order = max(len(call.derivative.steps) + call.derivative.order + 1, 2)
    raise NotImplementedError(
        "run_program: the function has a custom gradient that is not linear in the cotangent, as clipping is not, and "
        f"the program does not hold its derivative. Export the function again, with order={order}."
    )


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: _Call, keys: tuple[Key, ...]) -> list[Any]:
    operands = dict(zip(keys, arrays, strict=True))
    linear = [key for key, x in operands.items() if ad.is_undefined_primal(x)]
    slot = linear[0][0]
    if slot == POINT or slot != linear[-1][0]:
        raise NotImplementedError("run_program: a program is not known to be linear in its arguments. Use jax.vjp.")
    _check_linear(call, slot)
    vector = {i: x for i, x in zip(call.wanted, cotangents, strict=True) if not isinstance(x, ad.Zero)}
    given = _without(operands, slot) | _in_slot(call.derivative.free, vector)
    found = call.nonzero(given, call.derivative._replace(free=slot), [i for _, i in linear if vector])
    return [found.get(key[1]) if ad.is_undefined_primal(x) else None for key, x in operands.items()]


_call = compat.new_primitive("jax_ops_run_program")
_call.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_call, _lower)
batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
