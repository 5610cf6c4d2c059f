"""Task-aligned assignment for one image, with whole tables of truths by points, and NumPy's `arctan2` and `power`.

Which points a truth holds is decided in the dtype of the truths. The rest is in float64.
"""

import numpy as np

from tests.detection.boxes.oracle import overlap


def _best(measure, allowed, count):
    order = np.argsort(-measure, kind="stable")
    return order[allowed[order]][:count]


def _holds(truth, points, least):
    if len(truth) == 5:
        local = (points.astype(float) - truth[:2]) @ [1, 1j] * np.exp(-1j * float(truth[4]))
        return (abs(np.stack([local.real, local.imag], -1)) <= np.maximum(truth[2:4], least) / 2).all(-1)
    size = truth[2:] - truth[:2]
    low = np.where(size < least, truth[:2] + size / 2 - least / 2, truth[:2])
    high = np.where(size < least, truth[:2] + size / 2 + least / 2, truth[2:])
    return ((points > low) & (points < high)).all(-1)


@np.errstate(all="ignore")
def assign(
    scores,
    boxes,
    points,
    gt_boxes,
    gt_labels,
    *,
    gt_valid=None,
    top_k=10,
    alpha=0.5,
    beta=6.0,
    kind=None,
    min_size=0.0,
    final_top_k=None,
    from_logits=False,
    rotated=False,
):
    kind = kind or ("probiou" if rotated else "ciou")
    dtype, scores, boxes = gt_boxes.dtype, scores.astype(float), boxes.astype(float)
    scores = 1 / (1 + np.exp(-scores)) if from_logits else scores
    q, m = np.zeros((2, len(gt_boxes), len(points)))
    claims = np.zeros(q.shape, bool)
    for g, (truth, label) in enumerate(zip(gt_boxes, gt_labels, strict=True)):
        if not 0 <= label < scores.shape[1] or (gt_valid is not None and not gt_valid[g]):
            continue
        inside = _holds(truth, points, dtype.type(min_size))
        fit, score = overlap(truth.astype(float), boxes, kind), scores[:, label]
        q[g] = np.where(inside & (fit > 0) & (rotated or overlap(truth, boxes.astype(dtype)) > 0), fit, 0)
        m[g] = np.minimum(score**alpha * q[g] ** beta, np.finfo(dtype).max)
        m[g] = np.where((q[g] > 0) & (np.minimum(score, m[g]) >= np.finfo(dtype).tiny), m[g], 0)
        claims[g, _best(m[g], m[g] > 0, top_k)] = True

    matched, targets = np.full(len(points), -1, np.int32), np.zeros(len(points))
    for a in np.flatnonzero(claims.any(0)):
        matched[a] = (q[:, a] if claims[:, a].sum() > 1 else claims[:, a]).argmax()
    for g in np.unique(matched[matched >= 0]):
        own = _best(m[g], matched == g, final_top_k)
        matched[matched == g] = -1
        matched[own] = g
        targets[own] = m[g, own] * q[g, own].max(initial=0) / (m[g, own].max(initial=0) + 1e-9)
    return {"matched": matched, "labels": np.int32(np.append(gt_labels, -1)[matched]), "scores": targets.astype(dtype)}
