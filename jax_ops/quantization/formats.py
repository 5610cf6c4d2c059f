"""The formats of `quantize`, and the blocks and rules for scales that each allows."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ops.core.checks import Checks

WHOLE = -1  # the side of a block that spans its axis
E4M3, E5M2, E2M1, E8M0, FLOAT32 = map(
    np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn, jnp.float8_e8m0fnu, np.float32)
)
# In the order of `ValueType` and `ScaleRule` in csrc/quantization/quantize.h.
VALUE_TYPES = (E4M3, E5M2, E2M1)
RULES = ("given", "exact", "ceil", "mx_ceil", "mx_floor", "nvfp4")

Block = tuple[int, int]


@dataclass(frozen=True)
class _Format:
    """The first block and the first rule are the defaults."""

    values: np.dtype[Any]
    blocks: tuple[Block, ...]
    rules: dict[str, str]  # from the argument `scale_rule` to one of `RULES`


_FLOAT8_BLOCKS = ((WHOLE, WHOLE), (1, WHOLE), (1, 128), (128, 128))
_FLOAT8_RULES, _MX_RULES = {"exact": "exact", "ceil": "ceil"}, {"ceil": "mx_ceil", "floor": "mx_floor"}
_FORMATS = {
    "e4m3": _Format(E4M3, _FLOAT8_BLOCKS, _FLOAT8_RULES),
    "e5m2": _Format(E5M2, _FLOAT8_BLOCKS, _FLOAT8_RULES),
    "mxfp8": _Format(E4M3, ((1, 32),), _MX_RULES),
    "mxfp4": _Format(E2M1, ((1, 32),), _MX_RULES),
    "nvfp4": _Format(E2M1, ((1, 16), (16, 16)), {}),
}
SIDES = sorted({side for each in _FORMATS.values() for block in each.blocks for side in block})


@dataclass(frozen=True)
class Recipe:
    """How a matrix is quantized."""

    values: np.dtype[Any]
    block: Block
    rule: str

    @property
    def largest(self) -> float:
        return float(jnp.finfo(self.values).max)

    @property
    def scales(self) -> np.dtype[Any]:
        return E4M3 if self.rule == "nvfp4" else E8M0 if self.rule.startswith("mx") else FLOAT32

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The number of blocks along each axis."""
        return block_count(rows, self.block[0]), block_count(columns, self.block[1])


def block_count(length: int, side: int) -> int:
    return 1 if side == WHOLE else -(-length // side)


def recipe_for(check: Checks, name: Any, block: Any, scale_rule: Any, *, has_scale: bool) -> Recipe:
    chosen = _FORMATS[check.choice("format", name, _FORMATS)]
    sides = chosen.blocks[0] if block is None else check.integer_tuple("block", block)
    if sides not in chosen.blocks:
        check.fail(ValueError, "block", f"be one of {', '.join(map(str, chosen.blocks))} for {name}", sides)
    if has_scale and name.startswith("mx"):
        check.fail(ValueError, "scale", f"be None for {name}, whose scales come from its blocks", "a scale")
    if scale_rule is not None and (has_scale or not chosen.rules):
        check.fail(ValueError, "scale_rule", "be None for nvfp4, and with a given scale", repr(scale_rule))
    if scale_rule is not None:
        rule = chosen.rules[check.choice("scale_rule", scale_rule, chosen.rules)]
    else:
        rule = "nvfp4" if not chosen.rules else "given" if has_scale else next(iter(chosen.rules.values()))
    return Recipe(chosen.values, (sides[0], sides[1]), rule)
