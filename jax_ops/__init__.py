"""Tuned CUDA and CPU kernels that behave like native JAX operations.

The names in `__all__` here, in `extend` and in `plot` are the whole public API. Other submodules are private.
"""

from jax_ops.core import versions as _versions  # noqa: F401

# isort: split
from jax_ops import extend
from jax_ops.collectives import send_recv
from jax_ops.core.library import export_checks, kernels
from jax_ops.core.options import options
from jax_ops.core.results import register_with_flax
from jax_ops.detection.boxes.anchors import generate_anchors
from jax_ops.detection.boxes.coder import clip_boxes, decode_boxes, encode_boxes
from jax_ops.detection.boxes.convert import convert_boxes
from jax_ops.detection.boxes.iou import box_iou
from jax_ops.detection.data import pad_ragged, to_coco
from jax_ops.detection.heads.anchored import generate_proposals, retinanet_detection_output
from jax_ops.detection.heads.detections import Detections
from jax_ops.detection.heads.multiclass import multiclass_nms
from jax_ops.detection.masks.crop import crop_masks
from jax_ops.detection.masks.matrix_nms import matrix_nms
from jax_ops.detection.masks.measure import mask_iou, masks_to_boxes
from jax_ops.detection.masks.paste import assemble_masks, paste_masks
from jax_ops.detection.nms.nms import Selection, nms, nms_from_iou
from jax_ops.detection.nms.soft import soft_nms
from jax_ops.detection.take import take_valid
from jax_ops.detection.targets.assignment import Assignment, linear_sum_assignment
from jax_ops.detection.targets.match import Matches, match_boxes
from jax_ops.detection.targets.rpn_targets import AnchorSamples, rpn_target_assign
from jax_ops.detection.targets.sample import Samples, sample_matches
from jax_ops.detection.targets.task_aligned import PointTargets, task_aligned_assign
from jax_ops.elementwise.arithmetic import add, divide, multiply, subtract
from jax_ops.elementwise.cast import cast
from jax_ops.elementwise.trees import apply_updates, cast_tree
from jax_ops.layers.resnet_unit import ConvNorm, UnitOutput, resnet_unit
from jax_ops.layers.row_conv import row_conv
from jax_ops.programs.export import export_program
from jax_ops.programs.program import Program, load_program, run_program
from jax_ops.quantization.quantize import Quantized, QuantizedPair, dequantize, fake_quantize, quantize, quantize_both
from jax_ops.sampling.perspective.perspective import Warped, roi_perspective_transform
from jax_ops.sampling.points.deform_conv import deform_conv
from jax_ops.sampling.points.deformable_attention import deformable_attention
from jax_ops.sampling.points.grid_sample import grid_sample
from jax_ops.sampling.roi_align.multiscale import multiscale_roi_align
from jax_ops.sampling.roi_align.roi_align import roi_align
from jax_ops.strided.functions import as_strided, as_strided_add, fold, unfold
from jax_ops.strided.view import View, view

__version__ = "0.2.0"

__all__ = [
    "AnchorSamples",
    "Assignment",
    "ConvNorm",
    "Detections",
    "Matches",
    "PointTargets",
    "Program",
    "Quantized",
    "QuantizedPair",
    "Samples",
    "Selection",
    "UnitOutput",
    "View",
    "Warped",
    "add",
    "apply_updates",
    "as_strided",
    "as_strided_add",
    "assemble_masks",
    "box_iou",
    "cast",
    "cast_tree",
    "clip_boxes",
    "convert_boxes",
    "crop_masks",
    "decode_boxes",
    "deform_conv",
    "deformable_attention",
    "dequantize",
    "divide",
    "encode_boxes",
    "export_checks",
    "export_program",
    "extend",
    "fake_quantize",
    "fold",
    "generate_anchors",
    "generate_proposals",
    "grid_sample",
    "kernels",
    "linear_sum_assignment",
    "load_program",
    "mask_iou",
    "masks_to_boxes",
    "match_boxes",
    "matrix_nms",
    "multiclass_nms",
    "multiply",
    "multiscale_roi_align",
    "nms",
    "nms_from_iou",
    "options",
    "pad_ragged",
    "paste_masks",
    "quantize",
    "quantize_both",
    "register_with_flax",
    "resnet_unit",
    "retinanet_detection_output",
    "roi_align",
    "roi_perspective_transform",
    "row_conv",
    "rpn_target_assign",
    "run_program",
    "sample_matches",
    "send_recv",
    "soft_nms",
    "subtract",
    "take_valid",
    "task_aligned_assign",
    "to_coco",
    "unfold",
    "view",
]
