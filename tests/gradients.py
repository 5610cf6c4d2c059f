"""Differentiates any call for all its floating arguments."""

import jax

from jax_ops.core.options import chosen_implementation
from jax_ops.core.primitive import floating
from jax_ops.extend.subject import floating_leaves


def of_floats(function, args):
    """`function` of its floating arguments alone, and those."""
    places = floating(args)

    def narrowed(*floats):
        given = dict(zip(places, floats, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(args)))

    return narrowed, [args[i] for i in places]


def with_gradients(function):
    """The result, and the gradients of a weighted sum of it for every floating argument."""

    def run(*args):
        narrowed, floats = of_floats(function, args)

        def split(*floats):
            result = narrowed(*floats)
            return floating_leaves(result), result

        leaves, pull, result = jax.vjp(split, *floats, has_aux=True)
        return result, pull([x * 0.5 + 1 for x in leaves]) if leaves else ()

    return run


def sums_repeat(platform):
    """On a GPU, the scatter of a plain form adds in no fixed order."""
    return chosen_implementation.value != "xla" or platform != "gpu"


def repeatable_options(device):
    """The compiler's options that docs/platforms.md asks for where sums would not repeat."""
    return None if sums_repeat(device.platform) else {"xla_gpu_exclude_nondeterministic_ops": True}
