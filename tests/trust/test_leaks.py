"""Thousands of calls leave no more memory in use than there was before them."""

import ctypes
import gc
import itertools
import sys

import jax
import pytest

from tests.specs import CASES
from tests.trust.every_op import arguments, compiled

SMALLEST = 32  # bytes of the smallest block from malloc, which each of Python's counts for too

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33 to count bytes"
)


# The driver counts the memory of every process, so on the GPU these tests must run alone.
@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.large)])
def device(request):
    device = request.getfixturevalue("gpu") if request.param == "gpu" else jax.devices("cpu")[0]
    with jax.default_device(device):
        yield device


class _MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def bytes_from_malloc():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    counts = mallinfo2().counts
    return counts[4] + counts[7]  # in blocks mapped singly, and in the arenas


def bytes_from_the_driver(device):
    """XLA's pool, and all that XLA does not count: `cudaMalloc`, streams, events and graphs."""
    cuda, card, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    errors = [
        cuda.cuDeviceGet(ctypes.byref(card), device.local_hardware_id),
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), card),
        cuda.cuCtxPushCurrent_v2(context),
        cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)),
        cuda.cuCtxPopCurrent_v2(ctypes.byref(context)),
        cuda.cuDevicePrimaryCtxRelease_v2(card),
    ]
    assert not any(errors)
    return total.value - free.value


def in_use(device):
    gc.collect()
    counts = {"malloc": bytes_from_malloc(), "python": SMALLEST * sys.getallocatedblocks()}
    if device.platform == "gpu":
        counts |= {"xla": (device.memory_stats() or {}).get("bytes_in_use", 0), "driver": bytes_from_the_driver(device)}
    return counts


def assert_no_leak(call, device, calls=10_000):
    """A leak grows in every batch of calls. Pools and each thread's caches grow only now and then, until they fill."""
    counts = []
    for part in (200, *[calls // 2] * 5):
        for _ in range(part):
            jax.block_until_ready(call())
        counts.append(in_use(device))
    growth = {kind: min(b[kind] - a[kind] for a, b in itertools.pairwise(counts)) for kind in counts[0]}
    assert max(growth.values()) < 0.75 * SMALLEST * calls / 2, counts


def test_every_op_and_its_gradients_in_one_compiled_function(device, rng):
    run, args = compiled(device), jax.device_put(arguments(rng), device)
    assert_no_leak(lambda: run(args), device, calls=3000)  # of over 60 kernels each


def test_10_000_eager_calls_of_one_op_after_another(device, rng):
    """They pass through our Python each time, and with these sizes some use the CPU's thread pool."""
    calls = itertools.cycle([(case.call, case.batch(rng, 2, n=700)) for case in CASES if case.kernels])

    def call():
        function, args = next(calls)
        return function(*args)

    assert_no_leak(call, device)


@pytest.mark.parametrize("leak", [lambda: ctypes.CDLL(None).malloc(1), object], ids=["malloc", "python"])
def test_the_smallest_leak_is_seen(leak):
    kept, places = [None] * 30_000, itertools.count()

    def call():
        kept[next(places)] = leak()

    with pytest.raises(AssertionError):
        assert_no_leak(call, jax.devices("cpu")[0])
