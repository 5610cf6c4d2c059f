"""The optimizer and its state. These functions are traced as part of an example's jitted step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax import Array

PEAK_RATE = 2e-3


class State(NamedTuple):
    variables: Any
    moments: optax.OptState
    key: Array


def optimizer(steps: int) -> optax.GradientTransformation:
    rate = optax.warmup_cosine_decay_schedule(PEAK_RATE / 100, PEAK_RATE, steps // 10, steps)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.99, weight_decay=0.05))


def first_state(init: Callable[[Array], Any], steps: int, key: Array) -> State:
    """`init` makes the variables from a key."""
    key, for_weights = jax.random.split(key)
    variables = init(for_weights)
    return State(variables, optimizer(steps).init(variables), key)


def update(losses: Callable[[Any, Array], Array], steps: int, state: State) -> tuple[State, Array]:
    """Descends on the sum of `losses(variables, key)`. It returns the next state, and the losses before the update."""
    key, for_losses = jax.random.split(state.key)

    def total(variables: Any) -> tuple[Array, Array]:
        parts = losses(variables, for_losses)
        return parts.sum(), parts

    gradients, parts = jax.grad(total, has_aux=True)(state.variables)
    updates, moments = optimizer(steps).update(gradients, state.moments, state.variables)
    return State(optax.apply_updates(state.variables, updates), moments, key), parts
