"""Finds and removes the terms of a derivative's StableHLO that come from vectors which nobody gave.

JAX skips such terms, since it knows those vectors to be zero. A stored module computes them, and zero times infinity is
NaN. So this follows which values come only from such zeros, and replaces each where it meets one that does not.
"""

import re
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import passmanager
from jaxlib.mlir.dialects import stablehlo

from jax_ops.core import plain

ir: Any = mlir.ir
hlo: Any = stablehlo


class State(NamedTuple):
    vectors: int = 0  # a bit for each vector that the value depends on
    zero: bool = False
    nonlinear: bool = False  # in those vectors, as only a custom gradient can be
    doubtful: bool = False  # zero only if a nonlinear function of zero is, which `max(abs(x), 1)` is not
    offset: bool = False  # holds a term that a custom rule added to a zero, such as weight decay


# A sum is zero if all its terms are. Any other operation is a product, and is zero if one of its factors is.
_SUMS = {"add", "subtract", "complex", "select", "concatenate", "pad", "dynamic_pad", "dynamic_update_slice", "scatter"}
_COPIES = {"convert", "broadcast_in_dim", "dynamic_broadcast_in_dim", "reshape", "transpose", "sharding_constraint"}
_PRODUCTS = {"multiply", "dot_general", "divide", "compare"}
_SIDE_BY_SIDE = {"sort", "reduce", "reduce_window"}  # each result comes from the operand at its place
# How many of the first operands make the result zero, each on its own, where they depend on no vector.
_FACTORS = dict.fromkeys(("multiply", "dot_general", "convolution", "dynamic_conv"), 2) | dict.fromkeys(
    (
        *("negate", "divide", "real", "imag", "reverse", "fft", "dynamic_reshape"),
        *("slice", "dynamic_slice", "real_dynamic_slice", "gather", "dynamic_gather"),
    ),
    1,
)
_NONLINEAR = {
    *("abs", "sign", "maximum", "minimum", "clamp", "floor", "ceil", "round_nearest_afz", "round_nearest_even"),
    *("sqrt", "rsqrt", "power", "exponential", "log", "log_plus_one", "tanh", "logistic"),
}
_ZERO = re.compile(r"dense<[(0.e+, )]+>")


def flow(module: Any, inputs: Sequence[State]) -> list[State]:
    """The state of each result of a module, from those of its last arguments."""
    return _Walk(module).main(inputs, edit=False)


def remove(module: Any, inputs: Sequence[State]) -> None:
    _Walk(module).main(inputs, edit=True)
    passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)


def _sum(states: Sequence[State]) -> State:
    """A term without vectors counts too, since a custom rule may add it to a vector or stack it with one."""
    nonlinear = any(x.nonlinear for x in states)
    zero = all(x.zero for x in states if x.vectors or not nonlinear)  # `abs(g) + 1` comes only from `g`
    vectors, doubtful = reduce(or_, (x.vectors for x in states)), zero and any(x.doubtful for x in states)
    return State(vectors, zero, nonlinear, doubtful, any(x.offset for x in states))


def _terms(op: Any, kind: str, states: Sequence[State]) -> Sequence[State]:
    """Leaves out indices, a scatter's factors, and a `select`'s fill, which in JAX's own rules may be NaN."""
    if kind == "select":
        return [x for x in states if x.vectors] or states[1:]
    if kind == "scatter" and any(x.name == "stablehlo.multiply" for x in op.regions[0].blocks[0]):
        return [x for x in states if x.vectors] or states
    return [x for x, value in zip(states, op.operands, strict=True) if x.vectors or _is_inexact(value)] or states


def _sums(rows: Iterable[Sequence[State]]) -> list[State]:
    return [_sum(column) for column in zip(*rows, strict=True)]


def _product(op: Any, kind: str, states: Sequence[State]) -> State:
    if not any(x.vectors for x in states):
        if kind in ("reduce", "reduce_window"):
            return _sum(states)
        return State(zero=any(x.zero for x in states[: _FACTORS.get(kind, 0)]))
    if kind == "custom_call" and sum(map(_is_inexact, op.results)) > 1:
        # A kernel that gives several gradients uses its first vector for all, and any other for only some.
        first = next(x.vectors for x in states if x.vectors)
        states = [x for x in states if x.vectors == first or x.nonlinear]
    total, live = _sum(states), reduce(or_, (x.vectors for x in states if not x.zero), 0)
    if kind == "compare":  # a test for equality only picks out NaN or infinity
        nonlinear = hlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value not in ("EQ", "NE")
    elif kind in _PRODUCTS:
        nonlinear = bool(states[1].vectors and (kind == "divide" or states[0].vectors & states[1].vectors))
    else:
        nonlinear = kind in _NONLINEAR
    zero = live != total.vectors
    doubtful = zero and any(x.doubtful or (x.zero and x.nonlinear and live) for x in states)
    return State(total.vectors, zero, total.nonlinear or nonlinear, doubtful, total.offset and not nonlinear)


class _Walk:
    def __init__(self, module: Any) -> None:
        self.module, self.symbols = module, ir.SymbolTable(module.operation)
        self.results: dict[Any, list[State]] = {}
        self.edited: dict[Any, Any] = {}  # a function is copied for each pattern of zeros that it is called with

    def main(self, inputs: Sequence[State], edit: bool) -> list[State]:
        body = self.symbols["main"].regions[0].blocks[0]
        found = self.block(body, [*[State()] * (len(body.arguments) - len(inputs)), *inputs], {}, edit)
        if edit:
            _clear(_last(body), found, [State()] * len(found))
        return found

    def block(self, block: Any, inputs: Sequence[State], known: dict[Any, State], edit: bool) -> list[State]:
        known.update(zip(block.arguments, inputs, strict=True))
        *ops, last = (op.operation for op in block.operations)
        for op in ops:
            found = self.op(op, [known[x] for x in op.operands], known, edit)
            known.update(zip(op.results, found, strict=True))
        return [known[x] for x in last.operands]

    def op(self, op: Any, states: list[State], known: dict[Any, State], edit: bool) -> list[State]:
        kind = op.name.partition(".")[2]
        if kind == "call" and op.attributes["callee"].value.startswith(plain.FUNCTION_NAME):
            kind = "custom_call"  # it is as linear as its kernel, though its steps work on bits
        if kind == "call":
            return self.call(op, states, edit)
        if kind == "while":
            return self.loop(op, states, known, edit)
        if kind in ("case", "if", "manual_computation"):
            blocks = [region.blocks[0] for region in op.regions]
            branches = [self.block(block, states[: len(block.arguments)], known, edit) for block in blocks]
            found = _sums(branches)
            for block, branch in zip(blocks, branches, strict=True) if edit else ():
                _clear(_last(block), branch, found)
            return found
        if kind == "optimization_barrier":
            return states
        if kind == "get_dimension_size":
            return [State()]
        if kind == "constant":
            return [State(zero=_is_zero(op))]
        if kind in _COPIES:
            return states[:1]
        state = _sum(_terms(op, kind, states)) if kind in _SUMS else _product(op, kind, states)
        if kind in ("add", "subtract") and not state.zero and {x.zero for x in states if x.vectors} == {True}:
            # A linear solver starts from the residual `b - A(guess)`, and for a zero `b` JAX would not run it.
            state = state._replace(zero=kind == "subtract" and states[0].zero, offset=True)
        if edit and (kind in _PRODUCTS or kind in _NONLINEAR):
            # A custom rule that mixes several cotangents may make a number such as 1 of a zero, and needs that number.
            linear = [State() if x.nonlinear else x for x in states]
            _clear(op, linear, [State() if state.nonlinear else state] * len(states), only_nan=True)
        elif edit:
            _clear(op, states, [state] * len(states))
        if kind in _SIDE_BY_SIDE and state.vectors:
            return [state if x.vectors else State(state.vectors) for x in states[: len(op.results)]]
        return [state] * len(op.results)

    def call(self, op: Any, states: list[State], edit: bool) -> list[State]:
        name = op.attributes["callee"].value
        key = (name, *states)
        if key not in self.results:
            self.results[key] = self.block(self.symbols[name].regions[0].blocks[0], states, {}, False)
        if edit and any(x.vectors and x.zero for x in states):
            if key not in self.edited:
                copy = self.symbols[name].operation.clone(ir.InsertionPoint(self.module.body))
                self.edited[key] = ir.FlatSymbolRefAttr.get(ir.StringAttr(self.symbols.insert(copy)).value)
                self.block(copy.regions[0].blocks[0], states, {}, True)
            op.attributes["callee"] = self.edited[key]
        return self.results[key]

    def loop(self, op: Any, states: list[State], known: dict[Any, State], edit: bool) -> list[State]:
        test, body = (region.blocks[0] for region in op.regions)

        def is_solver(carry: Sequence[State]) -> bool:
            """An iterative solver is linear, though its steps and its first guess are not."""
            return bool(self.block(test, carry, known, False)[0].vectors)

        carry = states
        while (wider := _sums([carry, self.block(body, carry, known, False)])) != carry:
            if [x.vectors for x in wider] != [x.vectors for x in carry]:  # start again, knowing which are vectors
                solver = is_solver(wider)
                wider = [
                    x._replace(vectors=y.vectors, zero=x.zero or bool(solver and y.vectors and not x.vectors))
                    for x, y in zip(states, wider, strict=True)
                ]
            carry = wider
        if edit:
            _clear(op, states, carry)
            _clear(_last(body), self.block(body, carry, known, True), carry)
        return [x._replace(nonlinear=False, offset=False) for x in carry] if is_solver(carry) else carry


def _is_zero(constant: Any) -> bool:
    element = constant.result.type.element_type
    if isinstance(element, ir.ComplexType):  # MLIR's Python bindings cannot read these
        return bool(_ZERO.search(constant.get_asm(large_elements_limit=1, use_local_scope=True, assume_verified=True)))
    if not isinstance(element, ir.FloatType):
        return False
    value = constant.attributes["value"]
    return bool(value.is_splat and _ZERO.search(str(value)))


def _is_inexact(x: Any) -> bool:
    return isinstance(x.type.element_type, ir.FloatType | ir.ComplexType)


def _last(block: Any) -> Any:
    return block.operations[len(block.operations) - 1].operation


def _clear(op: Any, operands: Sequence[State], results: Sequence[State], only_nan: bool = False) -> None:
    """Makes true zeros of the operands that should be zero, where they go into a result that should not."""
    for i, (operand, result) in enumerate(zip(operands, results, strict=True)):
        if operand.vectors and operand.zero and (result.doubtful or not result.zero):
            x = op.operands[i]
            if _is_inexact(x):
                with ir.InsertionPoint(op), op.location:
                    zeros = _zeros_like(x)
                    if only_nan or operand.doubtful:
                        zeros = hlo.select(hlo.compare(x, x, hlo.ComparisonDirectionAttr.get("NE")), zeros, x)
                    op.operands[i] = zeros


def _zeros_like(x: Any) -> Any:
    def constant(value: Any) -> Any:
        return hlo.constant(ir.DenseElementsAttr.get(value))

    zero = hlo.convert(ir.RankedTensorType.get([], x.type.element_type), constant(np.zeros((), np.float32)))
    if x.type.has_static_shape:
        return hlo.broadcast_in_dim(x.type, zero, [])
    one = ir.RankedTensorType.get([1], ir.IntegerType.get_signless(32))
    sizes = [hlo.reshape(one, hlo.get_dimension_size(x, axis)) for axis in range(x.type.rank)]
    return hlo.dynamic_broadcast_in_dim(x.type, zero, hlo.concatenate(sizes, 0), [])
