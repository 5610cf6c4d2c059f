"""An op under trial: its operands, its gradients, and how its answers are compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core.primitive import floating
from jax_ops.extend.rules import NoRuleError

Function = Callable[..., Any]


class NotApplicableError(Exception):
    """Says why a rule cannot be tried."""


def exact(x: Any) -> Any:
    return np.asarray(x).astype(complex if jnp.iscomplexobj(x) else float)


def _largest(x: Any) -> float:
    sizes = np.abs(exact(x))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def noise(like: Any, seed: int) -> Any:
    real, imaginary = np.random.default_rng(seed).uniform(-1, 1, (2, *like.shape))
    return np.asarray(real + 1j * imaginary if jnp.iscomplexobj(like) else real).astype(like.dtype)


def floating_leaves(tree: Any) -> list[Any]:
    leaves = jax.tree.leaves(tree)
    return [leaves[i] for i in floating(leaves)]


def of_floats(function: Function, args: Sequence[Any]) -> tuple[Function, list[Any]]:
    """The floating results as a function of the floating arguments, and those arguments."""
    places = floating(args)

    def narrowed(*floats: Any) -> list[Any]:
        given = dict(zip(places, floats, strict=True))
        return floating_leaves(function(*(given.get(i, x) for i, x in enumerate(args))))

    return narrowed, [args[i] for i in places]


def gradients(function: Function, cotangent: Callable[[Array, int], Any] = noise) -> Function:
    """For every floating argument, with `cotangent(x, i)` on the floating result `x` that is number `i`."""

    def run(*args: Any) -> list[Any]:
        narrowed, floats = of_floats(function, args)
        results, pull = jax.vjp(narrowed, *floats)
        return list(pull([cotangent(x, i) for i, x in enumerate(results)]))

    return run


@dataclass(frozen=True)
class Subject:
    """The trials reach an op only through these methods, so the package's own tests can make them stricter."""

    op: Function
    args: list[Any]
    reference: Function | None
    platform: str
    platforms: list[str]
    tolerance: float | None

    @cached_property
    def results(self) -> Any:
        return jax.device_get(self.op(*map(jnp.asarray, self.args)))

    @cached_property
    def has_gradients(self) -> bool:
        try:
            self.require_derivative(self.op)
        except NotApplicableError:
            return False
        return True

    def require_derivative(self, function: Function) -> None:
        if not floating(self.args) or not floating_leaves(self.results):
            raise NotApplicableError("no floating result depends on a floating operand.")
        try:
            jax.eval_shape(gradients(function), *self.args)
        except NoRuleError as error:
            raise NotApplicableError(str(error)) from None

    def with_gradients(self, function: Function) -> Function:
        """The results of the op or of a batched form of it, and then its gradients if it has any."""
        if not self.has_gradients:
            return function
        items = floating_leaves(self.results)

        def cotangent(x: Array, i: int) -> Array:  # it differs between items, but not with an item's place
            return (1 + jnp.abs(x) / (_largest(items[i]) or 1)) * jnp.broadcast_to(noise(items[i], i), x.shape)

        return lambda *args: (function(*args), gradients(function, cotangent)(*args))

    def batched(self, axes: int = 1) -> Function:
        """The op on operands that have this many batch axes."""
        return jax.vmap(self.batched(axes - 1)) if axes else self.op

    def whole(self, axes: int = 1) -> Function:
        return self.with_gradients(self.batched(axes))

    def in_one_call(self, batch: Sequence[Any]) -> Any:
        """The results and gradients of a batch. Trials that use one shape share one compilation."""
        return self._compiled(batch[0].ndim - self.args[0].ndim)(*batch)

    @cached_property
    def _compiled(self) -> Callable[[int], Function]:
        return cache(lambda axes: jax.jit(self.whole(axes)))

    def batch(self, *shape: int) -> list[Any]:
        """Operands with these batch axes, whose items differ from each other."""

        def item(x: Any, k: int) -> Any:
            return (exact(x) * (1 + k / 8)).astype(x.dtype) if floating([x]) else np.roll(x, k) if x.ndim else x

        count = int(np.prod(shape))
        return [np.array([item(x, k) for k in range(count)], x.dtype).reshape(shape + x.shape) for x in self.args]

    def compare(
        self, got: Any, expected: Any, other: str, *, exactly: bool = False, only_gradients: bool = False
    ) -> None:
        """Floats agree to a share of the largest, which the coarsest dtype sets. Integers are equal."""
        got, expected = jax.tree.leaves(got), jax.tree.leaves(expected)
        if len(got) != len(expected):
            raise AssertionError(f"It has {len(got)} results, against {len(expected)} {other}.")
        arrays = [*self.args, *self.results]
        step = max((float(jnp.finfo(arrays[i].dtype).eps) for i in floating(arrays)), default=0)
        tolerance = 0 if exactly else max(4 * step, step**0.6) if self.tolerance is None else self.tolerance
        # A gradient that should be 0 is the rounding of terms as large as the others'.
        first = 0 if only_gradients else len(self.results)
        floor = max((_largest(x) for x in expected[first:]), default=0) / 32
        for i, (a, b) in enumerate(zip(got, expected, strict=True)):
            name, least = (f"Result {i}", 0) if i < first else ("A gradient", floor)
            if np.shape(a) != np.shape(b):
                raise AssertionError(f"{name} has shape {np.shape(a)}, against {np.shape(b)} {other}.")
            if floating([a]):
                a, b = exact(a), exact(b)
                allowed = tolerance * max(_largest(b), least)
                wrong = ~np.isclose(a, b, rtol=0, atol=allowed, equal_nan=True)
            else:
                wrong = (a := np.asarray(a)) != (b := np.asarray(b))
            if wrong.any():
                place = tuple(np.argwhere(wrong)[0].tolist())
                raise AssertionError(f"{name} is {a[place]:.7g} at {list(place)}, against {b[place]:.7g} {other}.")
