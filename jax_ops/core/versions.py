"""Refuses a JAX that is too old. It is imported first, since other modules would fail with obscure messages."""

import re

import jax
import jaxlib.version

OLDEST = "0.10.2"


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


# JAX accepts a jaxlib older than itself, and our handlers would break that one's CPU backend.
if min(_release(jax.__version__), _release(jaxlib.version.__version__)) < _release(OLDEST):
    raise ImportError(
        f"jax_ops needs jax and jaxlib {OLDEST} or later, got jax {jax.__version__} and jaxlib "
        f"{jaxlib.version.__version__}. Run `pip install --upgrade jax jaxlib`, or on a GPU the same with "
        "'jax[cuda13]' or 'jax[cuda12]'."
    )
