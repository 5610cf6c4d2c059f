"""Chooses how a call is split, for an op that is being lowered and for the calls inside a saved program."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_ops.core import compat, library
from jax_ops.core.sharding import by_xla, callback
from jax_ops.core.sharding.call import KernelCall

_FEW_BYTES = 2**24


def lower_kernel(ctx: Any, function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """Lowers `function(launch, *operands)`, which calls a kernel as `launch(target, attributes, inputs, outputs)`."""

    def whole(target: str, attributes: dict[str, Any], inputs: Sequence[Array], outputs: Sequence[Any]) -> Any:
        return jax.ffi.ffi_call(target, outputs)(*inputs, **attributes)

    def split(target: str, attributes: dict[str, Any], inputs: Sequence[Array], outputs: Sequence[Any]) -> Any:
        return _run(ctx, KernelCall.of(target, attributes, inputs, outputs), *inputs)

    symbolic = any(jax.export.is_symbolic_dim(size) for x in (*ctx.avals_in, *ctx.avals_out) for size in x.shape)
    if symbolic or compat.automatic_devices(ctx) == 1:  # Shardy takes no rule on symbolic shapes
        return mlir.lower_fun(partial(function, whole), multiple_results=True)(ctx, *values)
    return lower_without_a_mesh(ctx, partial(function, split), values)


def _run(ctx: mlir.LoweringRuleContext, call: KernelCall, *operands: Array) -> list[Array]:
    """XLA splits the call if that takes next to no copies, or if it cannot call back."""
    if math.prod(call.batch) <= 1:
        return call(*operands)
    size = sum(x.size * x.dtype.itemsize for x in (*call.operands, *call.results))
    if not compat.can_call_back(ctx):
        axes = by_xla.axes_within(call, max(size, _FEW_BYTES))
    elif (axes := by_xla.axes_within(call, size // 16)) < len(call.batch):
        return callback.split(call, operands)
    return by_xla.split(call, operands, axes, compat.automatic_devices(ctx))


def lower_without_a_mesh(ctx: Any, function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """Lowers a function on arrays that belong to no mesh, which leaves their shardings to XLA."""
    with compat.without_a_mesh():
        plain = [ShapedArray(x.shape, x.dtype) for x in ctx.avals_in]
        return mlir.lower_fun(function, multiple_results=True)(ctx.replace(avals_in=plain, tokens_out=None), *values)


@contextmanager
def splitting_merged_calls(ctx: mlir.LoweringRuleContext) -> Iterator[None]:
    """Splits the kernels' calls in the functions that the block adds, which were lowered for one device.

    So a saved program holds only plain calls, which cost one device nothing and outlast any partitioner.
    """
    if compat.automatic_devices(ctx) == 1:
        yield
        return
    functions = ctx.module_context.module.body.operations
    before = {function.operation for function in functions}
    yield
    added = [function for function in functions if function.operation not in before]
    for op in [op for function in added for op in _kernel_calls(function.operation)]:
        operands, results = ([*map(_aval, side)] for side in (op.operands, op.results))
        attributes = {entry.name: entry.attr for entry in op.attributes["mhlo.backend_config"]}
        call = KernelCall.of(op.attributes["call_target_name"].value, attributes, operands, results)
        with mlir.ir.InsertionPoint(op), op.location:
            run = partial(_run, ctx, call)
            replacements = lower_without_a_mesh(ctx.replace(avals_in=operands), run, list(op.operands))
        for old, new in zip(op.results, replacements, strict=True):
            old.replace_all_uses_with(new)
        op.erase()


def _kernel_calls(function: Any) -> list[Any]:
    """The function's calls to our kernels, where their shapes are static."""
    found = []

    def visit(op: Any) -> Any:
        ours = op.name == "stablehlo.custom_call" and library.is_target(op.attributes["call_target_name"].value)
        if ours and all(x.type.has_static_shape for x in (*op.operands, *op.results)):
            found.append(op)
        return mlir.ir.WalkResult.ADVANCE

    function.walk(visit)
    return found


def _aval(value: Any) -> ShapedArray:
    return ShapedArray(tuple(value.type.shape), compat.dtype_of(value.type.element_type))
