"""The stored code of a program: which derivatives it has, and what the module of each takes and gives.

A derivative of order n is a form that is linear in each of n + 1 vectors. Slot 0 holds a cotangent of the results, and
slots 1 to n hold tangents of the arguments, innermost first. The order matters, since `stop_gradient` makes the form
asymmetric. Each slot has a module that takes the other vectors and gives the one for that slot, called the free slot.

That does not describe a function with custom rules, whose gradient may be nonlinear in the cotangent, and whose value
may have another derivative once a rule has computed it. Such a program is nested: the forward and the reverse
derivative are functions in their own right, which return the value too, and each has its own two derivatives.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_ops.core import compat
from jax_ops.core.primitive import floating
from jax_ops.programs import zeros
from jax_ops.programs.stablehlo import Module

POINT = -1  # stands in for a slot, for the inputs of the function that is differentiated
Key = tuple[int, int]  # a slot, and the index of one of the function's outputs (slot 0) or inputs (any other)
_MODES = ("forward", "reverse")


class Derivative(NamedTuple):
    steps: tuple[int, ...] = ()  # in a nested program, the free slot of each derivative that made the function
    order: int = 0
    free: int = 0


class Rule(NamedTuple):
    """A custom rule that differentiating removes, and the inputs that surely and possibly reach it."""

    name: str
    surely: frozenset[int]
    possibly: frozenset[int]


class Array(NamedTuple):
    like: int  # the index of its shape and dtype, among the program's inputs followed by its outputs
    vectors: int = 0  # a bit for each vector that it is proportional to


class Layout(NamedTuple):
    inputs: dict[Key, Array]  # in the module's order
    outputs: list[Array]
    places: dict[int, int]  # for each index of the free slot, its place in the outputs


def module_name(derivative: Derivative, nested: bool) -> str:
    steps, order, free = derivative
    if nested and order <= 1 and (modes := (*steps, free)[: len(steps) + order]):
        return "-".join(_MODES[mode] for mode in modes)
    return f"{_MODES[free > 0]}-{len(steps) + order}" + f"-{free}" * (free > 1)


@dataclass(frozen=True, eq=False)
class Modules:
    code: dict[str, Module]
    failures: dict[str, str]  # why a derivative could not be traced
    platforms: tuple[str, ...]
    inputs: list[ShapeDtypeStruct]  # the weights, then the arguments
    outputs: list[ShapeDtypeStruct]
    weights: int  # how many
    nested: bool
    rules: list[Rule]
    _flows: dict[Any, list[zeros.State]] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return "Modules"

    def find(self, derivative: Derivative) -> Module | None:
        return self.code.get(module_name(derivative, self.nested))

    def failure(self, derivative: Derivative) -> str | None:
        return self.failures.get(module_name(derivative, self.nested))

    def missing(self, derivative: Derivative) -> NotImplementedError:
        order, mode = len(derivative.steps) + derivative.order, _MODES[derivative.free > 0]
        reason = self.failure(derivative) or f"Export it with order={order}."
        return NotImplementedError(f"run_program: the program has no {mode} derivative of order {order}. {reason}")

    def count_from(self, steps: tuple[int, ...]) -> int:
        """How many modules a nested function has, with all its derivatives."""
        start = module_name(Derivative(steps), True)
        return sum(name.startswith(start) for name in self.code.keys() - {module_name(Derivative(), True)})

    def layout(self, derivative: Derivative) -> Layout:
        steps, order, free = derivative
        inputs, outputs = self._function(steps)
        point = {(POINT, i): x for i, x in enumerate(inputs)}
        if order == 0:
            return Layout(point, outputs, {i: i for i in range(len(outputs))})
        slots = [self._floating(outputs, 0), *[self._floating(inputs, self.weights)] * order]
        given = {(s, i): Array(x.like, 1 << s) for s in range(order + 1) if s != free for i, x in slots[s].items()}
        if self.nested and order == 1:
            inputs, found = self._function((*steps, free))
            places = {i: len(outputs) + place for place, i in enumerate(slots[free])}
            return Layout(dict(zip([*point, *given], inputs, strict=True)), found, places)
        found = [Array(x.like, (2 << order) - 1 - (1 << free)) for x in slots[free].values()]
        return Layout(point | given, found, {i: place for place, i in enumerate(slots[free])})

    def _function(self, steps: tuple[int, ...]) -> tuple[list[Array], list[Array]]:
        count = len(self.inputs)
        inputs, outputs = [*map(Array, range(count))], [Array(count + i) for i in range(len(self.outputs))]
        for level, reverse in enumerate(steps):
            bit = 1 << level
            flipped = bit - 1 if reverse else 0  # a cotangent is proportional to the vectors that its primal is not
            for_inputs, for_outputs = (
                [Array(x.like, x.vectors ^ flipped | bit) for x in side.values()]
                for side in (self._floating(inputs, self.weights), self._floating(outputs, 0))
            )
            taken, given = (for_outputs, for_inputs) if reverse else (for_inputs, for_outputs)
            inputs, outputs = inputs + taken, outputs + given
        return inputs, outputs

    def _floating(self, arrays: list[Array], first: int) -> dict[int, Array]:
        return {i: x for i, x in enumerate(arrays) if i >= first and x.like in self._inexact}

    @cached_property
    def _inexact(self) -> set[int]:
        return set(floating([*self.inputs, *self.outputs]))

    def states(self, derivative: Derivative, given: Sequence[Key]) -> tuple[zeros.State, ...]:
        """What is known of a module's inputs, when those that are not given are zero."""
        keys = set(given)
        return tuple(zeros.State(x.vectors, key not in keys) for key, x in self.layout(derivative).inputs.items())

    def flow(self, derivative: Derivative, given: Sequence[Key]) -> dict[int, zeros.State]:
        """What follows for each array of the free slot. It is empty if there is no such module."""
        if (module := self.find(derivative)) is None:
            return {}
        layout, states = self.layout(derivative), self.states(derivative, given)
        if (module, states) not in self._flows:
            self._flows[module, states] = module.flow(states)[-len(layout.outputs) :]
        return {i: self._flows[module, states][place] for i, place in layout.places.items()}

    @cached_property
    def gradient(self) -> list[zeros.State]:
        """How the gradient for each argument depends on the cotangent."""
        reverse = Derivative((), 1, 1)
        return list(self.flow(reverse, list(self.layout(reverse).inputs)).values())

    @cached_property
    def linear(self) -> bool:
        """Whether the gradient is linear in the cotangent, and so zero without one."""
        without = self.flow(Derivative((), 1, 1), [(POINT, i) for i in range(len(self.inputs))])
        return not any(x.offset or not x.zero for x in without.values()) and not any(x.nonlinear for x in self.gradient)

    def types(self, operands: Sequence[Any]) -> list[ShapeDtypeStruct]:
        """The inputs and outputs, with the symbolic sizes that the weights and arguments in `operands` imply."""
        inputs = [ShapeDtypeStruct(x.shape, x.dtype) for x in operands[: len(self.inputs)]]
        if not self._symbolic:
            return [*inputs, *self.outputs]
        return [*inputs, *self._solver.eval_shape(*(inputs[i] for i in self._symbolic))]

    @cached_property
    def _symbolic(self) -> list[int]:
        return [i for i, x in enumerate(self.inputs) if any(map(jax.export.is_symbolic_dim, x.shape))]

    @cached_property
    def _solver(self) -> Any:
        """JAX solves for symbolic sizes only in a call to an `Exported`, so this is one that is never run."""
        stub = jax.jit(lambda *_: [0] * len(self.outputs))
        with compat.at_top_level():
            exported = jax.export.export(stub, platforms=["cpu"])(*(self.inputs[i] for i in self._symbolic))
            outputs = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in self.outputs)
        return jax.jit(dataclasses.replace(exported, out_avals=outputs).call)

    def to_header(self) -> dict[str, Any]:
        def described(arrays: list[ShapeDtypeStruct]) -> list[Any]:
            return [[x.dtype.name, [n if isinstance(n, int) else str(n) for n in x.shape]] for x in arrays]

        return {
            "platforms": self.platforms,
            "weights": described(self.inputs[: self.weights]),
            "inputs": described(self.inputs[self.weights :]),
            "outputs": described(self.outputs),
            "modules": [[name, module.kept] for name, module in self.code.items()],
            "failures": self.failures,
            "nested": self.nested,
            "rules": [[name, sorted(surely), sorted(possibly)] for name, surely, possibly in self.rules],
        }

    @classmethod
    def from_header(cls, header: dict[str, Any], blobs: Sequence[bytes]) -> "Modules":
        scope = jax.export.SymbolicScope()

        def shape(sizes: list[int | str]) -> Any:
            return tuple(jax.export.symbolic_shape(",".join(map(str, sizes)), scope=scope))

        weights, inputs, outputs = (
            [ShapeDtypeStruct(shape(sizes), jnp.dtype(dtype)) for dtype, sizes in header[side]]
            for side in ("weights", "inputs", "outputs")
        )
        return cls(
            {name: Module(blob, tuple(kept)) for (name, kept), blob in zip(header["modules"], blobs, strict=False)},
            dict(header["failures"]),
            tuple(header["platforms"]),
            weights + inputs,
            outputs,
            len(weights),
            bool(header["nested"]),
            [Rule(name, frozenset(surely), frozenset(possibly)) for name, surely, possibly in header["rules"]],
        )
