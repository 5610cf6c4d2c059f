"""JAX's private names for primitives, array types and the context of a trace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
from jax._src import config, core, dispatch, mesh, sharding_impls, util
from jax._src.core import Primitive  # the public `jax.extend` takes 30 ms to import
from jax._src.interpreters import partial_eval
from jax._src.lax import lax
from jax.core import ShapedArray
from jax.sharding import PartitionSpec


def new_primitive(name: str) -> Primitive:
    """A primitive with several results that runs eagerly by compiling itself, and whose lowering sees its devices."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(partial(dispatch.apply_primitive, primitive))
    dispatch.prim_requires_devices_during_lowering.add(primitive)
    return primitive


def drop_unused_extras(primitive: Primitive, flag: str) -> None:
    """Where only the first result is used, sets the parameter that asks for the others to false."""

    def eliminate(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        equation = rest[-1]  # JAX 0.12 passes the live inputs before it
        if equation.params.get(flag) and not any(used[1:]):
            equation = equation.replace(outvars=equation.outvars[:1], params=equation.params | {flag: False})
        return [any(used)] * len(equation.invars), equation if any(used) else None

    partial_eval.dce_rules[primitive] = eliminate


def varying_axes(*arrays: Any) -> frozenset[Any]:
    """Inside `shard_map`, the mesh axes over which any of the arrays varies."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def vary_alike(operands: Sequence[Any]) -> list[Any]:
    """Makes every operand vary over each mesh axis that any of them does."""
    every = varying_axes(*operands)
    lacking = [tuple(sorted(every - varying_axes(x), key=str)) for x in operands]
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(operands, lacking, strict=True)]


def result_aval(operands: Sequence[ShapedArray], shape: Sequence[int], dtype: Any, spec: Sequence[Any]) -> ShapedArray:
    """The type of a result on its operands' mesh. `spec` covers the leading axes."""
    like = next((x for x in operands if not x.sharding.mesh.empty), operands[0])
    sharding = like.sharding.update(spec=PartitionSpec(*spec, *[None] * (len(shape) - len(spec))))
    return ShapedArray(tuple(shape), dtype, sharding=sharding, manual_axis_type=like.manual_axis_type)


def weak_if(weak: bool, x: jax.Array) -> jax.Array:
    """`x`, promoting as a Python number does if `weak`."""
    converted: jax.Array = lax._convert_element_type(x, x.dtype, weak_type=weak)
    return converted


def mapped_axes() -> list[Any]:
    """The axis names that `shard_map` and `vmap` have bound around the caller."""
    return list(core.get_axis_env().axis_sizes)


def cached_by_context(function: Callable[..., Any]) -> Callable[..., Any]:
    """A cache that tells JAX's settings apart, such as the default device, and that `jax.clear_caches` empties."""
    cached: Callable[..., Any] = util.cache(max_size=256)(function)
    return cached


def is_eager() -> bool:
    """Whether the caller is outside every transformation."""
    return bool(core.trace_state_clean())


def jit_is_disabled() -> bool:
    return bool(config.disable_jit.value)


@contextmanager
def without_source_locations() -> Iterator[None]:
    """Keeps the paths of Python files out of what is lowered."""
    with config.include_full_tracebacks_in_locations(True), config.traceback_in_locations_limit(0):
        yield


def without_a_mesh() -> Any:
    return jax.sharding.use_abstract_mesh(mesh.empty_abstract_mesh)


@contextmanager
def at_top_level() -> Iterator[None]:
    """Leaves every transformation and mesh that is around the caller."""
    no_devices = sharding_impls._internal_use_concrete_mesh(mesh.empty_concrete_mesh)
    with core.eval_context(), without_a_mesh(), no_devices:
        yield
