"""Building and loading libraries of kernels."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from jax_ops.core import library

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Handler:
    """A compiled kernel for one platform."""

    address: int
    platform: str
    dtypes: tuple[str, ...]


class Kernels(dict[str, dict[str, Handler]]):
    """For each kernel's name, its handler on each platform."""

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"There is no kernel {name!r}. jo::Registry() declares {', '.join(map(repr, self))}.")


def _installed(folder: str) -> str:
    """The build puts these beside the compiled libraries, which in an editable install is not beside this file."""
    return str(library.path_of("cpu").with_name(folder))


def include_dir() -> str:
    """The folder that holds `jax_ops.h`, and the version of XLA's FFI headers that jax_ops was built with."""
    return _installed("include")


def cmake_dir() -> str:
    """The folder of the CMake package, for `-Djax_ops_DIR=`. scikit-build-core finds it without being told."""
    return _installed("cmake")


def load(name: str, folders: AnyPath | Iterable[AnyPath]) -> Kernels:
    """Opens the libraries that CMake's `jax_ops_add_library(name ...)` made.

    Args:
        name: That of the library. The files are `{name}_cpu.so` and `{name}_cuda.so`, and one may be missing.
        folders: Where to look. In a package's `__init__.py`, pass `__path__`.

    Returns:
        For each kernel's name, the `targets` that `define_op` takes.

    Raises:
        ImportError: If they were built with the headers of a later jaxlib than this one.
    """
    places = [Path(folder) for folder in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
    found = {p: path for p in library.PLATFORMS for at in places[::-1] if (path := at / f"{name}_{p}.so").is_file()}
    if not found:
        raise FileNotFoundError(f"load: there is no {name}_cpu.so or {name}_cuda.so in {', '.join(map(str, places))}.")
    return _open(found)


def _open(paths: dict[str, Path]) -> Kernels:
    kernels = Kernels()
    for platform, path in paths.items():
        opened = ctypes.CDLL(str(path.resolve()))
        if not hasattr(opened, "jax_ops_kernel_v1"):
            raise ValueError(f"load: {path} was not made by jax_ops_add_library.")
        for name, dtypes, address in library.read_registry(opened, str(path)):
            if platform in kernels.setdefault(name, {}):
                raise ValueError(f"load: {path} declares {name} twice. List all its dtypes in one Declare.")
            kernels[name][platform] = Handler(address, platform, dtypes)
    return kernels


def build(
    *sources: AnyPath, cpu: Sequence[AnyPath] = (), cuda: Sequence[AnyPath] = (), folder: AnyPath | None = None
) -> Kernels:
    """Compiles kernels and loads them, for a script or a notebook. It needs CMake and a C++17 compiler.

    It reports its progress on stderr. Later calls rebuild only what changed. CUDA is compiled wherever there is `nvcc`.

    Args:
        *sources: Files that are compiled twice: as C++ for the CPU, and as CUDA.
        cpu: Files for the CPU alone.
        cuda: Files for CUDA alone.
        folder: For the build's files. The default is `build/` and the first file's stem, beside that file.

    Returns:
        For each kernel's name, the `targets` that `define_op` takes.

    Raises:
        RuntimeError: With the compiler's messages.
    """
    import fcntl

    given = {"SOURCES": sources, "CPU": cpu, "CUDA": cuda}
    groups = {
        key: [Path(x).resolve() for x in ([xs] if isinstance(xs, str | os.PathLike) else xs)]
        for key, xs in given.items()
    }
    files = [path for paths in groups.values() for path in paths]
    if not files:
        raise TypeError("build: pass at least one source file.")
    for path in files:
        if not path.is_file():
            raise FileNotFoundError(f"build: there is no file {path}.")
    for path in (*groups["SOURCES"], *groups["CPU"]):
        if path.suffix == ".cu":
            raise ValueError(
                f"build: {path.name} would be compiled for the CPU too. Rename it to .cc, or pass it in cuda=."
            )
    root = files[0].parent / "build" / files[0].stem if folder is None else Path(folder).resolve()
    root.mkdir(parents=True, exist_ok=True)
    listed = " ".join(" ".join([key, *(f"[==[{path}]==]" for path in paths)]) for key, paths in groups.items())
    with (root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _compile(root / "cmake", listed)
        made = {p: path for p in library.PLATFORMS if (path := root / "cmake" / "out" / f"kernels_{p}.so").is_file()}
        if not made:
            reason = (root / "cmake" / "out" / "no_cuda").read_text()
            raise RuntimeError(f"build: all the files are for CUDA, but {reason}.")
        return _open({platform: _named_by_content(path, root) for platform, path in made.items()})


def _compile(project: Path, listed: str) -> None:
    # pip puts its cmake and ninja beside the interpreter, which a notebook's PATH may lack.
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])}
    cmake = shutil.which("cmake", path=environment["PATH"])
    if cmake is None:
        raise RuntimeError("build: CMake was not found. Run: pip install cmake")

    def run(*arguments: str) -> None:
        lines = []
        with subprocess.Popen(
            [cmake, *arguments],
            cwd=project,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            for line in process.stdout or ():
                lines.append(line)
                if step := re.match(r"\[ *([\d%/]+)\] Building (\w+) object .*/(.+)\.o$", line):
                    _report(f"compiling {step[3]} for {'CUDA' if step[2] == 'CUDA' else 'the CPU'} ({step[1]})")
        if process.returncode:
            raise RuntimeError(f"build: compiling failed.\n{''.join(lines)}")

    # Whatever the configuration depends on is in the text, so that a change starts it afresh.
    settings = [shutil.which("nvcc", path=environment["PATH"])]
    names = ("CXX", "CUDACXX", "CUDAHOSTCXX", "CUDAARCHS", "CMAKE_CUDA_ARCHITECTURES", "CMAKE_ARGS")
    settings += [os.environ.get(name) for name in names]
    text = (
        f"# {settings}\ncmake_minimum_required(VERSION 3.24)\nproject(kernels LANGUAGES CXX)\n"
        f"find_package(jax_ops REQUIRED PATHS [==[{cmake_dir()}]==] NO_DEFAULT_PATH)\n"
        f"jax_ops_add_library(kernels {listed})\n"
        'file(WRITE "${CMAKE_BINARY_DIR}/no_cuda" "${jax_ops_no_cuda}")\n'
    )
    configured = project / "configured"
    if not configured.is_file() or configured.read_text() != text:
        shutil.rmtree(project, ignore_errors=True)
        project.mkdir()
        (project / "CMakeLists.txt").write_text(text)
        _report("configuring; the first build takes about a minute")
        run("-S.", "-Bout", "-DCMAKE_BUILD_TYPE=Release", *os.environ.get("CMAKE_ARGS", "").split())
        configured.write_text(text)
    run("--build", "out", "--parallel", str(min(os.cpu_count() or 1, 8)))


def _report(progress: str) -> None:
    print(f"build: {progress}", file=sys.stderr, flush=True)


def _named_by_content(path: Path, folder: Path) -> Path:
    """A process opens a path only once, so each version gets a copy of its own."""
    copy = folder / f"{path.stem}-{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}.so"
    if not copy.is_file():
        for old in folder.glob(f"{path.stem}-*.so"):
            old.unlink()  # those that have it open keep it
        Path(shutil.copy(path, folder / "partial")).replace(copy)
    return copy
