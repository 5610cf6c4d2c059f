"""Calls a StableHLO portable artifact from JAX, without `jax.export`'s wrapper, whose format expires in six months.

The artifact's `main` takes the platform's index if it has several platforms, a token for each ordered effect, and the
inputs that it uses. It returns the tokens and the outputs.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.interpreters import mlir
from jaxlib.mlir.dialects import func

from jax_ops.core import compat, library
from jax_ops.core.sharding.lowering import splitting_merged_calls
from jax_ops.programs import zeros
from jax_ops.programs.zeros import hlo, ir

# The names of JAX's own kernels, among the strings of MLIR bytecode. Each of those ends with a zero.
_JAX_KERNELS = {
    "cpu": re.compile(rb"(?<=\0)(?:lapack|cpu)_\w+_ffi(?=\0)"),
    "cuda": re.compile(rb"(?<=\0)cu(?:solver|sparse)?_\w+_ffi(?=\0)"),
}


@dataclass(frozen=True, eq=False)
class Module:
    code: bytes = field(repr=False)
    kept: tuple[int, ...] = field(repr=False)  # the inputs that it uses

    def parse(self) -> Any:
        """Parses the artifact into the current MLIR context."""
        from jax.extend.mlir import deserialize_portable_artifact  # here, since it would add 30 ms to `import jax_ops`

        return deserialize_portable_artifact(self.code)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with mlir.make_ir_context(), ir.Location.unknown():
            yield self.parse()

    def flow(self, inputs: Sequence[zeros.State]) -> list[zeros.State]:
        with self.opened() as module:
            return zeros.flow(module, [inputs[i] for i in self.kept])

    def check(self, inputs: Sequence[ShapeDtypeStruct], outputs: Sequence[ShapeDtypeStruct], platforms: int) -> None:
        """Raises unless this JAX reads the module, and it takes and gives such arrays."""

        def form(x: ShapeDtypeStruct) -> Any:
            sizes = [n if isinstance(n, int) else ir.ShapedType.get_dynamic_size() for n in x.shape]
            return ir.RankedTensorType.get(sizes, mlir.dtype_to_ir_type(x.dtype))

        with self.opened() as module:
            main = ir.SymbolTable(module.operation)["main"].type
            takes, gives = ([x for x in side if x != hlo.TokenType.get()] for side in (main.inputs, main.results))
            if takes[platforms > 1 :] != [form(inputs[i]) for i in self.kept] or gives != [*map(form, outputs)]:
                raise ValueError("the weights, arguments and results are not those of the function")

    def call(
        self,
        inputs: Sequence[Array],
        states: Sequence[zeros.State],
        outputs: Sequence[ShapeDtypeStruct],
        platforms: Sequence[str],
    ) -> list[Array]:
        """Only while lowering: the primitive has no other rules."""
        branches = {name: partial(np.int32, i) for i, name in enumerate(platforms)}
        index = jax.lax.platform_dependent(**branches) if len(platforms) > 1 else np.int32(0)
        types = tuple((x.shape, x.dtype) for x in outputs)
        return list(
            _call.bind(*inputs, index, module=self, states=tuple(states), types=types, several=len(branches) > 1)
        )

    def prepare(self, platform: str, devices: Sequence[Any]) -> None:
        """Makes sure that the kernels which it calls are there."""
        for kernel in library.named_in(self.code) if platform in library.PLATFORMS else ():
            if missing := library.why_missing(kernel, platform, devices):
                raise RuntimeError(f"run_program: {missing} Or export the program with implementation='xla'.")
        targets = (
            [name.decode() for name in _JAX_KERNELS[platform].findall(self.code)] if platform in _JAX_KERNELS else []
        )
        if dropped := [target for target in targets if not _is_registered(target, platform)]:
            raise NotImplementedError(
                f"run_program: the program calls {', '.join(dropped)}, which the JAX that wrote it had for {platform} "
                f"and JAX {jax.__version__} has not. Run it with that JAX, or export the function again."
            )
        if any(target.startswith("lapack") for target in targets):
            _load_lapack()


@cache
def _is_registered(target: str, platform: str) -> bool:
    """XLA looks a handler up when it compiles. The call is never run."""
    call = jax.jit(jax.ffi.ffi_call(target, ShapeDtypeStruct((), np.float32)))
    try:
        with compat.at_top_level(), jax.default_device(jax.local_devices(backend=platform)[0]):
            call.lower().compile()
    except RuntimeError as error:  # a handler that is there may object to its operands
        return not re.search("No FFI handler registered|No registered implementation", str(error))
    return True


@cache
def _load_lapack() -> None:
    """JAX loads LAPACK when it first lowers a call to it."""
    with compat.at_top_level():
        jax.jit(jax.lax.linalg.cholesky).trace(ShapeDtypeStruct((2, 2), np.float32)).lower(lowering_platforms=("cpu",))


def _abstract_eval(*avals: Any, types: Sequence[Any], **_: Any) -> list[Any]:
    return [compat.result_aval(avals, shape, dtype, []) for shape, dtype in types]


def _lower(ctx: Any, *values: Any, module: Module, states: Sequence[zeros.State], several: bool, **_: Any) -> Any:
    context = ctx.module_context
    with context.module.context:
        parsed = module.parse()
        if any(states[i].zero for i in module.kept):
            zeros.remove(parsed, [states[i] for i in module.kept])
    attributes, axes = parsed.operation.attributes, context.axis_context
    needed = attributes["mhlo.num_partitions"].value
    present = axes.mesh.size if isinstance(axes, mlir.SPMDAxisContext) else axes.num_devices
    if needed not in (1, present):
        raise ValueError(
            f"run_program: the function names a mesh of {needed} devices, and the call has {present}. "
            "Put the arguments on such a mesh."
        )
    if attributes["jax.uses_shape_polymorphism"].value:
        context.shape_poly_state.uses_dim_vars = True  # JAX then fills in the sizes and the platform
    main = ir.SymbolTable(parsed.operation)["main"].type
    with splitting_merged_calls(ctx) if needed == 1 else nullcontext():
        name = mlir.merge_mlir_modules(context.module, "run_program", parsed, dst_symtab=context.symbol_table)

    def converted(x: Any, kind: Any) -> Any:
        return x if x.type == kind else hlo.convert(kind, x)

    token, given = hlo.TokenType.get(), iter([*[values[-1]] * several, *(values[i] for i in module.kept)])
    operands = [hlo.create_token() if kind == token else converted(next(given), kind) for kind in main.inputs]
    results = [
        x for x in func.CallOp(main.results, ir.FlatSymbolRefAttr.get(name), operands).results if x.type != token
    ]
    kinds = (mlir.aval_to_ir_type(context, aval) for aval in ctx.avals_out)
    return [converted(x, kind) for x, kind in zip(results, kinds, strict=True)]


_call = compat.new_primitive("jax_ops_call_module")
_call.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_call, _lower)
