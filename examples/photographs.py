"""Reading and writing the examples' pictures, with a message for each way to fail."""

from pathlib import Path

import numpy as np
import skimage
from matplotlib.figure import Figure
from PIL import Image, ImageOps


def read(path: Path) -> np.ndarray:
    """An upright float32 RGB image, from 0 to 1. What is transparent is laid on white."""
    try:
        with path.open("rb") as file:  # given a path, Pillow maps a TIFF into memory and scrambles a rotated one
            image = ImageOps.exif_transpose(Image.open(file))
        if image.mode.startswith(("I", "F")):  # grey of more than 8 bits, which Pillow's conversion would clip
            return skimage.color.gray2rgb(_deep_grey(np.asarray(image)))
        on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(on_white.convert("RGB"), np.float32) / 255
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or f"{error}. Save it as an 8-bit or 16-bit PNG."
        raise SystemExit(f"Cannot read the image {path}: {cause}") from None


def _deep_grey(values: np.ndarray) -> np.ndarray:
    """32 bits have no agreed white, so it is 1 or the largest value, whichever is more."""
    if not ((values >= 0) & (values < 2**31)).all():
        raise ValueError("some pixels are negative, NaN, or 2^31 and above")
    return values.astype(np.float32) / (65535 if values.itemsize == 2 else max(float(values.max()), 1))


def write(figure: Figure, path: Path, dpi: float) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=dpi)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot write the picture {path}: {getattr(error, 'strerror', None) or error}") from None
