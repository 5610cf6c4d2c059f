"""The cases of all specs as one function, which compiles in less time than they do one by one."""

import functools

import jax
import numpy as np

from tests.gradients import repeatable_options, with_gradients
from tests.specs import CASES


def arguments(rng, *batch):
    return {case.name: case.batch(rng, *batch, n=3) for case in CASES}


def every_op(args):
    """Each case's result and gradients, by its name."""
    return {case.name: with_gradients(case.call)(*args[case.name]) for case in CASES}


@functools.cache
def compiled(device):
    """For one batch item. Tests share it."""
    run = jax.jit(every_op, compiler_options=repeatable_options(device))
    return run.lower(jax.device_put(arguments(np.random.default_rng(0)), device)).compile()


def bits(results):
    return {name: [np.asarray(x).tobytes() for x in jax.tree.leaves(result)] for name, result in results.items()}
