"""A kernel's custom call as a value, which says all that is needed to split it over devices."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_ops.core import compat, library


@dataclass(frozen=True)
class KernelCall:
    """Every buffer starts with the batch axes. Where it has size 1 on a longer one, an operand is shared, a floating
    result is summed, and any other result is scratch.

    A kernel of ours whose results depend on positions in the whole array counts those over the last `item_rank` axes of
    the batch and the attribute `shape`. It is told of its place by the attribute `shards` and by its last operand.
    """

    target: str
    attributes: tuple[tuple[str, str], ...]  # each as MLIR prints it, in order of name
    operands: tuple[ShapeDtypeStruct, ...]
    results: tuple[ShapeDtypeStruct, ...]

    @staticmethod
    def of(target: str, attributes: dict[str, Any], operands: Sequence[Any], results: Sequence[Any]) -> "KernelCall":
        return KernelCall(target, (), (), ()).changed(operands, results, **attributes)

    def changed(self, operands: Sequence[Any], results: Sequence[Any], /, **attributes: Any) -> "KernelCall":
        with mlir.ir.Context(), mlir.ir.Location.unknown():
            printed = dict(self.attributes) | {name: str(mlir.ir_attribute(x)) for name, x in attributes.items()}
        shapes = (tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in side) for side in (operands, results))
        return KernelCall(self.target, tuple(sorted(printed.items())), *shapes)

    def integer(self, name: str) -> int:
        return int(dict(self.attributes)[name].partition(":")[0])

    @property
    def batch(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(x.shape[: self.integer("batch_rank")] for x in self.operands))

    @property
    def position_strides(self) -> list[int]:
        """How far a step along each batch axis moves the position. They are 0 for a kernel that needs none."""
        batch, attributes = self.batch, dict(self.attributes)
        if "item_rank" not in attributes or self.target.startswith(library.target(library.OUTSIDE)):
            return [0] * len(batch)
        (core_rank,) = re.findall(r"tensor<(\d+)x", attributes["shape"])
        first = len(batch) + int(core_rank) - self.integer("item_rank")
        return [math.prod(self.results[0].shape[axis + 1 :]) if axis >= first else 0 for axis in range(len(batch))]

    def with_origin(self) -> "KernelCall":
        """Marks the last operand, which a whole call leaves out, as present."""
        absent = self.integer("absent")
        return self.changed(self.operands, self.results, absent=absent ^ 1 << absent.bit_length() - 1)

    def is_summed(self, result: ShapeDtypeStruct, axes: Sequence[int]) -> bool:
        """Whether it is summed over any of these batch axes."""
        return jnp.issubdtype(result.dtype, jnp.inexact) and any(result.shape[a] != self.batch[a] for a in axes)

    def widened(self, axes: Sequence[int]) -> "KernelCall":
        """The same call in float32, if a narrower result is summed over these axes and so would be rounded in parts."""
        narrow = {x.dtype for x in self.results if self.is_summed(x, axes) and x.dtype.itemsize < 4}
        operands, results = (
            tuple(ShapeDtypeStruct(x.shape, np.float32) if x.dtype in narrow else x for x in side)
            for side in (self.operands, self.results)
        )
        return dataclasses.replace(self, operands=operands, results=results)

    def sharding_rule(self, axes: int) -> tuple[str, tuple[str, ...]]:
        """For Shardy, with its factors that must stay whole: all but those of the first `axes` batch axes."""
        whole: list[str] = []

        def factor(axis: int, size: int) -> str:
            if axis < axes and size != 1:
                return f"b{axis}"
            whole.append(f"c{len(whole)}")
            return whole[-1]

        sides = (
            ", ".join(" ".join(factor(axis, size) for axis, size in enumerate(x.shape)) for x in side)
            for side in (self.operands, self.results)
        )
        return " -> ".join(sides), tuple(whole)

    def __call__(self, *operands: Array, split_axes: int = 0) -> list[Array]:
        """XLA may cut every buffer along the first `split_axes` axes, whatever its size there."""
        converted = (x.astype(like.dtype) for x, like in zip(operands, self.operands, strict=True))
        return list(_call.bind(*converted, call=self, split_axes=split_axes))


def origins(starts: Sequence[Sequence[int]], strides: Sequence[int]) -> np.ndarray[Any, Any]:
    """The position at each combination of starts along the axes. Each is two words, since x64 may be off."""
    total = np.zeros((), np.int64)
    for along, stride in zip(starts, strides, strict=True):
        total = np.add.outer(total, np.array(along, np.int64) * stride)
    return np.stack([total % 2**32, total >> 32], axis=-1).astype(np.uint32)


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, call: KernelCall, split_axes: int) -> Any:
    extra = {}
    if split_axes:
        extra["mhlo.frontend_attributes"] = mlir.ir_attribute({"num_batch_dims": str(split_axes)})
        extra["sdy.sharding_rule"] = compat.shardy_rule(ctx, *call.sharding_rule(split_axes))
    attributes = {name: mlir.ir.Attribute.parse(text) for name, text in call.attributes}
    return jax.ffi.ffi_lowering(call.target, backend_config=attributes, extra_attributes=extra)(ctx, *values)


_call = compat.new_primitive("jax_ops_kernel_call")
_call.def_abstract_eval(lambda *_, call, split_axes: [ShapedArray(x.shape, x.dtype) for x in call.results])
mlir.register_lowering(_call, _lower)
