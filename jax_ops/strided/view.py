"""Views: a base array and a static layout."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core import compat, library, options
from jax_ops.core.checks import Checks, is_several
from jax_ops.core.jit import jit
from jax_ops.core.limits import check_loop
from jax_ops.strided import markers
from jax_ops.strided.layout import Layout
from jax_ops.strided.primitives import gather
from jax_ops.strided.windows import Sides, window_arguments

_SCALAR = Layout()


def view(x: "ArrayLike | View") -> "View":
    """Wraps an array, without copying it, so that it can be sliced, transposed and windowed for free.

    Args:
        x: Any shape and dtype. A `View` is returned as it is.

    Returns:
        A `View` of the same shape. Gradients flow through it to `x`.

    Examples:
        >>> v = jo.view(jnp.arange(6).reshape(2, 3)).T[::-1]
        >>> v.shape, v.strides
        ((3, 2), (-1, 3))
        >>> jo.multiply(v, 10)
        Array([[20, 50],
               [10, 40],
               [ 0, 30]], dtype=int32)
    """
    if isinstance(x, View):
        return x
    return View(x if isinstance(x, Array) else jnp.asarray(Checks("view").operand("x", x)))


class _OutOfRange(IndexError, ValueError):
    """An IndexError as in NumPy, and a ValueError as for any other layout that leaves its base."""


@dataclass(frozen=True, eq=False, repr=False)
class View:
    """An array that is not stored: a static layout over `base`. Make one with `view`.

    `cast`, `add`, `subtract`, `multiply` and `divide` read it in place, and `copy` makes an array of it. Methods follow
    NumPy's. Comparisons, `bool` and `in` act on the elements. Gradients flow to the base.

    It is a pytree of `base` and an empty array that shows what a transformation did to the axes. Leading axes that it
    takes over from the base unchanged are batch axes: they stay sharded, and `vmap`, `scan` and `shard_map` may split
    a view along them. Splitting it along another axis raises `ValueError`.

    Attributes:
        base: The array that holds the elements.
    """

    base: Array
    # The base's axes after the batch axes, and a layout over them.
    _tail: tuple[int, ...] = ()
    _core: Layout = _SCALAR
    # What it was unflattened from, where those two fields no longer say it.
    _origin: "_Origin | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array that it stands for."""
        return self._batch + self._core.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements of `base.ravel()`."""
        return self._layout.strides

    @property
    def offset(self) -> int:
        """The first element's index in `base.ravel()`."""
        return self._core.offset

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of `base`."""
        return self.base.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, repeated ones included."""
        return math.prod(self.shape)

    @property
    def T(self) -> "View":
        """The view with its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int] | None) -> "View":
        """Permutes the axes, or with no argument reverses them."""
        check = Checks("View.transpose")
        if not axes or axes[0] is None:
            return self._with(self._layout.transpose(reversed(range(self.ndim))))
        given = check.integer_tuple("axes", axes[0] if len(axes) == 1 else axes)
        order = [check.axis("each of axes", axis, self.ndim) for axis in given]
        if sorted(order) != list(range(self.ndim)):
            check.fail(ValueError, "axes", f"name each of {self.ndim} axes once", given)
        return self._with(self._layout.transpose(order))

    def broadcast_to(self, shape: int | Sequence[int]) -> "View":
        """Repeats the elements along new leading axes and those of size 1."""
        check = Checks("View.broadcast_to")
        target = check.integer_tuple("shape", shape, minimum=0)
        pairs = zip(reversed(self.shape), reversed(target), strict=False)
        if len(target) < self.ndim or any(size not in (1, wanted) for size, wanted in pairs):
            check.fail(ValueError, "shape", f"be one that {self.shape} broadcasts to", target)
        return self._with(self._layout.broadcast_to(target))

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> "View":
        """Drops two axes and adds their diagonal as the last."""
        check = Checks("View.diagonal")
        first, second = check.axis("axis1", axis1, self.ndim), check.axis("axis2", axis2, self.ndim)
        if first == second:
            check.fail(ValueError, "axis2", "differ from axis1", f"{axis1} and {axis2}")
        for axis in (first, second):
            check.static(self.shape[axis])
        return self._with(self._layout.diagonal(check.integer("offset", offset, limit=math.inf), first, second))

    def unfold(self, size: Sides, step: Sides = 1, *, axis: Sides | None = None) -> "View":
        """Sliding windows, as in the function `unfold`."""
        check = Checks("View.unfold")
        return windows_of(check, self, *window_arguments(check, "size", size, step, axis, self.ndim))

    def as_strided(self, shape: int | Sequence[int], strides: int | Sequence[int], offset: int | None = None) -> "View":
        """Another layout over the same base, in elements of `base.ravel()`. By default it starts where this does."""
        return restrided(Checks("View.as_strided"), self, shape, strides, self.offset if offset is None else offset)

    def copy(self) -> Array:
        """The elements as a dense array."""
        return _copy(_unmarked(self))

    def __getitem__(self, key: Any) -> "View":
        """Basic indexing, with static integers, slices of any step, `None` and `...`."""
        return self._with(_index(self._layout, key if isinstance(key, tuple) else (key,)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("View: a view with no axes has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["View"]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.copy())

    def __contains__(self, value: Any) -> bool:
        return bool(jnp.any(self == value))

    def __eq__(self, other: Any) -> Array:  # type: ignore[override]
        return self._compare(operator.eq, other)

    def __ne__(self, other: Any) -> Array:  # type: ignore[override]
        return self._compare(operator.ne, other)

    def __lt__(self, other: Any) -> Array:
        return self._compare(operator.lt, other)

    def __le__(self, other: Any) -> Array:
        return self._compare(operator.le, other)

    def __gt__(self, other: Any) -> Array:
        return self._compare(operator.gt, other)

    def __ge__(self, other: Any) -> Array:
        return self._compare(operator.ge, other)

    def __jax_array__(self) -> Array:
        return self.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self.copy(), dtype, copy=copy)

    def __repr__(self) -> str:
        if not hasattr(self.base, "shape") or (self._origin and not self._origin.followed):
            return f"View({self.base!r})"
        return f"View(shape={self.shape}, dtype={self.dtype}, strides={self.strides}, offset={self.offset})"

    def _compare(self, compare: Callable[[Any, Any], Array], other: Any) -> Array:
        return compare(self.copy(), other.copy() if isinstance(other, View) else other)

    @property
    def _batch(self) -> tuple[int, ...]:
        shape = self.base.shape
        rank = len(shape) - len(self._tail)
        if rank < 0 or shape[rank:] != self._tail or (self._origin and not self._origin.followed):
            expected = f"keep the axes {self._tail} that the layout is over"
            got = f"shape {shape} from a transformation that split or moved them"
            hint = "Map only along leading axes that the view takes over unchanged, or transform its .copy()."
            Checks("View").fail(ValueError, "base", expected, got, hint)
        return shape[:rank]

    @property
    def _layout(self) -> Layout:
        return self._core.repeated(self._batch, math.prod(self._tail))

    def _with(self, layout: Layout) -> "View":
        """A layout over the whole base, with as many batch axes as it allows."""
        shape, rank = self.base.shape, 0
        for (size, stride), own in zip(layout.axes, Layout.dense(shape).axes, strict=False):
            if size != own[0] or (size != 1 and stride != own[1]):
                break
            rank += 1
        while rank and not Layout.of(layout.axes[rank:], layout.offset).fits(math.prod(shape[rank:])):
            rank -= 1
        return View(self.base, shape[rank:], Layout.of(layout.axes[rank:], layout.offset))


@dataclass(frozen=True, eq=False)
class _Origin:
    """A View flattens to what it was unflattened from, since JAX compares the structures of related trees."""

    static: tuple[tuple[int, ...], Layout]
    marker: Any
    followed: bool  # whether the View's own layout accounts for what happened to the base


def _flatten(x: View) -> tuple[list[tuple[Any, Any]], tuple[tuple[int, ...], Layout]]:
    static = x._origin.static if x._origin else (x._tail, x._core)
    children = [(jax.tree_util.GetAttrKey("base"), x.base)]
    if static != ((), _SCALAR):  # otherwise every axis is a batch axis
        marker = x._origin.marker if x._origin else markers.marker_for(x.base, *static)
        children.append((jax.tree_util.GetAttrKey("batch_axes"), marker))
    return children, static


def _unflatten(static: tuple[tuple[int, ...], Layout], children: Any) -> View:
    """JAX and `jax.tree.map` put anything in the leaves, so a View that has lost its axes raises only when read."""
    base, *marker = children
    if not marker:
        return View(base)
    found = markers.follow(base, marker[0], *static)
    if found == static and isinstance(base, jax.Array | np.ndarray):
        return View(base, *static)  # type: ignore[arg-type]
    return View(base, *(found or static), _Origin(static, marker[0], followed=found is not None))


jax.tree_util.register_pytree_with_keys(View, _flatten, _unflatten)


class _Unmarked(View):
    """A View on its way into one of our own jitted functions. They move no axis, so the marker's cost is saved."""


jax.tree_util.register_dataclass(_Unmarked, data_fields=["base"], meta_fields=["_tail", "_core", "_origin"])


def _unmarked(x: View) -> View:
    if x._origin:
        _ = x._batch  # raises if it has lost its axes
    return _Unmarked(x.base, x._tail, x._core)


def _index(layout: Layout, key: tuple[Any, ...]) -> Layout:
    check = Checks("View")
    taken = sum(entry is not None and entry is not Ellipsis for entry in key)
    ellipses = [i for i, entry in enumerate(key) if entry is Ellipsis]
    if taken > len(layout.shape) or len(ellipses) > 1:
        raise _OutOfRange(f"View: an index must fit {len(layout.shape)} axes, with at most one `...`, got {key}.")
    rest = ellipses[0] if ellipses else len(key)
    entries = [*key[:rest], *[slice(None)] * (len(layout.shape) - taken), *key[rest + 1 :]]

    axes, offset, remaining = [], layout.offset, iter(layout.axes)
    for entry in entries:
        size, stride = (1, 0) if entry is None else next(remaining)
        if isinstance(entry, slice):
            bounds = [
                None if x is None else check.integer("a slice's bound", x, limit=math.inf)
                for x in (entry.start, entry.stop, entry.step)
            ]
            if bounds[2] == 0:
                check.fail(ValueError, "a slice's step", "not be 0", entry)
            if bounds != [None] * 3:
                picked = range(check.static(size))[slice(*bounds)]
                offset += picked.start * stride if picked else 0
                size, stride = len(picked), stride * picked.step
        elif entry is not None:
            if is_several(entry):
                check.fail(
                    TypeError,
                    "an index",
                    "be an integer, a slice, None or ...",
                    type(entry).__name__,
                    "Use .copy() first.",
                )
            place = check.integer("an index", entry, limit=math.inf)
            if not -check.static(size) <= place < size:
                raise _OutOfRange(f"View: an index must be within an axis of size {size}, got {place}.")
            offset += place % size * stride
            continue
        axes.append((size, stride))
    return Layout.of(axes, offset)


def windows_of(check: Checks, x: View, sizes: Sequence[int], steps: Sequence[int], axes: Sequence[int]) -> View:
    layout = x._layout
    for size, step, axis in zip(sizes, steps, axes, strict=True):
        if 0 < check.static(x.shape[axis]) < size:
            check.fail(ValueError, "size", f"be at most the length of axis {axis} of {x.shape}", size)
        layout = layout.unfold(size, step, axis)
    return x._with(layout)


def restrided(check: Checks, x: View, shape: Any, strides: Any, offset: Any) -> View:
    shape, strides = check.integer_tuple("shape", shape, minimum=0), check.integer_tuple("strides", strides)
    if len(strides) != len(shape):
        check.fail(ValueError, "strides", f"have an entry for each axis of {shape}", strides)
    layout = Layout(shape, strides, check.integer("offset", offset, limit=math.inf))
    result = x._with(layout)
    if not result._batch and not layout.fits(check.static(x.base.size)):
        got = f"{shape} with strides {strides} and offset {layout.offset}, which spans {layout.span()}"
        check.fail(
            ValueError,
            "the layout",
            f"stay within the base's {x.base.size} elements",
            got,
            "Strides count elements, not bytes.",
        )
    return result


def flatten(check: Checks, *views: View) -> tuple[tuple[int, ...], list[Array], tuple[Layout, ...]]:
    """Views as kernels take them: the shape that they broadcast to, bases `[..., n]`, and layouts of one shape."""
    shape = jnp.broadcast_shapes(*(x.shape for x in views))
    check_loop(check, shape)
    rank = max(len(x._core.shape) for x in views)
    core = [check.static(size) for size in shape[len(shape) - rank :]]
    bases, layouts = [], []
    for x in views:
        kept = max(x.ndim - rank, 0)
        bases.append(flat_from(check, x.base, kept))
        layouts.append(x._core.repeated(x._batch[kept:], math.prod(x._tail)).broadcast_to(core).normalised())
    return shape, bases, tuple(layouts)


def flat_from(check: Checks, x: Array, axis: int) -> Array:
    """Merges `axis` and those after it. The ones before are batch axes."""
    if any(tuple(jax.typeof(x).sharding.spec)[axis:]):
        hint = "Those are the leading axes that every layout in the call leaves whole. Use jax.sharding.reshard."
        check.fail(ValueError, "an operand", f"be sharded only on its {axis} batch axes", jax.typeof(x), hint)
    return x.reshape(*x.shape[:axis], check.static(math.prod(x.shape[axis:])))


def operand(check: Checks, name: str, x: Any) -> Any:
    """An argument of an op that reads views, as `jax.jit` takes it."""
    return _unmarked(x) if isinstance(x, View) else check.operand(name, x)


def flatten_for(op: str, *operands: Array | View) -> tuple[tuple[int, ...], list[Array], tuple[Layout, ...]]:
    """As `flatten`, for an op that reads views in place unless the options say otherwise."""
    shape, bases, layouts = flatten(Checks(op), *map(view, operands))
    copies = [isinstance(x, View) and not options.reads_views_in_place(op) for x in operands]
    return shape, bases, tuple(replace(x, copy_first=copy) for x, copy in zip(layouts, copies, strict=True))


def heads_of(x: Array) -> View:
    """The first element along the last axis, for a kernel that reads on from there."""
    return View(x, x.shape[-1:])


@jit
def _copy(x: View) -> Array:
    library.check_dtype("as_strided", "x", x.dtype)
    shape, (base,), (layout,) = flatten(Checks("as_strided"), x)
    return compat.weak_if(jax.typeof(base).weak_type, gather(base, layout).reshape(shape))
