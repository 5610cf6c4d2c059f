"""Exporting, saving, loading and running a program."""

import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ops.core import compat, library
from jax_ops.core.checks import Checks
from jax_ops.programs import derivatives, file, format_1, statics, tracing, trees
from jax_ops.programs.modules import Derivative, Modules

_export, _run = Checks("export_program"), Checks("run_program")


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


def export_program(
    fn: Callable[..., Any], *example_args: Any, platforms: Sequence[str] = ("cpu", "cuda"), order: int = 2
) -> Program:
    """Traces a function into a `Program`, which can be saved and then run without its source.

    Args:
        fn: Takes and returns pytrees of arrays. Arrays that it closes over, such as weights, are stored with it.
        *example_args: Pytrees of arrays, numbers or `jax.ShapeDtypeStruct`s. Shapes, dtypes and static fields are
            kept. A size from `jax.export.symbolic_shape`, such as the batch's, may differ from call to call.
        platforms: JAX's names, such as `"cpu"`, `"cuda"`, `"rocm"` and `"tpu"`. Exporting needs none of their devices.
            Each op is stored as `options(implementation=)` chooses: by default, a kernel for the first two.
        order: The highest order of derivative to store, in every mix of modes. A lower one exports faster.

    Returns:
        A `Program`. Write it to a file with its `save`.

    Examples:
        >>> batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 1"), jnp.float32)
        >>> program = jo.export_program(lambda x: jo.row_conv(x, jnp.ones((2, 1))), batch)
        >>> jax.grad(lambda x: jo.run_program(program, x).sum())(jnp.ones((1, 4, 1))).ravel()
        Array([1., 2., 2., 2.], dtype=float32)
    """
    if not callable(fn):
        _export.fail(TypeError, "fn", "be callable", type(fn).__name__)
    names = [platforms] if isinstance(platforms, str) else list(dict.fromkeys(platforms))
    for name in names or [""]:
        if not _is_platform(name):
            hint = "A GPU's platform is 'cuda' or 'rocm'." * (name == "gpu")
            _export.fail(ValueError, "each of platforms", "be a name such as 'cpu', 'cuda' or 'tpu'", repr(name), hint)
    order = _export.integer("order", order, minimum=0, limit=8)
    examples = {path: _shape_of(path, x) for path, x in trees.leaves_by_path("export_program", example_args).items()}
    header: dict[str, Any] = {"name": getattr(fn, "__name__", "function"), "jax": jax.__version__, "classes": {}}
    if isinstance(fn, Program) and fn._header["classes"] is None:  # the examples say what format 1 did not store
        fn = replace(fn, _header=fn._header | {"classes": {"arguments": statics.record(example_args), "results": []}})

    def unwrapped(*leaves: Array) -> list[Array]:
        header["arguments"] = [[path, _key_kind(x)] for path, x in zip(examples, leaves, strict=True)]
        return [*map(_key_data, leaves)]

    def flat(*leaves: Array) -> list[Array]:
        wrapped = (_as_key(x, key) for x, (_, key) in zip(leaves, header["arguments"], strict=True))
        result = fn(*jax.tree.unflatten(jax.tree.structure(example_args), wrapped))
        found = [jnp.asarray(x) for x in trees.leaves_by_path("export_program", result).values()]
        header.update(results=trees.describe(result), result_keys=[*map(_key_kind, found)])
        header["classes"].update(arguments=statics.record(example_args), results=statics.record(result))
        return [*map(_key_data, found)]

    with compat.at_top_level():  # or the program would need as many devices as the caller's mesh has
        shapes = jax.eval_shape(unwrapped, *examples.values())
        function, weights = _hoist(jax.make_jaxpr(flat)(*shapes))
        operands = [ShapeDtypeStruct(x.shape, x.dtype) for x in (*weights, *shapes)]
        modules = tracing.export(function, operands, len(weights), names, order)
    header["kernels"] = sorted({op for module in modules.code.values() for op in library.named_in(module.code)})
    return Program(header, modules, weights)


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
    if (function := modules.find(Derivative())) is None or not all(map(_is_platform, modules.platforms)):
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
            jax.eval_shape(partial(_as_key, kind=kind), ShapeDtypeStruct(x.shape, x.dtype))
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
    result = trees.build(program._header["results"], (_as_key(x, key) for x, key in results))
    return result if like is None else trees.shaped_like(result, like)


def _is_platform(name: Any) -> bool:
    """A plugin can bring any name. XLA's spellings of the usual ones, such as "CUDA", would never match a device."""
    usual = ("cpu", "cuda", "rocm", "tpu")
    return isinstance(name, str) and name.isidentifier() and (name in usual or name.lower() not in (*usual, "gpu"))


def _shape_of(path: trees.Path, x: Any) -> ShapeDtypeStruct:
    if isinstance(x, ShapeDtypeStruct):
        return ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
    kind = jax.typeof(_export.operand(f"example_{trees.name_of(path)}", x))
    return ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def _hoist(traced: Any) -> tuple[Callable[..., list[Array]], list[np.ndarray[Any, Any]]]:
    """Makes leading arguments of the arrays that a function closed over, so that its derivatives share one copy."""
    # Here, since it would add 30 ms to `import jax_ops`.
    from jax.extend.core import ClosedJaxpr, jaxpr_as_fun  # type: ignore[attr-defined, unused-ignore]

    while len(traced.eqns) == 1 and "jaxpr" in (call := traced.eqns[0]).params and call.primitive.name == "jit":
        if traced.consts or call.invars != traced.jaxpr.invars or call.outvars != traced.jaxpr.outvars:
            break
        traced = call.params["jaxpr"]
    if any(isinstance(x, jax.core.Tracer) for x in traced.consts):
        raise TypeError("export_program: fn closes over a traced value. Pass that as an argument.")
    if any(x.aval.sharding.mesh.explicit_axes for x in traced.jaxpr.constvars):
        raise TypeError("export_program: fn closes over arrays on a mesh. Fetch them first, with jax.device_get.")
    keys = [*map(_key_kind, traced.consts)]

    def function(*operands: Array) -> list[Array]:
        weights = [_as_key(x, key) for x, key in zip(operands, keys, strict=False)]
        return list(jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, weights))(*operands[len(keys) :]))

    return function, [np.array(_key_data(x)) for x in traced.consts]


def _fitted(path: trees.Path, value: Any, like: Any, key: str | None) -> Array:
    name = trees.name_of(path)
    x = _run.operand(name, value)
    if type(x) in (bool, int, float, complex) or getattr(x, "weak_type", False):
        with jax.numpy_dtype_promotion("standard"):
            x = jnp.asarray(x, like.dtype if jnp.result_type(x, like.dtype) == like.dtype else None)
    kind, x = _key_kind(x := jnp.asarray(x)), _key_data(x)
    if kind != key or x.dtype != like.dtype:
        _run.fail(TypeError, name, f"be {_form(like, key)}", _form(x, kind))
    if x.ndim != like.ndim or any(isinstance(n, int) and n != m for n, m in zip(like.shape, x.shape, strict=True)):
        _run.fail(ValueError, name, f"be {_form(like, key)}", _form(x, kind))
    return x


def _form(x: Any, key: str | None) -> str:
    name, shape = (x.dtype, x.shape) if key is None else (f"key<{key}>", x.shape[:-1])
    return f"{name}[{', '.join(map(str, shape))}]"


# Random keys cross a program's boundary as their data.


def _key_kind(x: Any) -> str | None:
    return str(jax.random.key_impl(x)) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else None


def _key_data(x: Array) -> Array:
    return x if _key_kind(x) is None else jax.random.key_data(x)


def _as_key(x: Array, kind: str | None) -> Array:
    return x if kind is None else jax.random.wrap_key_data(x, impl=kind)
