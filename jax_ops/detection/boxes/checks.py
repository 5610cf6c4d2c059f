"""The argument checks of ops that take boxes."""

from typing import Any

from jax import Array

from jax_ops.core.checks import Checks


class BoxChecks(Checks):
    def boxes(
        self,
        name: str,
        x: Array,
        form: str = "[..., N, 4]",
        *,
        min_rank: int = 2,
        hint: str = "",
        rotated: bool | None = None,
    ) -> None:
        """`rotated` is the op's option of that name, if it has one."""
        if x.ndim < min_rank or x.shape[-1] != (5 if rotated else 4):
            form = form.replace("4]", "5]") if rotated else form
            self.fail(ValueError, name, f"have shape {form}", x.shape, hint + rotation_hint(x, rotated, after=hint))

    def rotated(self, rotated: Any, pixel_offset: Any = False) -> bool:
        if self.flag("rotated", rotated) and self.flag("pixel_offset", pixel_offset):
            self.fail(ValueError, "pixel_offset", "be False for rotated boxes", pixel_offset)
        return bool(rotated)


def rotation_hint(boxes: Array, rotated: bool | None, after: str = "") -> str:
    """For boxes that have the columns of the other kind."""
    if rotated is None or boxes.shape[-1:] != (4 if rotated else 5,):
        return ""
    convert = "Convert upright boxes with convert_boxes(boxes, 'xyxy', 'cxcywha')."
    return " " * bool(after) + (convert if rotated else "If they are (cx, cy, w, h, angle), pass rotated=True.")


def transposition_hint(scores: Array, boxes: Array) -> str:
    """For scores `[..., C, N]`, as many networks give them, beside boxes `[..., N, 4]` or `[..., N, C, 4]`."""
    axis = scores.ndim - 2 if boxes.ndim > scores.ndim else -2
    swapped = min(scores.ndim, boxes.ndim) >= 2 and scores.shape[-2] != boxes.shape[axis] == scores.shape[-1]
    return "If the scores are [..., C, N], transpose them: pass scores.mT." * swapped
