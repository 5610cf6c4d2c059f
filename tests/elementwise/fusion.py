"""What XLA makes of a function under `implementation="xla"`."""

import re

import jax

import jax_ops as jo


def fused(function, *args):
    """The compiled function, with the optimisations that conftest.py turns off."""
    with jo.options(implementation="xla"):
        return jax.jit(function).lower(*args).compile({"xla_backend_optimization_level": 3})


def assert_fuses_as_well(ours, peer, *args):
    """No more passes over memory and no more temporaries than the same work in `jax.numpy`."""

    def cost(function):
        compiled = fused(function, *args)
        entry = compiled.as_text().partition("\nENTRY ")[2]
        steps = set(re.findall(r"(\S+) = .*? ([a-z-]+)\(", entry))
        free = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
        return sum(kind not in free for _, kind in steps), compiled.memory_analysis().temp_size_in_bytes

    (passes, temporaries), (peer_passes, peer_temporaries) = cost(ours), cost(peer)
    assert 0 < passes <= peer_passes
    assert temporaries <= peer_temporaries
