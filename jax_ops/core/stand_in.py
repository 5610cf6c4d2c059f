"""Gives a kernel's results the derivatives of a formula in `jax.numpy` that computes them too.

This is a primitive, because JAX drops a `custom_jvp` when it linearises a loop, and with it every further derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import ad, batching, mlir

from jax_ops.core import compat
from jax_ops.core.options import chosen_implementation
from jax_ops.core.primitive import differentiate, unless_zero

Formula = Callable[..., Sequence[Array]]


def with_derivatives_of(formula: Formula, values: Sequence[Array], *inputs: Any) -> list[Array]:
    """Returns `values`, which equal `formula(*inputs)` up to rounding. The formula is traced only for a derivative.

    `inputs` are pytrees, and the formula must close over no array.
    """
    leaves, tree = jax.tree.flatten(inputs)
    implementation = chosen_implementation.value

    def of_leaves(*leaves: Array) -> list[Array]:
        with chosen_implementation(implementation):
            return list(formula(*jax.tree.unflatten(tree, leaves)))

    return list(_stand_in.bind(*values, *leaves, formula=of_leaves, count=len(values)))


def _values(*operands: Any, formula: Formula, count: int) -> Sequence[Any]:
    return operands[:count]


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, formula: Formula, count: int) -> tuple[Any, Any]:
    values = _stand_in.bind(*operands, formula=formula, count=count)
    nonzero = [*map(unless_zero, tangents[count:])]
    if all(tangent is None for tangent in nonzero):
        return values, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in values]
    return values, differentiate(formula)(operands[count:], nonzero)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, formula: Formula, count: int) -> tuple[Any, Any]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    values = jax.vmap(lambda *operands: operands[:count], tuple(axes))(*operands)
    mapped = jax.vmap(formula, tuple(axes[count:]), axis_size=size)
    return _stand_in.bind(*values, *operands[count:], formula=mapped, count=count), [0] * count


_stand_in = compat.new_primitive("jax_ops_with_derivatives_of")
_stand_in.def_impl(_values)
_stand_in.def_abstract_eval(_values)
mlir.register_lowering(_stand_in, lambda ctx, *values, **params: _values(*values, **params))
batching.primitive_batchers[_stand_in] = _batch
ad.primitive_jvps[_stand_in] = _jvp
