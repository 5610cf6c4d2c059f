"""Trials of an op's derivatives, against a reference, finite differences and each other. One fails by raising."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops.core.primitive import floating
from jax_ops.extend.rules import NoRuleError
from jax_ops.extend.subject import Function, NotApplicableError, Subject, exact, gradients, noise, of_floats


def _differences(s: Subject, function: Function) -> None:
    """Each operand's gradient against central differences along one direction, in the op's widest dtype."""
    for wide, tolerance in ((np.float64, 1e-4), (np.float32, 2e-2)):
        with jax.enable_x64(wide is np.float64):
            args = [
                x.astype(np.result_type(wide, 1j) if np.iscomplexobj(x) else wide) if floating([x]) else x
                for x in s.args
            ]
            narrowed, floats = of_floats(jax.jit(function), args)
            try:
                results = jax.block_until_ready(narrowed(*floats))
            except (TypeError, jax.errors.JaxRuntimeError):
                continue
            if any(jnp.finfo(x.dtype).bits < jnp.finfo(wide).bits for x in results):
                continue
            for i, gradient in enumerate(jax.jit(gradients(function))(*args)):
                size = np.abs(floats[i]).mean() if floats[i].size else 0
                step = noise(floats[i], 99) * wide(np.finfo(wide).eps ** (1 / 3) * (size or 1))
                ends = [floats[i] + step, floats[i] - step]
                high, low = (narrowed(*floats[:i], end, *floats[i + 1 :]) for end in ends)
                terms = [(exact(a) - exact(b)) * noise(a, k) for k, (a, b) in enumerate(zip(high, low, strict=True))]
                claimed = exact(gradient) * (exact(ends[0]) - exact(ends[1]))
                found, expected = claimed.sum().real, sum(x.sum().real for x in terms)
                rounding = 4 * np.finfo(wide).eps * sum(np.linalg.norm(exact(x)) for x in high)
                if (
                    not abs(found - expected)
                    <= tolerance * sum(np.linalg.norm(x) for x in (claimed, *terms)) + rounding
                ):
                    raise AssertionError(
                        f"Its gradient for operand {floating(args)[i]} predicts a change of {found:.4g}, "
                        f"and a small step gives {expected:.4g}."
                    )
            return
    raise NotApplicableError("finite differences need float32 or float64. Pass a reference in jax.numpy.")


def derivative(s: Subject, order: int) -> None:
    function, reference = s.op, s.reference
    for _ in range(order - 1):
        function, reference = gradients(function), reference and gradients(reference)
    s.require_derivative(function)
    try:
        expected = reference and jax.jit(gradients(reference))(*s.args)
    except TypeError:  # it is NumPy, which cannot be traced
        expected = None
    if expected:
        s.compare(jax.jit(gradients(function))(*s.args), expected, "in the reference's gradient", only_gradients=True)
    else:
        _differences(s, function)


def second_order_in_a_loop(s: Subject) -> None:
    """JAX drops a `custom_jvp` when it linearises a loop, so the second derivative is that of the function's body."""

    def twice(function: Function) -> Function:
        first = gradients(function, lambda x, i: (1 + x) * noise(x, i))
        return gradients(lambda *batch: (function(*batch), first(*batch)))

    s.require_derivative(s.op)
    s.require_derivative(gradients(s.op))
    batch = s.batch(2)
    got = jax.jit(twice(lambda *batch: jax.lax.map(lambda item: s.op(*item), batch)))(*batch)
    s.compare(got, jax.jit(twice(s.batched()))(*batch), "outside a loop", only_gradients=True)


def forward_mode(s: Subject) -> None:
    """It agrees with reverse mode if both give the same sum over a tangent and a cotangent."""
    s.require_derivative(s.op)
    narrowed, floats = of_floats(s.op, s.args)
    tangents = [noise(x, 99) for x in floats]
    try:
        result_dots = jax.jit(lambda *floats: jax.jvp(narrowed, floats, tuple(tangents))[1])(*floats)
    except NoRuleError as error:
        raise NotApplicableError(str(error)) from None
    doubled = jax.jit(jax.vmap(lambda *dots: jax.jvp(narrowed, floats, list(dots))[1]))(
        *(np.stack([t, t + t]) for t in tangents)
    )
    s.compare([x[1] / 2 for x in doubled], result_dots, "without vmap over the tangents")
    forward = [exact(x) * exact(noise(x, i)) for i, x in enumerate(result_dots)]
    reverse = [exact(x) * exact(t) for x, t in zip(jax.jit(gradients(s.op))(*s.args), tangents, strict=True)]
    a, b = (sum(x.sum().real for x in terms) for terms in (forward, reverse))
    step = max(float(jnp.finfo(x.dtype).eps) for x in (*floats, *result_dots))
    if not abs(a - b) <= max(4 * step, step**0.5) * sum(np.linalg.norm(x) for x in (*forward, *reverse)):
        raise AssertionError(f"Forward mode gives a derivative of {a:.4g}, and reverse mode {b:.4g}.")
