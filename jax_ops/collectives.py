"""Transfers between devices."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops.core.checks import Checks

_check = Checks("send_recv")


def send_recv(x: Any, axis_name: Hashable, *, source: int, target: int) -> Any:
    """Sends `x` from one device to another, inside `jax.shard_map`. The gradient flows back to the sender.

    Every device along the axis makes the call, with arrays of the same shapes. On a mesh with further axes, each line
    of devices along this one makes its own transfer.

    Args:
        x: A pytree of arrays. Only the values on `source` matter.
        axis_name: A mesh axis, or a tuple of them, along which ranks count in row-major order.
        source: The sender's static rank, from 0.
        target: The receiver's, which may be the same.

    Returns:
        A pytree like `x`: the sender's values on `target`, and zeros on every other device.

    Examples:
        With four devices, which `JAX_NUM_CPU_DEVICES=4` gives on any machine:

        >>> mesh, spec = jax.sharding.Mesh(jax.devices("cpu")[:4], "stage"), jax.P("stage")
        >>> send = jax.shard_map(
        ...     lambda x: jo.send_recv(x, "stage", source=0, target=2), mesh=mesh, in_specs=spec, out_specs=spec
        ... )
        >>> send(jnp.array([5, 6, 7, 8])).tolist()
        [0, 0, 5, 0]
    """
    axes = _check.mapped_axes("axis_name", axis_name)
    size = jax.lax.axis_size(axes)
    pair = []
    for name, rank in (("source", source), ("target", target)):
        pair.append(_check.integer(name, rank))
        if not 0 <= pair[-1] < size:
            _check.fail(ValueError, name, f"be a rank from 0 to {size - 1} along {axis_name!r}", rank)
    mesh_axes = jax.sharding.get_abstract_mesh().manual_axes
    if not set(axes) <= set(mesh_axes):
        _check.fail(ValueError, "axis_name", "name an axis of jax.shard_map, not of jax.vmap", repr(axis_name))

    # XLA counts ranks in the mesh's order of axes, whatever order they are named in.
    ordered = tuple(sorted(axes, key=jax.sharding.get_abstract_mesh().axis_names.index))
    sender, receiver = (_renumber(rank, axes, ordered) for rank in pair)

    def send(path: Any, leaf: Any) -> Any:
        array = jnp.asarray(_check.exact(f"x{jax.tree_util.keystr(path)}", leaf))
        if not jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            return jax.lax.ppermute(array, ordered, [(sender, receiver)])
        return jax.random.wrap_key_data(send(path, jax.random.key_data(array)), impl=jax.random.key_impl(array))

    return jax.tree.map_with_path(send, x)


def _renumber(rank: int, axes: tuple[Hashable, ...], ordered: tuple[Hashable, ...]) -> int:
    place = dict(zip(axes, np.unravel_index(rank, [jax.lax.axis_size(axis) for axis in axes]), strict=True))
    return int(np.ravel_multi_index([place[axis] for axis in ordered], [jax.lax.axis_size(axis) for axis in ordered]))
