"""What the result types can do. Each derives from the last of these classes that makes sense for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core import printing
from jax_ops.core.checks import Checks


class Result:
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def replace(self, **fields: Any) -> Self:
        """A copy with other values in these fields."""
        return dataclasses.replace(self, **fields)

    def __repr__(self) -> str:
        return printing.summary(type(self).__name__, vars(self))


class Batched(Result):
    """Every field starts with the same batch axes."""

    _FIRST_CORE_RANK: ClassVar[int] = 1  # how many axes of the first array are not batch axes

    def _batch_shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = jax.tree.leaves(self)[0].shape
        return shape[: len(shape) - self._FIRST_CORE_RANK]

    def __getitem__(self, key: Any) -> Self:
        """Indexes the batch axes of every field, so `found[0]` is the result for the first image."""
        batch, key = self._batch_shape(), key if isinstance(key, tuple) else (key,)
        if sum(map(_axes_indexed, key)) > len(batch):
            hint = " To choose rows, use filter(mask) or unpad()." * isinstance(self, Padded)
            raise IndexError(f"{type(self).__name__}: only its batch axes can be indexed, which are {batch}.{hint}")
        if all(isinstance(x, int | np.integer) for x in (*key, *batch)):
            np.broadcast_to(0, batch)[key]  # raises for an index that JAX would clamp

        def indexed(x: Any) -> Any:
            rest = [slice(None)] * (x.ndim - len(batch)) if any(k is ... for k in key) else [...]
            return x[*key, *rest]

        chosen: Self = jax.tree.map(indexed, self)
        return chosen

    def __iter__(self) -> Iterator[Self]:
        if not (batch := self._batch_shape()):
            raise TypeError(f"{type(self).__name__}: it has no batch axis to loop over. Read its fields by name.")
        return map(self.__getitem__, range(batch[0]))


def _axes_indexed(key: Any) -> int:
    return 0 if key is None or key is ... else key.ndim if getattr(key, "dtype", None) == np.bool_ else 1


class Table(Batched):
    """Some fields are the columns of a table, which is how it prints."""

    _COLUMNS: ClassVar[tuple[str, ...]]
    _LISTED_BY: ClassVar[str]  # a row is listed if this column is not negative

    def _page(self) -> printing.Page | None:
        columns = {name: getattr(self, name) for name in self._COLUMNS}
        return printing.Page.of(type(self).__name__, columns, self._LISTED_BY, numbered=not isinstance(self, Padded))

    def __repr__(self) -> str:
        return page.as_text() if (page := self._page()) else super().__repr__()

    def _repr_html_(self) -> str | None:
        return page.as_html() if (page := self._page()) else None


class Padded(Table):
    """The valid rows come first, and a field `count` has their number. Padding is 0 in floats and -1 in integers."""

    _LISTED_BY = "indices"

    @property
    def valid(self) -> Array:
        """bool `[..., K]`, false on the padding."""
        valid: Array = getattr(self, self._LISTED_BY) >= 0
        return valid

    def filter(self, mask: ArrayLike) -> Self:
        """Keeps the valid rows where a bool mask `[..., K]` is true, in order, and pads again. It works under `jit`."""
        check, valid = Checks(f"{type(self).__name__}.filter"), self.valid
        wanted = jnp.asarray(check.exact("mask", mask))
        if wanted.dtype != bool:
            check.fail(TypeError, "mask", "have dtype bool", wanted.dtype)
        pairs = zip(wanted.shape[::-1], valid.shape[::-1], strict=False)
        if wanted.shape[-1:] != valid.shape[-1:] or wanted.ndim > valid.ndim or any(a not in (1, b) for a, b in pairs):
            check.fail(ValueError, "mask", f"have shape {valid.shape}, with an entry for each row", wanted.shape)
        kept = valid & jax.lax.broadcast_to_rank(wanted, valid.ndim)
        order, axis = jnp.argsort(~kept, axis=-1, stable=True), kept.ndim - 1

        def moved(x: Array) -> Array:
            stays, places = (jax.lax.expand_dims(a, range(kept.ndim, x.ndim)) for a in (kept, order))
            padding = 0 if jnp.issubdtype(x.dtype, jnp.floating) else -1
            return jnp.take_along_axis(jnp.where(stays, x, padding), places, axis)

        columns = {name: moved(getattr(self, name)) for name in self._COLUMNS}
        return self._keeping(kept).replace(**columns, count=kept.sum(-1, dtype=np.int32))

    def _keeping(self, kept: Array) -> Self:
        """Brings the fields that are not columns in line with these rows."""
        return self

    def unpad(self) -> Any:
        """The valid rows, as the same type with NumPy arrays. A batch gives a list, nested for each further axis."""
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(self)):
            raise TypeError(f"{type(self).__name__}.unpad: its shapes depend on values, so call it outside jax.jit.")
        on_host: Self = jax.tree.map(np.asarray, self)
        if on_host._batch_shape():
            return [item.unpad() for item in on_host]
        return on_host.replace(**{name: getattr(on_host, name)[on_host.valid] for name in self._COLUMNS})
