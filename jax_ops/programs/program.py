"""A program, and how it is saved, loaded and run."""

import io
import os
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ops.core import compat, library
from jax_ops.core.checks import Checks
from jax_ops.programs import derivatives, file, format_1, statics, trees
from jax_ops.programs.keys import as_key, key_data, key_kind
from jax_ops.programs.modules import Derivative, Modules

_run = Checks("run_program")


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A traced function, with its derivatives and the arrays that it closed over.

    It comes from `export_program` or `load_program`. Calling it is `run_program`, and printing it lists its arguments.
    It can be pickled and copied.
    """

    _header: dict[str, Any]
    _modules: Modules
    _weights: list[np.ndarray[Any, Any]]

    @property
    def platforms(self) -> tuple[str, ...]:
        """Those that it runs on."""
        return self._modules.platforms

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file. If that fails, a file that was at `path` is left as it was. A pipe is written into."""
        file.write(Path(path), self._packed())

    def _packed(self) -> list[bytes]:
        if replaced := [name.split(".")[1] for name in self._header["kernels"] if library.is_replacement(name)]:
            raise ValueError(
                f"Program.save: the kernel of {replaced[0]} was replaced in this process, so no other could find it. "
                "Restart Python, and define it once."
            )
        blobs = [*(module.code for module in self._modules.code.values()), *(x.tobytes() for x in self._weights)]
        return file.pack(self._header | self._modules.to_header(), blobs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (b"".join(self._packed()),)

    def __copy__(self) -> "Program":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        return self  # it never changes

    def __call__(self, *args: Any, like: Any = None) -> Any:
        return run_program(self, *args, like=like)

    def __repr__(self) -> str:
        listed = ", ".join(f"{trees.name_of(path)}: {_form(x, key)}" for path, (x, key) in self._arguments.items())
        return f"<Program {self._header['name']}({listed}) for {', '.join(self.platforms)}>"

    def _classes(self, side: str) -> list[Any] | None:
        """The classes in the arguments or in the results. A program from format 1 does not know them."""
        return None if self._header["classes"] is None else list(self._header["classes"][side])

    @cached_property
    def _arguments(self) -> dict[trees.Path, tuple[Any, str | None]]:
        """The shape of each, and the kind of random key that it is the data of, if any."""
        shapes = self._modules.inputs[len(self._weights) :]
        return {tuple(path): (x, key) for (path, key), x in zip(self._header["arguments"], shapes, strict=True)}

    @cached_property
    def _weights_on_device(self) -> list[Array]:
        with compat.at_top_level():
            return [jnp.asarray(x) for x in self._weights]


def load_program(path: str | os.PathLike[str]) -> Program:
    """Reads a file that `Program.save` wrote. A program is code: load it only from a source that you trust.

    Raises:
        ValueError: If the file is not a program, is damaged, or needs a newer jax_ops or JAX.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jo.export_program(jnp.sin, jnp.ones(3)).save(f"{folder}/sin.jaxops")
        ...     jo.load_program(f"{folder}/sin.jaxops")
        <Program sin(args[0]: float32[3]) for cpu, cuda>
    """
    with Path(path).open("rb") as source:
        return _load(source, Path(path))


def _unpickle(data: bytes) -> Program:
    """Pickles name this function, so it keeps its name and its module."""
    return _load(io.BytesIO(data), "the pickled program")


def _load(source: BinaryIO, path: Path | str) -> Program:
    version, header, blobs = file.read(source, path)
    try:
        if version == 1:
            header, blobs = format_1.migrate(header, blobs)
        modules = Modules.from_header(header, blobs)
        stored = zip(modules.inputs[: modules.weights], blobs[len(modules.code) :], strict=True)
        program = Program(header, modules, [np.frombuffer(blob, x.dtype).reshape(x.shape) for x, blob in stored])
        missing = sorted(set(header["kernels"]) - set(library.names()))
        outside = [name.removeprefix(library.OUTSIDE) for name in missing if name.startswith(library.OUTSIDE)]
        if not missing:
            _read_through(program)
    except Exception as error:  # JAX's reader has no exception of its own
        versions = f"It was written with JAX {header.get('jax')}, and this is {jax.__version__}"
        file.refuse(path, f"cannot be read ({error!r}). {versions}; a newer JAX or jax_ops may be needed.")
    if outside:
        file.refuse(path, f"calls ops from define_op: {', '.join(outside)}. First import the code that defines them.")
    if missing:
        file.refuse(path, f"calls kernels that this jax_ops lacks: {', '.join(missing)}. Upgrade jax_ops.")
    return program


def _read_through(program: Program) -> None:
    """Raises now what a first call would, where the header and the function do not fit each other or this JAX."""
    modules, header = program._modules, program._header
    if (function := modules.find(Derivative())) is None or not all(map(is_platform, modules.platforms)):
        raise ValueError("it has no function for a known platform")
    function.check(modules.inputs, modules.outputs, len(modules.platforms))
    repr(program)  # reads the arguments
    if len(program._weights) + len(program._arguments) != len(modules.inputs):
        raise ValueError("two arguments have one path")
    for side in ("arguments", "results"):
        statics.check_like(None, program._classes(side))
    results = list(zip(modules.outputs, header["result_keys"], strict=True))
    for x, kind in (*program._arguments.values(), *results):
        if kind is not None:
            jax.eval_shape(partial(as_key, kind=kind), ShapeDtypeStruct(x.shape, x.dtype))
    trees.build(header["results"], iter(results))


def run_program(program: Program, *args: Any, like: Any = None) -> Any:
    """Calls a program, eagerly or under `jit`, `vmap`, `grad` and `jvp`.

    `vmap` loops over it. For speed, export it with a symbolic batch size instead.

    Args:
        program: From `export_program` or `load_program`.
        *args: Pytrees with the keys, shapes, dtypes and static fields of the examples. A dict of its arrays may stand
            for a class, by field name.
        like: A pytree with the result's keys, whose classes the result then has.

    Returns:
        What the function returned. Without `like`, classes that are not of jax_ops come back as dicts, and named tuples
        as new classes with the same fields.

    Examples:
        >>> program = jo.export_program(lambda x: {"cube": x**3}, 1.0)
        >>> float(jax.grad(lambda x: jo.run_program(program, x)["cube"])(2.0))
        12.0
    """
    if not isinstance(program, Program):
        _run.fail(TypeError, "program", "be a Program", type(program).__name__, "For a file, call load_program first.")
    modules, expected, given = program._modules, program._arguments, trees.leaves_by_path("run_program", args)
    for x in (*modules.inputs, *modules.outputs):
        if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
            raise TypeError(f"run_program: the program has {x.dtype} arrays, so it needs jax_enable_x64.")
    if given.keys() != expected.keys():
        sides = {"missing": expected.keys() - given.keys(), "unexpected": given.keys() - expected.keys()}
        listed = [
            f"{side} {', '.join(sorted(map(trees.name_of, paths))[:8])}" for side, paths in sides.items() if paths
        ]
        raise TypeError(f"run_program: the arguments do not have the examples' structure: {'; '.join(listed)}.")
    statics.check_arguments(args, program._classes("arguments"))
    statics.check_like(like, program._classes("results"))

    operands = [*program._weights_on_device, *(_fitted(path, given[path], *form) for path, form in expected.items())]
    try:
        modules.types(operands)
    except ValueError as error:
        came = ", ".join(str(x.shape) for x in operands[modules.weights :])
        raise ValueError(f"run_program: the shapes {came} give no valid symbolic sizes for {program}.") from error
    results = zip(derivatives.run(modules, operands), program._header["result_keys"], strict=True)
    result = trees.build(program._header["results"], (as_key(x, key) for x, key in results))
    return result if like is None else trees.shaped_like(result, like)


def is_platform(name: Any) -> bool:
    """A plugin can bring any name. XLA's spellings of the usual ones, such as "CUDA", would never match a device."""
    usual = ("cpu", "cuda", "rocm", "tpu")
    return isinstance(name, str) and name.isidentifier() and (name in usual or name.lower() not in (*usual, "gpu"))


def _fitted(path: trees.Path, value: Any, like: Any, key: str | None) -> Array:
    name = trees.name_of(path)
    x = _run.operand(name, value)
    if type(x) in (bool, int, float, complex) or getattr(x, "weak_type", False):
        with jax.numpy_dtype_promotion("standard"):
            x = jnp.asarray(x, like.dtype if jnp.result_type(x, like.dtype) == like.dtype else None)
    kind, x = key_kind(x := jnp.asarray(x)), key_data(x)
    if kind != key or x.dtype != like.dtype:
        _run.fail(TypeError, name, f"be {_form(like, key)}", _form(x, kind))
    if x.ndim != like.ndim or any(isinstance(n, int) and n != m for n, m in zip(like.shape, x.shape, strict=True)):
        _run.fail(ValueError, name, f"be {_form(like, key)}", _form(x, kind))
    return x


def _form(x: Any, key: str | None) -> str:
    name, shape = (x.dtype, x.shape) if key is None else (f"key<{key}>", x.shape[:-1])
    return f"{name}[{', '.join(map(str, shape))}]"
