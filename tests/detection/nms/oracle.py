"""Greedy suppression in plain NumPy, in the dtype of the boxes."""

import numpy as np

from tests.detection.boxes.oracle import overlap


@np.errstate(invalid="ignore")
def nms(
    boxes,
    scores,
    threshold,
    *,
    max_output=None,
    labels=None,
    score_threshold=None,
    valid=None,
    eta=1.0,
    pixel_offset=False,
    rotated=False,
):
    """The padded indices, as a list."""
    assert boxes.shape[1] == 4 + rotated
    real, n = boxes.dtype.type, len(boxes)
    size = n if max_output is None else max_output
    takes_part = ~np.isnan(scores) if score_threshold is None else scores > real(score_threshold)
    if valid is not None:
        takes_part &= valid
    kept, rivals, thresholds = [], {}, {}
    for i in sorted(np.flatnonzero(takes_part).tolist(), key=lambda i: (-scores[i], i)):
        if len(kept) == size:
            break
        label = 0 if labels is None else int(labels[i])
        t, others = thresholds.setdefault(label, real(threshold)), rivals.get(label, boxes[:0])
        if not (overlap(boxes[i], others, pixel_offset=pixel_offset) > t).any():
            kept.append(i)
            rivals[label] = np.vstack([others, boxes[i]])
            if eta < 1 and t > 0.5:
                thresholds[label] = t * real(eta)
    return kept + [-1] * (size - len(kept))
