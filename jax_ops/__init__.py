"""Tuned CUDA and CPU kernels that behave like native JAX operations.

The names in `__all__` are the whole public API. Submodules are private and may change.
"""

from jax_ops.core.library import kernels
from jax_ops.detection.boxes import convert_boxes
from jax_ops.detection.iou import box_iou
from jax_ops.detection.nms import Selection, nms
from jax_ops.detection.roi_align import roi_align
from jax_ops.detection.take import take_valid

__version__ = "0.1.0"

__all__ = ["Selection", "box_iou", "convert_boxes", "kernels", "nms", "roi_align", "take_valid"]
