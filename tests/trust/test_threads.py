"""Eight threads, each with inputs of its own, get the bits that one thread does."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import jax

from tests.specs import CASES
from tests.trust.every_op import arguments, bits, compiled

THREADS = 8


def assert_threads_agree(run, inputs, rounds):
    start = Barrier(THREADS, timeout=600)

    def work(args):
        start.wait()
        return [bits(run(args)) for _ in range(rounds)]

    with ThreadPoolExecutor(THREADS) as pool:
        found = list(pool.map(work, inputs))
    for args, results in zip(inputs, found, strict=True):
        assert results == [bits(run(args))] * rounds


def test_one_compiled_function_with_gradients(device, rng):
    assert_threads_agree(compiled(device), jax.device_put([arguments(rng) for _ in range(THREADS)], device), rounds=10)


def test_eager_calls_that_are_traced_in_the_threads(device, rng):
    """Large enough for the CPU's kernels to share the thread pool, and for the GPU's to wait for their teams."""
    cases = [case for case in CASES if case.kernels]
    inputs = [[case.batch(rng, 2, n=700) for case in cases] for _ in range(THREADS)]

    def run(inputs):
        with jax.default_device(device):  # it is a setting of each thread
            return {case.name: case.call(*args) for case, args in zip(cases, inputs, strict=True)}

    assert_threads_agree(run, inputs, rounds=3)
