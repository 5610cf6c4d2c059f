"""The sizes that kernels can count. docs/ops.md lists them, and those that only one op has."""

import itertools
import math
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from jax_ops.core.checks import Checks

MAX_CHANNELS = 2**24
MAX_ELEMENTS = 2**40
MAX_BLOCKS = 2 * 10**9  # a CUDA grid has fewer than 2^31


def public_caller(default: str) -> str:
    """The public function that the user is in, since one kernel may serve several. A backward pass is in none."""
    public, found = sys.modules["jax_ops"].__all__, default
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "jax_ops" and frame.f_code.co_name in public:
            found = frame.f_code.co_name
        elif package not in ("jax", "jax_ops") and package not in sys.stdlib_module_names:
            break
    return found


def check_loop(check: Checks, shape: Sequence[int]) -> None:
    """The shared loop counts its tiles in 32 bits. A tile spans two axes, so many short ones make it small."""
    check.count("the number of elements", *shape, limit=MAX_ELEMENTS)
    if isinstance(size := math.prod(shape), int) and size > 2**32:
        check.count("the number of axes longer than 1, past 2^32 elements,", sum(n > 1 for n in shape), limit=8)


@dataclass(frozen=True)
class Sizes:
    """The shapes in one call of a kernel. Unlike a public function's, they have the axes that `vmap` adds."""

    check: Checks
    batch: tuple[int, ...]
    operands: list[tuple[int, ...]]
    results: list[tuple[int, ...]]

    def check_elements(self) -> None:
        for shape in (*self.operands, *self.results):
            self.check.count("the number of elements", *shape, limit=MAX_ELEMENTS)

    def check_items(self) -> None:
        """For a kernel that numbers its batch items, and finds them with csrc/common/batch.h."""
        self.check.count("the batch size", *self.batch)
        for shape in (*self.operands, *self.results):
            shared = [own == 1 for own, size in zip(shape, self.batch, strict=False) if size != 1]
            stretches = len(list(itertools.groupby(shared)))
            self.check.count("the number of batch axes that are in turn mapped and shared", stretches, limit=8)

    def check_axes(self) -> None:
        """Even an empty array's axes are read as 32-bit numbers."""
        for shape in (*self.operands, *self.results):
            for size in shape:
                self.check.count("the length of an axis", size, limit=2**31 - 1)
