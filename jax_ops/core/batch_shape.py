"""Checks the shapes of a call's operands, whose batch axes broadcast."""

from typing import Any

import numpy as np
from jax import Array

from jax_ops.core.checks import Checks


class BatchShape:
    """The batch axes of the operands checked so far. One of size 1 gives way to another operand's, as in NumPy.

    It starts from one operand, whose last `core_rank` axes are not batch axes. Check arrays before settings.
    """

    def __init__(self, check: Checks, first: Array, core_rank: int) -> None:
        self._check = check
        self.shape: tuple[int, ...] = first.shape[: first.ndim - core_rank]

    def array(
        self, name: str, x: Array, core: tuple[int, ...], reason: str, hint: str = "", *, adds_axes: bool = False
    ) -> None:
        """An operand that may leave out leading batch axes.

        Unless `adds_axes`, it may not have more than the others, since `[N, C]` in place of `[N]` is a common mistake.
        """
        if not self.includes(x, core, adds_axes=adds_axes):
            expected = f"have shape {(*self.shape, *core)} to match {reason}"
            self._check.fail(ValueError, name, expected, x.shape, hint or self._hint(x, core))

    def mask(self, name: str, x: Array | None, core: tuple[int, ...], reason: str, *, adds_axes: bool = False) -> None:
        if x is not None:
            self.array(name, x, core, reason, adds_axes=adds_axes)
            if x.dtype != bool:
                self._check.fail(TypeError, name, "have dtype bool", x.dtype)

    def vector(self, name: str, x: Array, dtype: np.dtype[Any], length: int, hint: str = "") -> Array:
        """A setting of a few numbers, such as an image size."""
        if not self._includes_setting(name, x, (length,)):
            forms = f"{(length,)} or {(*self.shape, length)}" if self.shape else (length,)
            self._check.fail(ValueError, name, f"have shape {forms}", x.shape, hint or self._hint(x, (length,)))
        return x.astype(dtype)

    def scalar(self, name: str, x: Array, dtype: np.dtype[Any]) -> Array:
        """A setting of one number, such as a threshold."""
        if not self._includes_setting(name, x, ()):
            expected = "be a scalar" + f" or have shape {self.shape}" * bool(self.shape)
            self._check.fail(ValueError, name, expected, f"shape {x.shape}", self._hint(x, ()))
        return x.astype(dtype)

    def includes(self, x: Array, core: tuple[int, ...], *, adds_axes: bool = False) -> bool:
        """Takes in the operand's batch axes, or returns false if its shape does not fit."""
        rank = x.ndim - len(core)
        if rank < 0 or x.shape[rank:] != core or (rank > len(self.shape) and not adds_axes):
            return False
        ours, its = ((1,) * (max(rank, len(self.shape)) - len(s)) + s for s in (self.shape, x.shape[:rank]))
        if any(n != m and n != 1 and m != 1 for n, m in zip(ours, its, strict=True)):
            return False
        self.shape = tuple(m if n == 1 else n for n, m in zip(ours, its, strict=True))
        return True

    def _includes_setting(self, name: str, x: Array, core: tuple[int, ...]) -> bool:
        """A setting has all the batch axes or none. One for each image must not line up with a later axis by chance."""
        self._check.float_dtype(**{name: x})
        return x.ndim - len(core) in (0, len(self.shape)) and self.includes(x, core)

    def _hint(self, x: Array, core: tuple[int, ...]) -> str:
        if len(core) == 2 and core[0] != core[1] and x.shape[-2:] == core[::-1]:
            return "Its last two axes are in the other order: transpose it with .mT."
        has_core = x.ndim > len(core) and x.shape[x.ndim - len(core) :] == core
        return "A batch axis may also have size 1." * (has_core and bool(self.shape))
