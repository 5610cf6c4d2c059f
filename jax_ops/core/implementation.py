"""Chooses between an op's kernel and its plain form, as the op is lowered."""

import warnings
from typing import Any

from jax_ops.core import compat, library

_warned: set[str] = set()


class NoPlainFormError(NotImplementedError):
    """An outside op was asked to run as plain JAX, and its author has given it no such form."""


def uses_kernel(op: str, kernel: str, platform: str | None, ctx: Any, *, asked: str, has_plain_form: bool) -> bool:
    """`platform` is `None` for any that kernels are not written for. Raises if what was asked for does not exist."""
    no_form = "It has no plain form: pass plain= to define_op."
    if asked == "xla":
        if not has_plain_form:
            raise NoPlainFormError(f"{op}: implementation='xla' cannot run this op. {no_form}")
        return False
    if platform is None:
        others = ", ".join(name for name in compat.lowering_platforms(ctx) if name not in library.PLATFORMS)
        missing: str | None = f"kernels run on cpu and cuda, not on {others}."
    elif compat.is_exporting(ctx) and not (has_plain_form and kernel.startswith(library.OUTSIDE)):
        missing = None  # the program may run where there are more kernels
    else:
        missing = library.why_missing(kernel, platform, compat.lowering_devices(ctx))
    if missing is None:
        return True
    if asked == "kernel" or not has_plain_form:
        advice = "With implementation='auto', it runs as plain JAX." if has_plain_form else no_form
        raise NotImplementedError(f"{op}: {missing} {advice}")
    if platform == "cuda" and not compat.is_exporting(ctx) and missing not in _warned:
        _warned.add(missing)
        warnings.warn(
            f"{op}: {missing} Until then it runs as plain JAX, which is slower. To choose that and silence this, set "
            "JAX_OPS_IMPLEMENTATION=xla.",
            RuntimeWarning,
            stacklevel=1,  # the user's frame lies behind JAX's, at no fixed depth
        )
    return False
