"""The primitives of arithmetic. Every operand and result is `[..., n]`, and `x` and `y` come with a layout each.

One kernel, `arithmetic_grad`, makes both gradients from one read of the cotangent. Forward mode needs no kernel, and
the higher orders are those of the same formulas written in other primitives.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ops.core.library import computed_in
from jax_ops.core.plain import Summed
from jax_ops.core.primitive import Linear, Op, differentiate
from jax_ops.elementwise import plain
from jax_ops.elementwise.plain import X, Y, times_derivative
from jax_ops.elementwise.summing import OPERATIONS, call_gradient
from jax_ops.strided.layout import Layout
from jax_ops.strided.primitives import as_read, astype, gather, loop_attributes, scatter

_Layouts = tuple[Layout, ...]


def apply(operation: str, x: Array, y: Array, *, layouts: _Layouts, dtype: np.dtype[Any]) -> Array:
    return _OPS[operation](x, y, layouts=layouts, dtype=dtype)[0]


def _needed(operation: str, sides: Collection[int], operands: Sequence[Any]) -> list[Any]:
    """`x` and `y`, less those that the derivatives for these sides do not depend on, which must not be kept alive."""
    x, y = operands
    if operation in ("add", "subtract"):
        return [None, None]
    return [x if Y in sides else None, y if X in sides or operation == "divide" else None]


def _quotient(x: Array, y: Array) -> Array:
    dtype = np.promote_types(x.dtype, y.dtype)
    return apply("divide", x[..., None], y[..., None], layouts=(Layout(), Layout()), dtype=dtype)[..., 0]


_times_derivative = partial(times_derivative, divide=_quotient)


def _shaped(x: Array, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """In the precision that `dtype` is computed in. A real array stays real."""
    wide = computed_in(dtype)
    return x.reshape(*x.shape[:-1], *shape).astype(wide if jnp.iscomplexobj(x) else jnp.finfo(wide).dtype)


def _values(operands: Sequence[Array | None], layouts: _Layouts, dtype: np.dtype[Any]) -> list[Array | None]:
    distinct = [layout.unbroadcast() for layout in layouts]
    return [
        None if x is None else _shaped(gather(x, layout), layout.shape, dtype)
        for x, layout in zip(operands, distinct, strict=True)
    ]


def _lower(call: Callable[..., Sequence[Array]], *operands: Any, layouts: _Layouts, **_: Any) -> Sequence[Array]:
    (x, x_layout), (y, y_layout) = map(as_read, operands, layouts)
    return call(x, y, **loop_attributes(x=x_layout, y=y_layout))


def _dense_tangent(tangent: Array, layout: Layout) -> Array:
    """Wide where places overlap, so that the transpose sums them before it rounds."""
    distinct = layout.unbroadcast()
    return gather(tangent.astype(computed_in(tangent.dtype)) if distinct.may_overlap() else tangent, distinct)


def _residuals(
    operands: Sequence[Array], tangents: Sequence[Any], *, operation: str, layouts: _Layouts, **_: Any
) -> tuple[list[Any], list[Any]]:
    dense = [None if t is None else _dense_tangent(t, layout) for t, layout in zip(tangents, layouts, strict=True)]
    return _needed(operation, [side for side, t in enumerate(tangents) if t is not None], operands), dense


def _jvp(
    operands: Sequence[Any],
    tangents: Sequence[Any],
    *,
    operation: str,
    layouts: _Layouts,
    dtype: np.dtype[Any],
    **_: Any,
) -> list[Array]:
    """Takes what `_residuals` gives, as `_vjp` does."""
    values, rank = _values(operands, layouts, dtype), next(t.ndim - 1 for t in tangents if t is not None)
    terms = [
        _times_derivative(operation, side, _shaped(tangent, layouts[side].unbroadcast().shape, dtype), *values)
        for side, tangent in enumerate(tangents)
        if tangent is not None
    ]
    terms = [term.astype(computed_in(dtype)) for term in terms]
    total = sum(terms[1:], terms[0]).astype(dtype)
    total = jnp.broadcast_to(total, (*total.shape[:rank], *layouts[X].shape))
    return [total.reshape(*total.shape[:rank], layouts[X].size)]


def _vjp(
    cotangents: Sequence[Array],
    operands: Sequence[Any],
    wanted: Sequence[Linear | None],
    *,
    operation: str,
    layouts: _Layouts,
    **_: Any,
) -> list[Array]:
    sides = {side: x for side, x in enumerate(wanted) if x is not None}
    return _gradients(cotangents[0], operands, sides, operation, layouts)


def _transpose(
    cotangents: Sequence[Array], operands: Sequence[Any], *, operation: str, layouts: _Layouts, **_: Any
) -> list[Array]:
    wanted = {side: x for side, x in enumerate(operands) if isinstance(x, Linear)}
    if any(isinstance(x, Linear) for x in _needed(operation, wanted, operands)):
        raise ValueError(f"{operation}: cannot be transposed, since it is not linear in these operands.")
    found = _gradients(cotangents[0], operands, wanted, operation, layouts)
    return [scatter(g, layouts[side].unbroadcast(), x.core) for g, (side, x) in zip(found, wanted.items(), strict=True)]


_OPS = {
    operation: Op(
        operation,
        core_ranks=(1, 1),
        flat=True,
        out_shapes=lambda x, y, layouts, dtype: [ShapeDtypeStruct((layouts[X].size,), dtype)],
        lower=_lower,
        plain=partial(plain.arithmetic, operation=operation),
        residuals=partial(_residuals, operation=operation),
        jvp=partial(_jvp, operation=operation),
        vjp=partial(_vjp, operation=operation),
        transpose=partial(_transpose, operation=operation),
    )
    for operation in OPERATIONS
}


def _gradients(
    cotangent: Array, operands: Sequence[Any], wanted: dict[int, Linear], operation: str, layouts: _Layouts
) -> list[Array]:
    """Dense gradients for the wanted sides. The kernel sums only one, so two that are both summed take two calls."""
    spanned = [cotangent, *(x for x in _needed(operation, wanted, operands) if x is not None)]
    summed = {
        side: tuple(axis for axis in linear.shared if any(x.shape[axis] != 1 for x in spanned))
        for side, linear in wanted.items()
    }
    whole = [side for side in wanted if not summed[side] and layouts[side].unbroadcast().shape == layouts[side].shape]
    calls = [tuple(sorted(wanted, key=lambda side: side in whole))] if whole else [(side,) for side in wanted]
    # A sum over batch axes may go on across devices, so it is rounded only afterwards.
    dtypes = {side: computed_in(x.core.dtype) if summed[side] else x.core.dtype for side, x in wanted.items()}
    found: dict[int, Array] = {}
    for sides in calls:
        results = _gradients_op(
            cotangent,
            *_needed(operation, sides, operands),
            summed=tuple(summed[side] for side in sides),
            sides=sides,
            dtypes=tuple(dtypes[side] for side in sides),
            operation=operation,
            layouts=layouts,
        )
        found.update(zip(sides, results, strict=True))
    return [found[side].astype(x.core.dtype) for side, x in wanted.items()]


def _gradients_lower(
    call: Callable[..., Sequence[Array]],
    cotangent: Array,
    *operands: Any,
    sides: tuple[int, ...],
    operation: str,
    layouts: _Layouts,
    **_: Any,
) -> Sequence[Array]:
    return _lower(
        partial(
            call_gradient,
            call,
            cotangent,
            operation=operation,
            kept=layouts[sides[0]].unbroadcast().shape,
            sums_y=sides[0] == Y,
            both=len(sides) == 2,
        ),
        *operands,
        layouts=layouts,
    )


def _gradients_formula(
    cotangent: Array,
    *operands: Any,
    summed: Summed,
    sides: tuple[int, ...],
    dtypes: tuple[np.dtype[Any], ...],
    operation: str,
    layouts: _Layouts,
) -> list[Array]:
    values, rank = _values(operands, layouts, cotangent.dtype), cotangent.ndim - 1
    results = []
    for side, dtype, axes in zip(sides, dtypes, summed, strict=True):
        terms = _times_derivative(operation, side, _shaped(cotangent, layouts[side].shape, cotangent.dtype), *values)
        kept = layouts[side].unbroadcast()
        sums = terms.sum([*axes, *(rank + axis for axis, size in enumerate(kept.shape) if size == 1)], keepdims=True)
        results.append(astype(sums, dtype).reshape(*sums.shape[:rank], kept.size))
    return results


def _gradients_transpose(
    cotangents: Sequence[Array],
    operands: Sequence[Any],
    *,
    sides: tuple[int, ...],
    operation: str,
    layouts: _Layouts,
    **_: Any,
) -> Sequence[Array]:
    by_side = dict(zip(sides, cotangents, strict=True))
    tangents = [by_side.get(X), by_side.get(Y)]
    return _OPS[operation].tangent(operands[1:], tangents, layouts=layouts, dtype=operands[0].core.dtype)


_gradients_op = Op(
    "arithmetic_grad",
    core_ranks=(1, 1, 1),
    flat=True,
    out_shapes=lambda *_, sides, dtypes, layouts, operation: [
        ShapeDtypeStruct((layouts[side].unbroadcast().size,), dtype) for side, dtype in zip(sides, dtypes, strict=True)
    ],
    lower=_gradients_lower,
    plain=plain.gradients,
    jvp=differentiate(_gradients_formula),
    transpose=_gradients_transpose,
)
