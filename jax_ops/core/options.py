"""Run-time options. They are part of `jax.jit`'s cache key, so a change reaches functions that are already jitted."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from jax_ops.core.checks import Checks

_check = Checks("options")
_VIEW_READERS = ("cast", "add", "subtract", "multiply", "divide")
_IMPLEMENTATIONS = ("auto", "kernel", "xla")
_SWITCHES = {"1": True, "true": True, "on": True, "yes": True, "0": False, "false": False, "off": False, "no": False}


@contextmanager
def options(
    *,
    implementation: str | None = None,
    use_stride_kernel: bool | None = None,
    stride_kernel_blacklist: Iterable[str] | None = None,
) -> Iterator[None]:
    """Sets options for the calls that this thread makes inside a `with` block. One left out keeps its value.

    They reach functions that are already jitted. Inside a jitted or differentiated function, they hold for the calls in
    the block and for their derivatives. The defaults come from the environment variables `JAX_OPS_IMPLEMENTATION`,
    `JAX_OPS_USE_STRIDE_KERNEL` and `JAX_OPS_STRIDE_KERNEL_BLACKLIST` (comma-separated), read at import.

    Args:
        implementation: `"auto"`, the default, runs a kernel wherever there is one, and elsewhere the op's form in plain
            JAX. `"kernel"` raises where there is none. `"xla"` always runs the plain form, which XLA can fuse with its
            neighbours. Floats may differ in rounding between the two.
        use_stride_kernel: If false, every op copies a `View` before it reads it.
        stride_kernel_blacklist: The ops that do so anyway, out of `"cast"`, `"add"`, `"subtract"`, `"multiply"` and
            `"divide"`.

    Examples:
        >>> with jo.options(stride_kernel_blacklist=["multiply"]):
        ...     jo.multiply(jo.view(jnp.arange(3))[::-1], 2)
        Array([4, 2, 0], dtype=int32)
    """
    with ExitStack() as stack:
        if implementation is not None:
            _check.choice("implementation", implementation, _IMPLEMENTATIONS)
            stack.enter_context(chosen_implementation(implementation))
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


def _choice(variable: str, choices: Collection[str], default: str) -> str:
    return _check.choice(variable, os.environ.get(variable, "").strip().lower() or default, choices)


chosen_implementation = jax.make_user_context(_choice("JAX_OPS_IMPLEMENTATION", _IMPLEMENTATIONS, "auto"))
_use_stride_kernel = jax.make_user_context(_SWITCHES[_choice("JAX_OPS_USE_STRIDE_KERNEL", _SWITCHES, "1")])
_blacklist = jax.make_user_context(
    _op_names("JAX_OPS_STRIDE_KERNEL_BLACKLIST", os.environ.get("JAX_OPS_STRIDE_KERNEL_BLACKLIST", ""))
)
