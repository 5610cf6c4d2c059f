"""Run-time options. They are part of `jax.jit`'s cache key, so a change reaches functions that are already jitted."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from jax_ops.core.checks import Checks

_check = Checks("options")
_VIEW_READERS = ("cast", "add", "subtract", "multiply", "divide")
_SWITCHES = {"1": True, "true": True, "on": True, "yes": True, "0": False, "false": False, "off": False, "no": False}


@contextmanager
def options(
    *, use_stride_kernel: bool | None = None, stride_kernel_blacklist: Iterable[str] | None = None
) -> Iterator[None]:
    """Sets options for the calls that this thread makes inside a `with` block. One left out keeps its value.

    Results are the same under every setting. The defaults come from the environment variables
    `JAX_OPS_USE_STRIDE_KERNEL` and `JAX_OPS_STRIDE_KERNEL_BLACKLIST` (comma-separated), read at import.

    Args:
        use_stride_kernel: If false, every op copies a `View` before it reads it.
        stride_kernel_blacklist: The ops that do so anyway, out of `"cast"`, `"add"`, `"subtract"`, `"multiply"` and
            `"divide"`.

    Examples:
        >>> with jo.options(stride_kernel_blacklist=["multiply"]):
        ...     jo.multiply(jo.view(jnp.arange(3))[::-1], 2)
        Array([4, 2, 0], dtype=int32)
    """
    with ExitStack() as stack:
        if use_stride_kernel is not None:
            stack.enter_context(_use_stride_kernel(_check.flag("use_stride_kernel", use_stride_kernel)))
        if stride_kernel_blacklist is not None:
            stack.enter_context(_blacklist(_op_names("stride_kernel_blacklist", stride_kernel_blacklist)))
        yield


def reads_views_in_place(op: str) -> bool:
    return bool(_use_stride_kernel.value) and op not in _blacklist.value


def _op_names(option: str, names: Any) -> frozenset[str]:
    if not isinstance(names, Iterable):
        _check.fail(TypeError, option, "be a list of op names", repr(names))
    listed = [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else names
    return frozenset(_check.choice(f"each name in {option}", name, _VIEW_READERS) for name in listed)


def _switch(variable: str) -> bool:
    return _SWITCHES[_check.choice(variable, os.environ.get(variable, "").strip().lower() or "1", _SWITCHES)]


_use_stride_kernel = jax.make_user_context(_switch("JAX_OPS_USE_STRIDE_KERNEL"))
_blacklist = jax.make_user_context(
    _op_names("JAX_OPS_STRIDE_KERNEL_BLACKLIST", os.environ.get("JAX_OPS_STRIDE_KERNEL_BLACKLIST", ""))
)
