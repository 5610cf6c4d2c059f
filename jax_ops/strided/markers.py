"""Following a View's axes through a transformation, which sees only the leaves of a pytree.

A square base looks the same whichever axis `vmap` took or added. So a View has a second leaf, the marker: an empty
array to which the transformation does the same. It has the base's size on each batch axis, and another size, a mark, on
each axis that the layout is over. JAX therefore refuses to map one of those, and an axis that it adds is the only kind
on which the two leaves agree.

Where a View and its base differ in rank, a negative axis means one thing to each. The marker then ends in a padding of
zeros, which is long enough for every negative axis to fall in it.
"""

import math
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops.core.jit import jit
from jax_ops.strided.layout import Layout


def _marks(tail: tuple[int, ...]) -> list[int]:
    """Multiples of the sizes, so that a sharding that divides the base divides the marker too. The first is 0."""
    marks = [size * (axis + 2) or 1 for axis, size in enumerate(tail)]
    if any(tail):
        marks[next(axis for axis, size in enumerate(tail) if size)] = 0
    return marks


def marker_for(base: Any, tail: tuple[int, ...], core: Layout) -> Any:
    """The marker of a View whose layout `core` is over the last axes of `base`, which have the sizes `tail`."""
    if not hasattr(base, "shape"):  # such as an axis or a sharding, which then holds for both leaves
        return base
    rank = len(base.shape) - len(tail)
    padding = [0] * (len(base.shape) + 1) * (len(core.shape) != len(tail))
    sizes = (*_marks(tail), *padding)
    explicit = isinstance(base, jax.Array) and jax.typeof(base).sharding.mesh.explicit_axes
    if isinstance(base, jax.core.Tracer) and (explicit or any(map(jax.export.is_symbolic_dim, base.shape))):
        return _with_batch_axes_of(base, rank, sizes)
    marker = np.zeros((*base.shape[:rank], *sizes), base.dtype)
    if explicit:  # vmap wants its operands sharded alike
        return jax.device_put(marker, base.sharding.update(spec=jax.P(*tuple(base.sharding.spec)[:rank])))
    return marker


@jit(static_argnames=("rank", "sizes"))
def _with_batch_axes_of(base: jax.Array, rank: int, sizes: tuple[int, ...]) -> jax.Array:
    """For batch axes that NumPy cannot copy: sharded or symbolic ones. The result is empty, so XLA reads nothing."""
    batch = jnp.any(base, range(rank, base.ndim)).astype(base.dtype)
    return jax.lax.broadcast_in_dim(batch, (*batch.shape, *sizes), range(rank))


def follow(base: Any, marker: Any, tail: tuple[int, ...], core: Layout) -> tuple[tuple[int, ...], Layout] | None:
    """The tail and the layout after a transformation, or None if it split, dropped or reordered the tail's axes."""
    if not (hasattr(base, "shape") and hasattr(marker, "shape")):
        return None
    shape, seen = tuple(base.shape), tuple(marker.shape)
    appended = 0  # axes that came after the padding, as a Jacobian's do
    if len(core.shape) != len(tail):
        appended = next((i for i, size in enumerate(reversed(seen)) if size == 0), 0)
        start, stop = len(shape) - appended, len(seen) - appended
        if not 0 <= start < stop or any(size != 0 for size in seen[start:stop]):
            return None
        seen = seen[:start] + seen[stop:]
    if len(seen) != len(shape):
        return None
    own = [axis for axis in range(len(shape)) if shape[axis] != seen[axis]]
    if [(shape[axis], seen[axis]) for axis in own] != list(zip(tail, _marks(tail), strict=True)):
        return None

    rank = own[0] if own else len(shape) - appended
    if rank + len(tail) == len(shape):
        return tail, core
    return _with_added_axes(core, shape[rank:], [axis - rank for axis in own], appended)


def _with_added_axes(
    core: Layout, shape: tuple[int, ...], own: list[int], appended: int
) -> tuple[tuple[int, ...], Layout] | None:
    """`core` was over the axes `own` of `shape`. Each of the others joins it at the same place, or else at the end."""
    added = [axis for axis in range(len(shape)) if axis not in own]
    if not all(isinstance(size, int) and size > 0 for size in shape):
        return None
    dense = Layout.dense(shape)
    # Old axes that are still neighbours count as one, so that a layout may run on from one into the next.
    ends = [axis for axis in own if axis + 1 not in own]
    lengths = [math.prod(shape[axis] for axis in own if low < axis <= high) for low, high in pairwise([-1, *ends])]

    def index(place: int) -> list[int]:
        return [place // stride % size for size, stride in Layout.dense(lengths).axes]

    def place(index: list[int]) -> int:
        return sum(i * dense.strides[axis] for i, axis in zip(index, ends, strict=True))

    # A step of the layout must move the same way through the old axes wherever it is taken, or it has no new stride.
    core = core.normalised()
    first = index(core.offset)
    moves = [[b - a for a, b in zip(first, index(core.offset + stride), strict=True)] for stride in core.strides]
    if not all(Layout(core.shape, tuple(m[i] for m in moves), first[i]).fits(n) for i, n in enumerate(lengths)):
        return None

    axes = list(zip(core.shape, map(place, moves), strict=True))
    for axis in added:
        position = len(axes) if axis >= len(shape) - appended else axis
        if position > len(axes):
            return None
        axes.insert(position, dense.axes[axis])
    return shape, Layout.of(axes, place(first))
