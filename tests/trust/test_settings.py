"""Ops give the same results in loops and branches, with donated buffers, and with CUDA graphs on and off.

`tests/test_contract.py` has `scan`, `checkpoint` and x64.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.inputs import assert_close
from tests.trust.every_op import arguments, compiled, every_op

GRAPHS = {
    "off": {"xla_gpu_enable_command_buffer": ""},
    "on": {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL", "xla_gpu_graph_min_graph_size": 1},
}


def assert_all_close(got, expected):
    for name in expected:
        try:
            assert_close(got[name], expected[name])
        except AssertionError as error:
            error.add_note(f"in {name}")
            raise


def test_in_a_cond_in_a_while_loop(device, rng):
    """Three iterations take three items' arguments. The second's branch is not taken."""

    @jax.jit
    def run(args, wanted, steps):
        def item(i):
            return jax.tree.map(lambda x: x[i], args)

        def step(state):
            i, results = state
            store = lambda old: jax.tree.map(lambda x, y: x.at[i].set(y), old, every_op(item(i)))  # noqa: E731
            return i + 1, jax.lax.cond(wanted[i], store, lambda old: old, results)

        zeros = jax.tree.map(lambda x: jnp.zeros((3, *x.shape), x.dtype), jax.eval_shape(every_op, item(0)))
        return jax.lax.while_loop(lambda state: state[0] < steps, step, (0, zeros))[1]

    args = arguments(rng, 3)
    results = jax.device_get(run(args, np.array([True, False, True]), 3))
    assert_close(*(jax.tree.map(skipped, results) for skipped in (lambda x: x[1], lambda x: jnp.zeros_like(x[1]))))
    for i in (0, 2):
        got, item = jax.tree.map(lambda x, i=i: x[i], (results, args))
        assert_all_close(got, compiled(device)(jax.device_put(item, device)))


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@pytest.mark.parametrize("graphs", GRAPHS)
def test_with_donated_buffers(device, rng, graphs):
    """A graph is recorded on an early call, and replayed on later ones with other values at other addresses."""
    if graphs == "on" and device.platform == "cpu":
        pytest.skip("the CPU has no CUDA graphs")
    run = jax.jit(every_op, donate_argnums=0, compiler_options=GRAPHS[graphs])
    held = []
    for _ in range(5):
        args = arguments(rng)
        donated = jax.device_put(args, device)
        held.append(run(donated))
        assert donated["add-rows"][0].is_deleted()
        assert_all_close(held[-1], compiled(device)(jax.device_put(args, device)))
