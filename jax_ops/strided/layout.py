"""Where the elements of an array lie in a flat one. Python integers throughout, so nothing overflows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Layout:
    """Element `i` lies at `offset + sum(i * strides)`. Methods trust their arguments."""

    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    offset: int = 0
    copy_first: bool = False  # whether a kernel should be given a dense copy; layouts made from this one forget it

    @staticmethod
    def of(axes: Iterable[tuple[int, int]], offset: int) -> "Layout":
        """From a size and a stride for each axis."""
        listed = list(axes)
        return Layout(tuple(size for size, _ in listed), tuple(stride for _, stride in listed), offset)

    @staticmethod
    def dense(shape: Sequence[int]) -> "Layout":
        return Layout(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def span(self) -> tuple[int, int]:
        """The lowest and highest place of a layout that is not empty."""
        low = sum((size - 1) * stride for size, stride in self.axes if stride < 0)
        high = sum((size - 1) * stride for size, stride in self.axes if stride > 0)
        return self.offset + low, self.offset + high

    def fits(self, length: int) -> bool:
        return self.size == 0 or (self.span()[0] >= 0 and self.span()[1] < length)

    def may_overlap(self) -> bool:
        """False only if every element has a place of its own."""
        reach = 0
        for size, stride in reversed(self.transpose(self.coarsest_first()).axes):
            if size > 1 and abs(stride) <= reach:
                return True
            reach += (size - 1) * abs(stride)
        return False

    def is_identity(self, length: int) -> bool:
        return self.size == length and self.normalised() == Layout.dense(self.shape).normalised()

    def normalised(self) -> "Layout":
        """The same places, with 0 for each number that has no effect, and so might be of any size."""
        if self.size == 0:
            return Layout(self.shape, (0,) * len(self.shape))
        return Layout.of(((size, 0 if size == 1 else stride) for size, stride in self.axes), self.offset)

    def attribute(self) -> np.ndarray[Any, Any]:
        """As a custom call takes it."""
        layout = self.normalised()
        return np.array([layout.offset, *layout.strides], np.int64)

    def repeated(self, outer: Sequence[int], length: int) -> "Layout":
        """This layout in each of the flat arrays, of `length` each, that lie side by side in the shape `outer`."""
        steps = tuple(stride * length for stride in Layout.dense(outer).strides)
        return Layout((*outer, *self.shape), steps + self.strides, self.offset)

    def transpose(self, order: Iterable[int]) -> "Layout":
        return Layout.of((self.axes[axis] for axis in order), self.offset)

    def broadcast_to(self, shape: Sequence[int]) -> "Layout":
        own = [(1, 0)] * (len(shape) - len(self.shape)) + self.axes
        return Layout.of(
            ((n, stride if n == size else 0) for n, (size, stride) in zip(shape, own, strict=True)), self.offset
        )

    def unbroadcast(self) -> "Layout":
        """With one element left along each axis that repeats it."""
        return Layout.of(((1 if stride == 0 and size > 0 else size, stride) for size, stride in self.axes), self.offset)

    def diagonal(self, shift: int, first: int, second: int) -> "Layout":
        (rows, down), (columns, across) = self.axes[first], self.axes[second]
        row, column = max(-shift, 0), max(shift, 0)
        others = [pair for axis, pair in enumerate(self.axes) if axis not in (first, second)]
        diagonal = (max(min(rows - row, columns - column), 0), down + across)
        return Layout.of([*others, diagonal], self.offset + row * down + column * across)

    def unfold(self, size: int, step: int, axis: int) -> "Layout":
        axes = self.axes
        length, stride = axes[axis]
        axes[axis] = (max((length - size) // step + 1, 0), stride * step)
        return Layout.of([*axes, (size, stride)], self.offset)

    def coarsest_first(self) -> list[int]:
        """The order of axes in which the places are closest to ascending."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    def inverse(self, length: int) -> "Layout | None":
        """If each of `length` places is taken once: the layout that reads them in order from a dense copy."""
        order = self.coarsest_first()
        ordered = self.transpose(order)
        if not Layout(ordered.shape, tuple(map(abs, ordered.strides))).is_identity(length):
            return None
        source = Layout.dense(self.shape).transpose(order)
        axes = [
            (size, step if stride >= 0 else -step)
            for (size, step), stride in zip(source.axes, ordered.strides, strict=True)
        ]
        return Layout.of(axes, -sum((size - 1) * step for size, step in axes if step < 0))
