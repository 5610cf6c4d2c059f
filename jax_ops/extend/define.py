"""The public face of the primitive factory. It checks what the user's rules take and give, and adds nothing else."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_ops.core import library
from jax_ops.core.checks import Checks
from jax_ops.core.plain import for_each_item
from jax_ops.core.primitive import Op
from jax_ops.extend.attributes import Attributes
from jax_ops.extend.libraries import Handler
from jax_ops.extend.rules import Rules, batches_of, cores_of

_check = Checks("define_op")
_SCRATCH, _CUBLAS_WORKSPACE = 1, 2  # bits of the attribute `lent`, as in xla_ffi/call.h


def define_op(
    name: str,
    targets: Mapping[str, Any],
    *,
    core_ranks: Sequence[int],
    out_shapes: Callable[..., Any],
    workspace: Callable[..., int] | None = None,
    plain: Callable[..., Any] | None = None,
    jvp: Callable[..., Any] | None = None,
    transpose: Callable[..., Any] | None = None,
    vjp: Callable[..., Any] | None = None,
    cublas_workspace: int = 4 * 2**20,
    replace: bool = False,
) -> Callable[..., Any]:
    """Makes compiled kernels an operation that works under `jit`, `vmap`, sharding, export and differentiation.

    Each function below, `out_shapes` included, also gets the call's attributes as keywords. Where it takes or gives
    results, they are one array or a tuple, as from `out_shapes`.

    Args:
        name: An identifier. Saved programs know the op by it.
        targets: `{"cpu": handler, "cuda": handler}` from `build` or `load`. One may be missing.
        core_ranks: Each operand's rank without batch axes. Axes before those are batch axes, and broadcast.
        out_shapes: `(*operands) -> results`, where each is a `jax.ShapeDtypeStruct` without batch axes.
        workspace: `(*operands) -> bytes` of scratch for each batch item, with operands as above.
        plain: `(*operands) -> results` in `jax.numpy`, for one batch item. It runs where there is no kernel, as on a
            TPU, and under `options(implementation="xla")`. Derivatives still come from the rules below.
        jvp: `(operands, tangents) -> the results' tangents`. It gives both modes, if the tangents pass only through
            linear `jax.numpy` functions and ops that have a `transpose`.
        transpose: `(operands, cotangents) -> one entry for each operand`, for an op that is linear in some of them.
            Each operand that comes as a `Linear` needs its cotangent, and the others get `None`.
        vjp: `(operands, cotangents) -> one cotangent for each operand`, with `None` for zero. It gives reverse mode.
        cublas_workspace: Bytes of temporary GPU memory that `cublas_handle()` works in. 0 suits an op without cuBLAS.
        replace: Whether the name may have been defined before, as when a notebook's cell runs again.

    Returns:
        A function of positional arrays and of static keyword attributes. Operands after the first may be `None`.
    """
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        _check.fail(ValueError, "name", "be an identifier, such as 'my_op'", repr(name))
    ranks = _check.integer_tuple("core_ranks", core_ranks, minimum=0) if isinstance(core_ranks, Sequence) else ()
    if not 0 < len(ranks) < 64:
        _check.fail(ValueError, "core_ranks", "list the rank of each of 1 to 63 operands", repr(core_ranks))
    optional = {"workspace": workspace, "plain": plain, "jvp": jvp, "transpose": transpose, "vjp": vjp}
    for label, rule in ({"out_shapes": out_shapes} | optional).items():
        if not callable(rule) and (rule is not None or label not in optional):
            _check.fail(TypeError, label, "be a function", repr(rule))
    lent = _check.integer("cublas_workspace", cublas_workspace, minimum=0, limit=2**40)
    kernel = _register(name, targets, _check.flag("replace", replace))
    return OutsideOp(name, kernel, ranks, out_shapes, workspace, plain, lent, jvp=jvp, transpose=transpose, vjp=vjp)


def _register(name: str, targets: Any, replace: bool) -> str:
    if not isinstance(targets, Mapping) or not targets or not targets.keys() <= library.PLATFORMS.keys():
        got = list(targets) if isinstance(targets, Mapping) else type(targets).__name__
        _check.fail(ValueError, "targets", "map 'cpu', 'cuda' or both to a handler", got, "Pass kernels['its name'].")
    handlers = {}
    for platform, handler in targets.items():
        if type(handler).__name__ == "PyCapsule":
            pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            handler = Handler(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(handler, None), platform, ())
        if not isinstance(handler, Handler) or handler.platform != platform:
            got = f"one for {handler.platform}" if isinstance(handler, Handler) else type(handler).__name__
            _check.fail(TypeError, f"targets[{platform!r}]", f"be a handler for {platform}, from build or load", got)
        handlers[platform] = (handler.address, handler.dtypes)
    return library.register_outside(name, handlers, replace)


class OutsideOp:
    """What `define_op` returns."""

    def __init__(
        self,
        name: str,
        kernel: str,
        core_ranks: tuple[int, ...],
        out_shapes: Callable[..., Any],
        workspace: Callable[..., int] | None,
        plain: Callable[..., Any] | None,
        cublas_workspace: int,
        **rules: Callable[..., Any] | None,
    ) -> None:
        self.__name__, self._kernel, self._check, self._core_ranks = name, kernel, Checks(name), core_ranks
        self._out_shapes, self._workspace, self._cublas_workspace = out_shapes, workspace, cublas_workspace
        checked = Rules(name, core_ranks, lambda *cores, attributes: self._results(cores, attributes), **rules)
        self._op = Op(
            name,
            kernel=kernel,
            core_ranks=core_ranks,
            out_shapes=lambda *cores, attributes: jax.tree.leaves(self._results(cores, attributes)),
            workspace=None if workspace is None else self._scratch_bytes,
            lower=self._lower,
            plain=None if plain is None else for_each_item(partial(self._checked_plain, plain)),
            jvp=checked.jvp,
            transpose=checked.transpose,
            vjp=None if rules["vjp"] is None else checked.vjp,
        )

    def __repr__(self) -> str:
        return f"<op {self.__name__} for {', '.join(library.platforms_of(self._kernel))}>"

    def __call__(self, /, *operands: Any, **attributes: Any) -> Any:
        if len(operands) != len(self._core_ranks) or operands[0] is None:
            got = "None first" if len(operands) == len(self._core_ranks) else len(operands)
            hint = "Attributes go by keyword."
            self._check.fail(
                TypeError, "the call", f"have the {len(self._core_ranks)} operands of core_ranks", got, hint
            )
        arrays = [
            x if x is None else jnp.asarray(self._check.operand(f"operand {i}", x)) for i, x in enumerate(operands)
        ]
        static = Attributes.of(self._check, attributes)
        self._check_ranks(arrays)
        shapes = self._results(cores_of(arrays, self._core_ranks), static)
        results = self._op(*arrays, attributes=static)
        return tuple(results) if isinstance(shapes, tuple) else results[0]

    def _check_ranks(self, arrays: Sequence[Any]) -> None:
        for i, (x, rank) in enumerate(zip(arrays, self._core_ranks, strict=True)):
            if x is not None and x.ndim < rank:
                hint = "Add axes to it, or correct core_ranks."
                self._check.fail(ValueError, f"operand {i}", f"have at least {rank} axes", x.shape, hint)
        batches = batches_of(arrays, self._core_ranks)
        try:
            jnp.broadcast_shapes(*batches)
        except ValueError:
            hint = f"They are the axes before those that core_ranks={self._core_ranks} counts."
            self._check.fail(ValueError, "the operands' batch axes", "broadcast", ", ".join(map(str, batches)), hint)

    def _results(self, cores: Sequence[Any], attributes: Attributes) -> Any:
        found = attributes.call(self._check, "out_shapes", self._out_shapes, *cores)
        listed = found if isinstance(found, tuple | list) else [found]
        if not listed or not all(isinstance(x, ShapeDtypeStruct) for x in listed):
            self._check.fail(TypeError, "out_shapes", "return a jax.ShapeDtypeStruct or a tuple of them", repr(found))
        for x in listed:
            if not all(jax.export.is_symbolic_dim(n) or (isinstance(n, int | np.integer) and n >= 0) for n in x.shape):
                self._check.fail(ValueError, "out_shapes", "return sizes that are integers from 0", x.shape)
            if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
                self._check.fail(TypeError, "out_shapes", "return 64-bit types only under jax_enable_x64", x.dtype)
        return tuple(listed) if listed is found else found

    def _scratch_bytes(self, *cores: Any, attributes: Attributes) -> Any:
        assert self._workspace is not None
        size = attributes.call(self._check, "workspace", self._workspace, *cores)
        if not jax.export.is_symbolic_dim(size):
            size = self._check.integer("what workspace returns", size, minimum=0, limit=2**62)
        return (size + 31) // 16 * 16  # with room to align it

    def _checked_plain(self, plain: Callable[..., Any], *operands: Any, attributes: Attributes) -> list[Any]:
        def described(results: Any) -> str:
            arrays = (x if hasattr(x, "dtype") else np.asarray(x) for x in jax.tree.leaves(results))
            return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays) or "nothing"

        found = attributes.call(self._check, "plain", plain, *operands)
        wanted = described(self._results(cores_of(operands, self._core_ranks), attributes))
        if described(found) != wanted:
            self._check.fail(TypeError, "plain", f"return {wanted} for one item, as out_shapes does", described(found))
        return jax.tree.leaves(found)

    def _lower(self, call: Callable[..., Any], *operands: Any, platform: str, attributes: Attributes) -> Any:
        lent = 0 if self._workspace is None else _SCRATCH
        if platform == "cuda" and self._cublas_workspace:
            call, lent = partial(call, scratch_bytes=self._cublas_workspace + 256), lent | _CUBLAS_WORKSPACE
        return call(*operands, lent=lent, **attributes.for_xla())


def runs_on(op: Any, platform: str) -> bool:
    """False for an op from `define_op` that has no kernel there."""
    return not isinstance(op, OutsideOp) or platform in library.platforms_of(op._kernel)
