"""Tracing a function into a program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ops.core import compat, library
from jax_ops.core.checks import Checks
from jax_ops.programs import statics, tracing, trees
from jax_ops.programs.keys import as_key, key_data, key_kind
from jax_ops.programs.program import Program, is_platform

_check = Checks("export_program")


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
        _check.fail(TypeError, "fn", "be callable", type(fn).__name__)
    names = [platforms] if isinstance(platforms, str) else list(dict.fromkeys(platforms))
    for name in names or [""]:
        if not is_platform(name):
            hint = "A GPU's platform is 'cuda' or 'rocm'." * (name == "gpu")
            _check.fail(ValueError, "each of platforms", "be a name such as 'cpu', 'cuda' or 'tpu'", repr(name), hint)
    order = _check.integer("order", order, minimum=0, limit=8)
    examples = {path: _shape_of(path, x) for path, x in trees.leaves_by_path("export_program", example_args).items()}
    header: dict[str, Any] = {"name": getattr(fn, "__name__", "function"), "jax": jax.__version__, "classes": {}}
    if isinstance(fn, Program) and fn._header["classes"] is None:  # the examples say what format 1 did not store
        fn = replace(fn, _header=fn._header | {"classes": {"arguments": statics.record(example_args), "results": []}})

    def unwrapped(*leaves: Array) -> list[Array]:
        header["arguments"] = [[path, key_kind(x)] for path, x in zip(examples, leaves, strict=True)]
        return [*map(key_data, leaves)]

    def flat(*leaves: Array) -> list[Array]:
        wrapped = (as_key(x, key) for x, (_, key) in zip(leaves, header["arguments"], strict=True))
        result = fn(*jax.tree.unflatten(jax.tree.structure(example_args), wrapped))
        found = [jnp.asarray(x) for x in trees.leaves_by_path("export_program", result).values()]
        header.update(results=trees.describe(result), result_keys=[*map(key_kind, found)])
        header["classes"].update(arguments=statics.record(example_args), results=statics.record(result))
        return [*map(key_data, found)]

    with compat.at_top_level():  # or the program would need as many devices as the caller's mesh has
        shapes = jax.eval_shape(unwrapped, *examples.values())
        function, weights = _hoist(jax.make_jaxpr(flat)(*shapes))
        operands = [ShapeDtypeStruct(x.shape, x.dtype) for x in (*weights, *shapes)]
        modules = tracing.export(function, operands, len(weights), names, order)
    header["kernels"] = sorted({op for module in modules.code.values() for op in library.named_in(module.code)})
    return Program(header, modules, weights)


def _shape_of(path: trees.Path, x: Any) -> ShapeDtypeStruct:
    if isinstance(x, ShapeDtypeStruct):
        return ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
    kind = jax.typeof(_check.operand(f"example_{trees.name_of(path)}", x))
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
    keys = [*map(key_kind, traced.consts)]

    def function(*operands: Array) -> list[Array]:
        weights = [as_key(x, key) for x, key in zip(operands, keys, strict=False)]
        return list(jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, weights))(*operands[len(keys) :]))

    return function, [np.array(key_data(x)) for x in traced.consts]
