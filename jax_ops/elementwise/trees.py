"""Casts and parameter updates of whole pytrees."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core import compat
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.elementwise.cast import key_for, rounding_for, target_dtype, would_narrow
from jax_ops.elementwise.cast_many import Job, cast_many


def cast_tree(
    tree: Any, dtype: Any, *, rounding: str | None = None, saturate: bool = False, key: Array | None = None
) -> Any:
    """Applies `cast` to each array of real floats in a pytree, with many of them in one launch.

    Other leaves pass through: integers, complex arrays, keys, Python numbers and anything that is not an array. The
    gradient is that of `cast`.

    Args:
        tree: Any pytree.
        dtype: As in `cast`.
        rounding: As in `cast`.
        saturate: As in `cast`.
        key: One key, for stochastic rounding. Leaf `i`, in flattening order, draws with `jax.random.fold_in(key, i)`.

    Returns:
        A pytree of the same structure.

    Examples:
        >>> jo.cast_tree({"weights": jnp.array([0.1]), "step": 3}, jnp.bfloat16)
        {'step': 3, 'weights': Array([0.100098], dtype=bfloat16)}
    """
    check = Checks("cast_tree")
    target = target_dtype(check, dtype)
    rounding = rounding_for(check, rounding, target)
    key, saturate = key_for(check, rounding, key), check.flag("saturate", saturate)
    leaves, structure = jax.tree.flatten(tree)
    chosen = {i: x for i, x in enumerate(leaves) if _is_array(x) and jnp.issubdtype(x.dtype, jnp.floating)}
    with jax.enable_x64(True) if any(map(would_narrow, chosen.values())) else nullcontext():
        changed = _cast_leaves(chosen, key, job=Job(target, rounding, saturate))
    return jax.tree.unflatten(structure, [changed.get(i, x) for i, x in enumerate(leaves)])


def apply_updates(params: Any, updates: Any, *, key: Array) -> Any:
    """Adds updates to parameters in float32, and rounds each sum stochastically to its parameter's dtype.

    It takes the place of `optax.apply_updates`, which rounds to nearest, so that a small update to a bfloat16
    parameter is lost. Parameters of float32 or wider, and integers, are only added. The gradient is that of the sum.

    Args:
        params: A pytree. Under `jit`, donate it, so that it is updated in place.
        updates: A pytree of the same structure. `None` in place of a leaf or a subtree leaves those parameters alone.
        key: One key, which must be new in each step. Leaf `i` of `params`, in flattening order, draws as `cast` does
            with `jax.random.fold_in(key, i)`.

    Returns:
        A pytree with the structure, shapes and dtypes of `params`.

    Examples:
        >>> params, updates = {"w": jnp.ones(10_000, jnp.bfloat16)}, {"w": jnp.full(10_000, 0.001)}
        >>> moved = jo.apply_updates(params, updates, key=jax.random.key(0))
        >>> round(float(moved["w"].mean(dtype=jnp.float32)), 3)
        1.001
    """
    check = Checks("apply_updates")
    if key is None:
        check.fail(TypeError, "key", "be a JAX key", None, "Make one with jax.random.key.")
    leaves, structure = jax.tree.flatten(params)
    pairs = {
        i: (check.exact("params", x), check.exact("updates", update))
        for i, (x, update) in enumerate(zip(leaves, _for_each_leaf(check, params, updates), strict=True))
        if update is not None and getattr(update, "dtype", None) != jax.dtypes.float0
    }
    traced = any(isinstance(x, jax.core.Tracer) for x in leaves)  # no other array can have been donated
    changed = _update_leaves(pairs, check.operand("key", key), in_place=traced)
    return jax.tree.unflatten(structure, [changed.get(i, x) for i, x in enumerate(leaves)])


def _is_array(x: Any) -> bool:
    return isinstance(x, Array | np.ndarray | np.generic)


def _for_each_leaf(check: Checks, params: Any, updates: Any) -> list[Any]:
    """The update of each leaf of the parameters, or `None`."""
    structure: Any
    given, structure = jax.tree.flatten(updates, is_leaf=lambda x: x is None)
    expected = "have the structure of params, with None for what stays"
    try:
        parts = structure.flatten_up_to(params)
    except ValueError as error:
        check.fail(ValueError, "updates", expected, structure, str(error))
    found: list[Any] = []
    for update, part in zip(given, parts, strict=True):
        inner: Any = jax.tree.structure(part)
        if update is not None and part is not None and inner.num_nodes != inner.num_leaves:
            check.fail(ValueError, "updates", expected, f"one array for {inner}")
        found += [update] * inner.num_leaves
    return found


def _leaf_keys(check: Checks, key: Array, numbers: Sequence[int]) -> Array:
    """The words of `fold_in(key, i)` for each number."""
    words = check.key_words("key", key)
    if words.ndim != 1:
        check.fail(ValueError, "key", "be one key", f"keys of shape {words.shape[:-1]}", "For several, use jax.vmap.")

    def folded(number: Array) -> Array:
        return check.key_words("key", jax.random.fold_in(key, number))

    counts = jnp.array(numbers, np.uint32)
    # Under `vmap`, `unsafe_rbg` folds to other keys than it does alone.
    keys: Array = jax.vmap(folded)(counts) if len(words) <= 2 else jax.lax.map(folded, counts)
    return keys


def _in_groups(
    check: Checks, jobs: dict[int, Job], operands: dict[int, tuple[Array, ...]], key: Array | None
) -> dict[int, Array]:
    """Runs together the leaves that have the same job and the same types."""
    groups = defaultdict(list)
    for i, job in jobs.items():
        groups[job, tuple((x.dtype, compat.varying_axes(x)) for x in operands[i])].append(i)
    results: dict[int, Array] = {}
    for (job, _), numbers in groups.items():
        keys = None if key is None else _leaf_keys(check, key, numbers)
        results.update(zip(numbers, cast_many(job, [operands[i] for i in numbers], keys), strict=True))
    return results


@jit(static_argnames="job")
def _cast_leaves(leaves: dict[int, Array], key: Array | None, *, job: Job) -> dict[int, Array]:
    jobs = {i: job for i, x in leaves.items() if x.dtype != job.dtype or job.saturate}
    return leaves | _in_groups(Checks("cast_tree"), jobs, {i: (x,) for i, x in leaves.items()}, key)


@jit(static_argnames="in_place")
def _update_leaves(pairs: dict[int, tuple[Array, Array]], key: Array, *, in_place: bool) -> dict[int, Array]:
    check = Checks("apply_updates")
    check.key_words("key", key)
    added, jobs = {}, {}
    operands: dict[int, tuple[Array, ...]] = {}
    for i, (x, update) in pairs.items():
        if update.shape not in (x.shape, ()):
            check.fail(ValueError, "updates", f"have the shape {x.shape} of leaf {i} of params", update.shape)
        if jnp.iscomplexobj(update) and not jnp.iscomplexobj(x):
            check.fail(TypeError, "updates", f"be real for leaf {i} of params, which is {x.dtype}", update.dtype)
        if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4:
            jobs[i] = Job(x.dtype, "stochastic", saturate=False, in_place=in_place)
            operands[i] = x, update if update.shape == x.shape else jnp.full_like(x, update, np.float32)
        else:
            with jax.numpy_dtype_promotion("standard"):
                added[i] = (x + (update.astype(np.float32) if _is_tiny_float(update) else update)).astype(x.dtype)
    return added | _in_groups(check, jobs, operands, key)


def _is_tiny_float(x: Array) -> bool:
    """JAX does not promote those of 8 bits or fewer."""
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 1
