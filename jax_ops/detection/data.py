"""The way in and the way out: ground truths as padded arrays, and detections in COCO's format. Both run on the host."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jax_ops.core.checks import Checks
from jax_ops.detection.heads.detections import Detections


def pad_ragged(
    arrays: Sequence[Any], size: int | None = None, *, fill: float = 0
) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
    """Stacks arrays of different lengths, such as each image's ground truths, with padding after each.

    Args:
        arrays: Each `[n, *rest]`. Give one with no rows as an empty array, such as `np.zeros((0, 4))`. An empty list
            will do only beside an array that shows the shape and dtype of a row.
        size: The padded length, which is the longest by default. Give one, so that every batch has the same shape and
            a jitted step compiles once. A longer array raises `ValueError`.
        fill: The value of the padding, such as -1 for labels.

    Returns:
        NumPy arrays: the rows `[B, size, *rest]`, and a bool mask `[B, size]` that is false on the padding.

    Examples:
        >>> labels, valid = jo.pad_ragged([[3, 1], np.zeros(0, int), [2]], fill=-1)
        >>> labels.tolist(), valid.sum(1).tolist()
        ([[3, 1], [-1, -1], [2, -1]], [2, 0, 1])
    """
    check = Checks("pad_ragged")
    given = list(arrays)
    items = [check.concrete(f"arrays[{i}]", x) for i, x in enumerate(given)]
    if not items:
        check.fail(ValueError, "arrays", "hold at least one array", "none")
    telling = [x for x, source in zip(items, given, strict=True) if x.size or not isinstance(source, list | tuple)]
    if not telling:
        hint = "Give one with no rows as an empty array, such as np.zeros((0, 4)) or np.zeros(0, int)."
        check.fail(ValueError, "arrays", "show the shape and dtype of a row", "only empty lists", hint)
    filled = [x for x in items if x.shape[:1] != (0,)] or [max(telling, key=np.ndim)]
    for i, x in enumerate(items):
        if x.ndim == 0 or (len(x) and x.shape[1:] != filled[0].shape[1:]):
            check.fail(ValueError, f"arrays[{i}]", f"have rows of shape {filled[0].shape[1:]}", f"shape {x.shape}")
    lengths = np.array([len(x) for x in items])
    size = int(lengths.max()) if size is None else check.integer("size", size, minimum=0)
    if lengths.max() > size:
        expected = f"be at least the {lengths.max()} rows of arrays[{lengths.argmax()}]"
        check.fail(ValueError, "size", expected, size, "Raise it, or choose which rows to drop.")
    rows, valid = np.concatenate(filled), np.arange(size) < lengths[:, None]
    value = check.concrete("fill", fill)
    with np.errstate(invalid="ignore"):
        if value.ndim or (rows.dtype.kind in "biu" and value.astype(rows.dtype) != value):
            check.fail(ValueError, "fill", f"be one number that fits in {rows.dtype}", fill)
    padded = np.full((*valid.shape, *rows.shape[1:]), value, rows.dtype)
    padded[valid] = rows
    return padded, valid


def to_coco(
    detections: Detections, image_ids: Any, *, category_ids: Any = None, masks: ArrayLike | None = None
) -> list[dict[str, Any]]:
    """The valid rows as COCO results, ready for `json.dump` or for `loadRes` of `pycocotools`.

    Args:
        detections: With upright boxes, in the pixels of the original images.
        image_ids: Integers or strings, with the shape of the batch axes.
        category_ids: The data set's id for each label, as a sequence or a dict. By default it is the label.
        masks: bool `[..., K, H, W]`, as from `paste_masks`. Encoding them needs `pycocotools`.

    Returns:
        A dict for each detection, with `image_id`, `category_id`, `bbox` as `[x, y, w, h]`, `score`, and with masks,
        `segmentation`.

    Examples:
        >>> found = jo.multiclass_nms(jnp.array([[1, 2, 4, 8]]), jnp.array([[0, 0.5]]), 0.5, score_threshold=0.1)
        >>> jo.to_coco(found, 42, category_ids=[1, 3])
        [{'image_id': 42, 'category_id': 3, 'bbox': [1.0, 2.0, 3.0, 6.0], 'score': 0.5}]
    """
    check = Checks("to_coco")
    if not isinstance(detections, Detections):
        hint = "Pass the padded result of the whole batch, not what unpad() gives." * isinstance(detections, list)
        check.fail(TypeError, "detections", "be a Detections", type(detections).__name__, hint)
    boxes, scores, labels, valid = (
        check.concrete("detections", getattr(detections, name)) for name in ("boxes", "scores", "labels", "valid")
    )
    if boxes.shape[-1] != 4:
        check.fail(ValueError, "detections", "have upright boxes, which are all that COCO has", boxes.shape)
    ids = np.asarray(image_ids)
    if ids.shape != valid.shape[:-1]:
        check.fail(ValueError, "image_ids", f"have the shape {valid.shape[:-1]} of the batch", ids.shape)
    bitmaps = None if masks is None else check.concrete("masks", masks)
    if bitmaps is not None and (bitmaps.shape[:-2] != valid.shape or bitmaps.dtype != bool):
        expected = f"be bool[{', '.join(map(str, valid.shape))}, H, W]"
        check.fail(ValueError, "masks", expected, f"{bitmaps.dtype}{list(bitmaps.shape)}", "See paste_masks.")

    results = []
    for row in map(tuple, np.argwhere(valid)):
        x1, y1, x2, y2 = boxes[row].tolist()
        result = {
            "image_id": ids.item(row[:-1]),
            "category_id": _category(check, category_ids, int(labels[row])),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": float(scores[row]),
        }
        results.append(result if bitmaps is None else result | {"segmentation": _run_lengths(bitmaps[row])})
    return results


def _category(check: Checks, category_ids: Any, label: int) -> Any:
    known = category_ids is None or label in (
        category_ids if isinstance(category_ids, dict) else range(len(category_ids))
    )
    if not known:
        check.fail(ValueError, "category_ids", f"have an entry for the label {label}", f"{len(category_ids)} entries")
    return label if category_ids is None else np.asarray(category_ids[label]).item()


def _run_lengths(bitmap: np.ndarray[Any, Any]) -> dict[str, Any]:
    encoded = importlib.import_module("pycocotools.mask").encode(np.asfortranarray(bitmap, np.uint8))
    return {"size": list(bitmap.shape), "counts": encoded["counts"].decode()}
