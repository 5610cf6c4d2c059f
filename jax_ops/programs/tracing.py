"""Exports a flat function and its derivatives as the modules that `modules.py` describes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_ops.core import compat, library
from jax_ops.core.primitive import floating
from jax_ops.programs import jaxprs
from jax_ops.programs.modules import Derivative, Modules, module_name
from jax_ops.programs.stablehlo import Module

Vector = list[Any]
Function = Callable[..., Vector]


def export(function: Function, shapes: Vector, weights: int, platforms: Sequence[str], order: int) -> Modules:
    """A derivative that JAX cannot trace is left out, and its error is kept for whoever asks for it."""
    module, outputs = _export(function, shapes, platforms)
    modules = Modules(
        {module_name(Derivative(), False): module}, {}, tuple(platforms), shapes, outputs, weights, False, []
    )
    if order == 0 or not floating(shapes, weights) or not floating(outputs):
        return modules
    nested, rules = jaxprs.custom_rules(function, shapes, weights, order)
    modules = replace(modules, nested=nested, rules=rules)
    if nested:
        _add_nested(modules, function, (), order)
    else:
        for n in range(1, order + 1):
            for free in range(n + 1):
                _add(modules, Derivative((), n, free), function)
    return modules


def _add_nested(modules: Modules, function: Function, steps: tuple[int, ...], order: int) -> None:
    for free in (0, 1) if order else ():
        if derivative := _add(modules, Derivative(steps, 1, free), function):
            _add_nested(modules, derivative, (*steps, free), order - 1)


def _add(modules: Modules, derivative: Derivative, function: Function) -> Function | None:
    """Exports one derivative of `function`, and returns it as a flat function if that worked."""
    layout, types = modules.layout(derivative), [*modules.inputs, *modules.outputs]
    name, shapes = module_name(derivative, modules.nested), [types[x.like] for x in layout.inputs.values()]
    slots = sorted({slot for slot, _ in layout.inputs})
    for transposed in (False, True) if derivative.free == 0 else (False,):

        def flat(*operands: Array, transposed: bool = transposed) -> Vector:
            given = list(zip(layout.inputs, operands, strict=True))
            point, *vectors = ([x for (own, _), x in given if own == slot] for slot in slots)
            derive = _transposed if transposed else _derive
            found, value = derive(function, modules.weights, derivative.free, point, vectors)
            return [*value, *found] if modules.nested else found

        try:
            modules.code[name], _ = _export(flat, shapes, modules.platforms)
        except Exception as error:
            modules.failures.setdefault(name, f"Tracing it raised {type(error).__name__}: {error}")
        else:
            modules.failures.pop(name, None)
            return flat
    return None


def _derive(function: Function, weights: int, free: int, point: Vector, vectors: list[Vector]) -> tuple[Vector, Vector]:
    """The free slot's vector from those of the other slots, and the function's value."""
    if not vectors:
        value = function(*point)
        return [value[i] for i in floating(value)], value
    varied = floating(point, weights)
    if len(vectors) > free:  # the outermost derivative is a forward one
        inner_free, inner, vector = free, vectors[:-1], vectors[-1]
    elif free == 1:
        inner_free, inner, vector = 0, [], vectors[0]
    else:
        inner_free, inner, vector = 1, [vectors[0], *vectors[2:]], vectors[1]

    def of_floats(floats: Vector) -> tuple[Vector, Vector]:
        given = dict(zip(varied, floats, strict=True))
        return _derive(function, weights, inner_free, [given.get(i, x) for i, x in enumerate(point)], inner)

    floats = [point[i] for i in varied]
    if len(vectors) > free:
        found, value = jax.jvp(of_floats, (floats,), (vector,), has_aux=True)[1:]
        return found, value
    _, pull_back, value = jax.vjp(of_floats, floats, has_aux=True)
    return pull_back(vector)[0], value


def _transposed(
    function: Function, weights: int, _: int, point: Vector, tangents: list[Vector]
) -> tuple[Vector, Vector]:
    """The forward derivative of a function that has only reverse rules."""

    def reverse(cotangent: Vector) -> Any:
        return _derive(function, weights, 1, point, [cotangent, *tangents[1:]])

    zeros = [jnp.zeros_like(x) for x in _derive(function, weights, 0, point, [])[0]]
    _, pull_back, value = jax.vjp(reverse, zeros, has_aux=True)
    return pull_back(tangents[0])[0], value


def _export(function: Function, shapes: Vector, platforms: Sequence[str]) -> tuple[Module, list[ShapeDtypeStruct]]:
    @jax.jit
    def program(*operands: Array) -> tuple[Array, ...]:
        return tuple(function(*operands))

    with compat.without_source_locations():
        traced = program.trace(*shapes)
        try:
            exported = jax.export.export(program, platforms=platforms, disabled_checks=library.export_checks())(*shapes)
        except (TypeError, ValueError, NotImplementedError) as error:
            if callback := jaxprs.callback_in(traced.jaxpr.jaxpr):
                raise ValueError(
                    f"export_program: fn uses {callback}, and a program cannot call back into Python. "
                    "Remove that call, and return any values that you want to see."
                ) from error
            raise
    module = Module(exported.mlir_module_serialized, tuple(exported.module_kept_var_idx))
    return module, [ShapeDtypeStruct(x.shape, x.dtype) for x in exported.out_avals]
