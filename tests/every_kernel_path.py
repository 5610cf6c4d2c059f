"""Runs each kernel down each of its paths on small, partly hostile inputs, for `make sanitize` and `sanitize-cpu`.

The test suite covers the same paths, but at sizes that would take racecheck hours. Arguments narrow the run to some
ops, some dtypes, or some of the stages below, so that several processes can share the work.
"""

import itertools
import sys
from functools import partial

import jax
import numpy as np

from tests.gradients import of_floats, with_gradients
from tests.inputs import DTYPES, spoil, unaligned
from tests.specs import CASES, SPECS


def chosen(*names):
    """Those of the names that are on the command line, or all of them if none is."""
    return [name for name in names if name in sys.argv[1:]] or names


def paths(ops):
    """The calls that the specs list."""
    for calls in dict.fromkeys(calls for op in ops for calls in SPECS[op].paths):
        for label, result in calls(np.random.default_rng(0), chosen):
            yield (f"{calls.__module__}.{calls.__name__}", label), result


def hostile(ops):
    """Each case and its derivatives, on slices that are unaligned, reversed and spoiled."""

    @partial(jax.jit, static_argnums=(0, 1))
    def run(call, views, buffers):
        args = [view(x) for view, x in zip(views, buffers, strict=True)]
        narrowed, floats = of_floats(call, args)
        return with_gradients(call)(*args), jax.tree.leaves(jax.jvp(narrowed, floats, floats)[1])[0]

    for case in (case for case in CASES if case.op in ops):
        rng = np.random.default_rng(0)
        args = case.batch(rng, 3, n=7)
        views = tuple(unaligned(x)[1] for x in args)
        for share, step in itertools.product([0, 0.03, 0.2, 1], [1, -1]):
            buffers = [unaligned(spoil(rng, x[..., ::step], share))[0] for x in args]
            yield (case.name, share, step), run(case.call, views, buffers)


def _shrunk(args):
    """The arguments with 0 or 1 entries left on one axis, or on all axes of one length."""
    axes = [(i, axis) for i, x in enumerate(args) for axis in range(x.ndim)]
    alike = {tuple((j, b) for j, b in axes if args[j].shape[b] == args[i].shape[a]) for i, a in axes}
    for group, size in itertools.product(sorted(alike | {(axis,) for axis in axes}), [0, 1]):
        yield [x[tuple(slice(size if (i, a) in group else None) for a in range(x.ndim))] for i, x in enumerate(args)]


def odd_shapes(ops):
    """Each case with a kernel and its gradients, on all of those shapes that it takes."""

    def takes(call, args):
        try:
            jax.eval_shape(call, *args)
        except (ValueError, TypeError):
            return False
        return True

    for case in (case for case in CASES if case.op in ops and case.kernels):
        taken = [args for args in _shrunk(case.batch(np.random.default_rng(0), 9, n=11)) if takes(case.call, args)]
        run = jax.jit(lambda taken, call=case.call: [with_gradients(call)(*args) for args in taken])
        yield (case.name, len(taken)), run(taken)


def main():
    stages = {stage.__name__: stage for stage in (paths, hostile, odd_shapes)}
    known = [*stages, *SPECS, *(dtype.name for dtype in DTYPES)]
    if unknown := [name for name in sys.argv[1:] if name not in known]:
        sys.exit(f"Not a stage, an op or a dtype: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    if jax.default_backend() != "gpu":
        print("JAX sees no GPU, so this runs the CPU kernels.")
    with jax.enable_x64(True):
        for stage in chosen(*stages):
            for label, result in stages[stage](chosen(*SPECS)):
                jax.block_until_ready(result)
                print(stage, *label, flush=True)


if __name__ == "__main__":
    main()
