"""A small feature pyramid. It keeps no batch statistics, so the images of a batch are independent."""

from typing import Any

import flax.linen as nn
from jax import Array

GROUPS = 8  # of channels that are normalised together


class Pyramid(nn.Module):
    """A residual stage for each level on the way up, and on the way down each level adds the coarser one.

    All levels have one width, which spares the lateral projections and leaves few convolutions to tune.
    """

    width: int
    levels: int  # at strides from 4, doubling
    dtype: Any
    skipped: int = 0  # how many of the finest levels are left out of the result

    @nn.compact
    def __call__(self, images: Array) -> list[Array]:
        def layer(x: Array, size: int = 3, stride: int = 1) -> Array:
            x = nn.Conv(self.width, (size, size), stride, use_bias=False, dtype=self.dtype)(x)
            return nn.GroupNorm(GROUPS, dtype=self.dtype)(x)

        x, stages = 2 * images - 1, []
        for size, stride in [(4, 4)] + [(3, 2)] * (self.levels - 1):
            x = nn.relu(layer(x, size, stride))
            x = nn.relu(x + layer(nn.relu(layer(x))))
            stages.append(x)
        stages = stages[self.skipped :]
        for i in reversed(range(len(stages) - 1)):
            _, height, width, _ = stages[i].shape
            stages[i] += stages[i + 1].repeat(2, 1).repeat(2, 2)[:, :height, :width]
        return [layer(x) for x in stages]
