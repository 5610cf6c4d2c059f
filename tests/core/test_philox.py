import jax
import numpy as np
import pytest

from jax_ops.core import philox
from tests.elementwise import oracle

ENDS = [0, 1, 2, 3, 0xFFFF, 0x10000, 2**31, 2**32 - 1]


def words(rng, n):
    return np.concatenate([rng.permutation(ENDS), rng.integers(2**32, size=n)]).astype(np.uint32)


def joined(low, high):
    return np.asarray(high, np.uint64) << np.uint64(32) | np.asarray(low, np.uint64)


@pytest.mark.parametrize("key_length", [1, 4])
def test_each_key_draws_the_oracles_words(rng, key_length):
    keys, low, high = rng.integers(2**32, size=(2, key_length), dtype=np.uint32), words(rng, 56), words(rng, 56)
    got = jax.jit(philox.word_at)(keys[:, None], low, high)
    assert got.tolist() == [oracle.draws([*key, 0], joined(low, high)).tolist() for key in keys]


def test_wide_arithmetic_carries(rng):
    x, y = words(rng, 56)[:, None], words(rng, 56)
    product = jax.jit(philox.multiply_wide)(x, y)
    np.testing.assert_array_equal(joined(*product), x.astype(np.uint64) * y)
    np.testing.assert_array_equal(joined(*jax.jit(philox.add_wide)(product, (x, y))), joined(*product) + joined(x, y))
