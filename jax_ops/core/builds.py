"""What a library of kernels was built with, and whether its CUDA code can run on a GPU."""

import ctypes
import functools
import re
from dataclasses import dataclass
from typing import Any

_OLDEST_CAPABILITY = (7, 0)
_OLDEST_DRIVER = (12, 1)  # the first that takes more than 4,096 bytes of parameters for a kernel
_Version = tuple[int, int]


@dataclass(frozen=True)
class Build:
    """The record that `cmake/platforms.cmake` puts in a library. What is not known is empty."""

    jaxlib: str = ""  # the one whose FFI headers were used
    compiler: str = ""  # as in "GNU 12.2.0" or "CUDA 13.0.88"
    architectures: str = ""  # as in "80-real 90"
    no_cuda: str = ""  # in a CPU library, why there is no CUDA one, and the cure


def read(library: ctypes.CDLL) -> Build:
    if not hasattr(library, "jax_ops_build_v1"):
        return Build()  # the kit of jax_ops 0.1 wrote no record
    library.jax_ops_build_v1.restype = ctypes.c_char_p
    fields = dict(line.split("=", 1) for line in library.jax_ops_build_v1().decode().splitlines())
    return Build(**{name: fields.get(name, "") for name in Build.__dataclass_fields__})


def why_unusable(build: Build, device: Any) -> str | None:
    """Why a CUDA library cannot run on a JAX device, and the cure. `None` if it can, and whenever that is in doubt."""
    capability = _version(str(getattr(device, "compute_capability", "")))
    return None if capability is None else _why_unusable(build, device.device_kind, capability)


@functools.cache
def _why_unusable(build: Build, kind: str, capability: _Version) -> str | None:
    toolkit = _version(build.compiler)
    if toolkit is None or (code := _code_for(capability, build.architectures)) is None:
        return None
    gpu = f"The {kind} has compute capability {_dotted(capability)}"
    rebuild = f"rebuild from source with CUDAARCHS={capability[0]}{capability[1]}"
    if capability < _OLDEST_CAPABILITY:
        return f"{gpu}, and the kernels need {_dotted(_OLDEST_CAPABILITY)}: use a newer GPU."
    if not code:
        with_toolkit = " and the nvcc of CUDA 12" if capability < (7, 5) and toolkit >= (13, 0) else ""
        return f"{gpu}, and the build is for architectures {build.architectures}: {rebuild}{with_toolkit}."

    if (driver := _driver_version()) is None:
        return None
    runs = f"The NVIDIA driver runs CUDA {_dotted(driver)}"
    if driver < _OLDEST_DRIVER:
        needed = max(_OLDEST_DRIVER, (toolkit[0], 0))
        return f"{runs}, and the kernels need {_dotted(needed)}: update the driver."
    cure = f"update the driver, or {rebuild} and the nvcc of CUDA {_dotted(driver)}."
    if driver[0] < toolkit[0]:
        return f"{runs}, and the build is from CUDA {_dotted(toolkit)}: {cure}"
    # A driver runs the machine code of any toolkit of its major version, but no PTX that is newer than itself.
    if driver < toolkit and code == {"ptx"}:
        return f"{runs}, and for the {kind} the build has only the PTX of CUDA {_dotted(toolkit)}: {cure}"
    return None


def _code_for(capability: _Version, architectures: str) -> set[str] | None:
    """Which of "machine" and "ptx" a GPU can use. `None` if the list is not of numbers, as with `native`."""
    code = set()
    for entry in architectures.split(" "):
        if not (parts := re.fullmatch(r"(\d+)(\d)([af]?)(-real|-virtual)?", entry)):
            return None
        built, features, only = (int(parts[1]), int(parts[2])), parts[3], parts[4]
        # Code with "a" is for that architecture alone, and code with "f" for its family.
        if built > capability or (features == "a" and built != capability):
            continue
        same_major = built[0] == capability[0]
        if only != "-virtual" and same_major:
            code.add("machine")
        if only != "-real" and (same_major or not features):
            code.add("ptx")
    return code


def _driver_version() -> _Version | None:
    """The newest CUDA that the driver runs. JAX has loaded the driver by now, and this call touches no device."""
    number = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except (OSError, AttributeError):
        return None
    return None if failed or number.value <= 0 else (number.value // 1000, number.value % 1000 // 10)


def _version(text: str) -> _Version | None:
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else None


def _dotted(version: _Version) -> str:
    return f"{version[0]}.{version[1]}"
