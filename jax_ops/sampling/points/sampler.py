"""What is static in a call of the point ops' kernels. csrc/sampling/points/points.h describes their arrays."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

# The kernels number these in the same order.
MODES = ("bilinear", "nearest", "bicubic", "discrete")
PADDINGS = ("zeros", "border", "reflection")
COORDINATES = ("signed", "unit", "pixel")

MAX_LEVELS = 8
MAX_SIDE = 2**24  # float32 cannot tell farther pixels apart


@dataclass(frozen=True)
class Sampler:
    """How coordinates become taps, and how the map is laid out.

    Attributes:
        levels: The height, width and number of points of each level in the map's pixels. Empty for a map of one level.
        order: How often the taps' weights are differentiated in each of a point's two coordinates.
    """

    mode: str
    padding: str
    coordinates: str
    align_corners: bool = False
    channels_first: bool = False
    levels: tuple[tuple[int, int, int], ...] = ()
    order: tuple[int, int] = (0, 0)

    @property
    def degree(self) -> int:
        """That of a tap's weight, as a polynomial in either coordinate."""
        return {"bilinear": 1, "bicubic": 3}.get(self.mode, 0)

    @property
    def squares(self) -> int:
        """The number of squares of 2 x 2 taps that a point takes."""
        return 4 if self.mode == "bicubic" else 1

    def derivatives(self) -> dict[int, "Sampler"]:
        """For each coordinate in which the weights vary, the sampler that has their derivatives as its weights."""
        x, y = self.order
        raised = enumerate([(x + 1, y), (x, y + 1)])
        return {axis: replace(self, order=order) for axis, order in raised if order[axis] <= self.degree}

    def map_sizes(self, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        """The height, width, heads and channels of a map."""
        a, b, c, d = shape[-4:]
        return (c, d, a, b) if self.channels_first else (a, b, c, d)

    def attributes(self) -> dict[str, Any]:
        return {
            "mode": MODES.index(self.mode),
            "padding": PADDINGS.index(self.padding),
            "coordinates": COORDINATES.index(self.coordinates),
            "align_corners": self.align_corners,
            "channels_first": self.channels_first,
            "order_x": self.order[0],
            "order_y": self.order[1],
        } | ({"levels": np.array(self.levels, np.int64).ravel()} if self.levels else {})
