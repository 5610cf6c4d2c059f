"""Loads the compiled libraries and registers their kernels with XLA."""

import ctypes
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_ops.core import builds, versions

PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}  # JAX's name for each, and XLA's
OUTSIDE = "extend."
_Handlers = dict[str, tuple[int, tuple[str, ...]]]  # for each platform, an address and its dtypes, if they are known


@dataclass(frozen=True)
class Kernel:
    """A row of `kernels()`."""

    op: str
    platform: str
    dtypes: tuple[str, ...]


class KernelTable(tuple[Kernel, ...]):
    """A tuple of kernels that prints as a table."""

    def __repr__(self) -> str:
        rows = [("op", "platform", "dtypes"), *((k.op, k.platform, ", ".join(k.dtypes)) for k in self)]
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{op:{width}}  {platform:8}  {dtypes}" for op, platform, dtypes in rows)


def kernels() -> KernelTable:
    """Lists the compiled kernels of this install.

    Returns:
        A tuple of rows with the fields `op`, `platform` (`"cpu"` or `"cuda"`) and `dtypes`, which prints as a
        table. An op converts other dtypes to one of these where its documentation says so.

    Examples:
        >>> [k.dtypes for k in jo.kernels() if k.op == "box_iou" and k.platform == "cpu"]
        [('float32', 'float64')]
    """
    return KernelTable(sorted(_kernels.values(), key=lambda k: (k.op, k.platform)))


def export_checks() -> list[Any]:
    """Lets `jax.export.export` write our custom calls, which it refuses since JAX does not know them to be stable.

    They are stable: what one release of jax_ops exports runs on every later one. Import jax_ops where it is to run.

    Returns:
        The argument `disabled_checks`. It covers the ops that `define_op` has made so far, too.

    Examples:
        >>> boxes = jnp.array([[0.0, 0, 2, 2], [0, 0, 2, 1]])
        >>> exported = jax.export.export(jax.jit(jo.box_iou), disabled_checks=jo.export_checks())(boxes, boxes)
        >>> exported.call(boxes, boxes).tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target(name)) for name in names()]


def names() -> list[str]:
    return sorted({op for op, _ in _kernels} | _outside.keys())


def platforms_of(kernel: str) -> list[str]:
    """Those on which an outside kernel has a handler."""
    return [platform for platform in PLATFORMS if platform in _outside[kernel]]


def register_outside(name: str, handlers: _Handlers, replace: bool) -> str:
    """Returns the kernel's name here. Its prefix keeps it apart from our own, today's and later ones.

    XLA never lets go of a handler, so one that replaces another gets a number after its name.
    """
    kernel = OUTSIDE + name
    if kernel in _outside and not replace:
        raise ValueError(f"define_op: the name {name!r} is taken. Choose another, or pass replace=True.")
    for number in itertools.count(2):
        if _outside.get(kernel, handlers) == handlers:
            break
        kernel = f"{OUTSIDE}{name}.{number}"
    if kernel not in _outside:
        for platform, (address, _) in handlers.items():
            jax.ffi.register_ffi_target(target(kernel), jax.ffi.pycapsule(address), platform=PLATFORMS[platform])
        jax.ffi.register_ffi_target_as_batch_partitionable(target(kernel))
        _outside[kernel] = handlers
    return kernel


def is_replacement(kernel: str) -> bool:
    return "." in kernel.removeprefix(OUTSIDE)


def named_in(code: bytes) -> list[str]:
    """The kernels that a module calls, from the strings in its MLIR bytecode. Each of those ends with a zero."""
    return [op for op in names() if target(op).encode() + b"\0" in code]


def target(op: str) -> str:
    """The name of an op's custom call."""
    return f"jax_ops_{op}"


def is_target(name: str) -> bool:
    return name.startswith(target(""))


def describe(platform: str, devices: Sequence[Any] = ()) -> str:
    """How a platform's kernels were built and why they cannot run on one of `devices`, or why there are none."""
    if platform in _failures:
        return f"none. {_failures[platform]}"
    build = _builds[platform]
    cards = f" for {build.architectures}" if build.architectures else ""
    text = f"{build.compiler}{cards}, with the headers of jaxlib {build.jaxlib}"
    return f"{text}. They cannot run here. {reason}" if (reason := _why_unusable(build, devices)) else text


def dtypes_of(kernel: str) -> tuple[str, ...]:
    """The names of those that one of our own kernels takes."""
    return _kernels[kernel, "cpu"].dtypes


def check_dtype(op: str, argument: str, dtype: np.dtype[Any], hint: str = "", *, caller: str = "") -> None:
    """`caller` is the public function, where that is not named as its kernel is."""
    lists = [each for _, each in _outside[op].values()] if op in _outside else [dtypes_of(op)]
    dtypes = dict.fromkeys(itertools.chain(*lists))
    if all(lists) and dtype.name not in dtypes:
        raise TypeError(
            f"{caller or op}: {argument} must have one of the dtypes {', '.join(dtypes)}, got {dtype}.{hint}"
        )


def computed_in(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which kernels compute with an inexact one."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def why_missing(kernel: str, platform: str, devices: Sequence[Any] = ()) -> str | None:
    """Why a kernel cannot run on these devices of a platform, and the cure. `None` if it can."""
    if kernel in _outside:
        name = kernel.removeprefix(OUTSIDE)
        if platform in _outside[kernel]:
            address, _ = _outside[kernel][platform]
            reason = _why_unusable(_builds_of_handlers.get(address, builds.Build()), devices)
            return reason and f"the {platform} kernel for {name} cannot run here. {reason}"
        how = "a source for it, built with nvcc on the PATH" if platform == "cuda" else "a source for it"
        return f"there is no {platform} kernel for {name}. Its targets need {platform!r}, from {how}."
    if platform in _failures:
        return f"jax_ops has no kernels for {platform}. {_failures[platform]}"
    reason = _why_unusable(_builds[platform], devices)
    return reason and f"jax_ops' {platform} kernels cannot run here. {reason}"


def _why_unusable(build: builds.Build, devices: Sequence[Any]) -> str | None:
    """All the devices run one module, so one without code rules the kernel out."""
    return next((reason for device in devices if (reason := builds.why_unusable(build, device))), None)


def path_of(platform: str) -> Path:
    """Finds our library for a platform. An editable install keeps it in another folder than the Python files."""
    name = f"_kernels.{platform}.so"
    for folder in sys.modules["jax_ops"].__path__:
        if (path := Path(folder, name)).is_file():
            return path.absolute()
    raise FileNotFoundError(f"jax_ops has no {name}")


def read_registry(library: ctypes.CDLL, title: str) -> Iterator[tuple[str, tuple[str, ...], int]]:
    """Yields the name, the dtypes and the handler's address of each kernel, through `xla_ffi/exports.cc`.

    It raises before the first if this jaxlib is too old for the library, which the error calls `title`.
    """
    build = builds.read(library)
    versions.check_headers(title, build.jaxlib)
    entry, text = library.jax_ops_kernel_v1, ctypes.c_char_p()
    entry.restype = ctypes.c_void_p
    for number in itertools.count():
        if (address := entry(number, ctypes.byref(text))) is None:
            return
        name, *dtypes = (text.value or b"").decode().split(" ")
        _builds_of_handlers[address] = build
        yield name, tuple(dtypes), address


def _load(platform: str) -> None:
    library = ctypes.CDLL(str(path_of(platform)))
    _builds[platform] = builds.read(library)
    for op, dtypes, address in read_registry(library, "jax_ops"):
        jax.ffi.register_ffi_target(target(op), jax.ffi.pycapsule(address), platform=PLATFORMS[platform])
        _kernels[op, platform] = Kernel(op, platform, dtypes)


_kernels: dict[tuple[str, str], Kernel] = {}
_outside: dict[str, _Handlers] = {}
_builds: dict[str, builds.Build] = {}
_builds_of_handlers: dict[int, builds.Build] = {}  # by address
_failures: dict[str, str] = {}

try:
    _load("cpu")
except FileNotFoundError as error:
    raise ImportError(
        "jax_ops has no compiled kernels here. In a checkout, run `make build` and use .venv/bin/python; "
        "after `pip install`, start Python outside the checkout."
    ) from error
except OSError as error:
    raise ImportError(
        f"jax_ops' CPU library failed to load ({error}): reinstall it from source on this machine."
    ) from error

for _name in names():
    jax.ffi.register_ffi_target_as_batch_partitionable(target(_name))

try:
    _load("cuda")
except FileNotFoundError:
    _cure = _builds["cpu"].no_cuda or "put nvcc on the PATH"
    _failures["cuda"] = f"It was built without CUDA: {_cure} and reinstall it from source."
except OSError as error:
    _failures["cuda"] = f"Its CUDA library failed to load ({error}): reinstall it from source on this machine."
