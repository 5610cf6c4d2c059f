"""Strided layouts as plain index arrays."""

import numpy as np


def places(shape, strides, offset=0):
    total = np.full(shape, offset)
    for index, stride in zip(np.indices(shape, sparse=True), strides, strict=True):
        total = total + index * stride
    return total


def add_at(x, where, updates):
    """In 64 bits."""
    wide = complex if np.iscomplexobj(updates) else int if x.dtype.kind in "biu" else float
    total = x.astype(wide).ravel()
    np.add.at(total, where.ravel(), updates.astype(wide).ravel())
    return total.reshape(x.shape)


def unfold(x, size, step=1, axis=-1):
    windows = np.lib.stride_tricks.sliding_window_view(x, size, axis)
    return windows[(slice(None),) * (axis % x.ndim) + (slice(None, None, step),)]
