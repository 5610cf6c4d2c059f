"""Refuses a JAX that is too old. It is imported first, since other modules would fail with obscure messages."""

import re

import jax
import jaxlib.version

OLDEST = "0.10.2"
_UPGRADE = "Run `pip install --upgrade jax jaxlib`, or on a GPU the same with 'jax[cuda13]' or 'jax[cuda12]'."


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def check_headers(library: str, headers: str) -> None:
    """Refuses a jaxlib older than the one whose FFI headers built a library, as that would break its CPU backend."""
    if _release(jaxlib.version.__version__) < _release(headers):
        raise ImportError(
            f"{library} was built against jaxlib {headers} and cannot run on the older jaxlib "
            f"{jaxlib.version.__version__}. {_UPGRADE} Or build it from source against this jaxlib."
        )


# JAX accepts a jaxlib older than itself, so both are checked.
if min(_release(jax.__version__), _release(jaxlib.version.__version__)) < _release(OLDEST):
    raise ImportError(
        f"jax_ops needs jax and jaxlib {OLDEST} or later, got jax {jax.__version__} and jaxlib "
        f"{jaxlib.version.__version__}. {_UPGRADE}"
    )
