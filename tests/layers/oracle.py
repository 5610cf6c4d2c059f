"""The fused layers as plain loops and formulas, in float64."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np


def row_conv(x, kernel, cotangent, length):
    """One sequence's result, and the gradients for `x` and `kernel`."""
    x, kernel, cotangent = (np.asarray(a, float) for a in (x, kernel, cotangent))
    result, for_x, for_kernel = np.zeros_like(x), np.zeros_like(x), np.zeros_like(kernel)
    length = min(max(int(length), 0), len(x))
    with np.errstate(invalid="ignore"):
        for k in range(min(len(kernel), length)):
            result[: length - k] += x[k:length] * kernel[k]
            for_x[k:length] += cotangent[: length - k] * kernel[k]
            for_kernel[k] = (x[k:length] * cotangent[: length - k]).sum(0)
    return result, for_x, for_kernel


def _conv(x, kernel, stride, padding="SAME", dilation=1, groups=1):
    """A sum of shifted matrix products."""
    stride, dilation = np.broadcast_to(stride, 2), np.broadcast_to(dilation, 2)
    sizes, spans = np.array(x.shape[1:3]), (np.array(kernel.shape[:2]) - 1) * dilation + 1
    if padding == "SAME":
        total = np.maximum((-(-sizes // stride) - 1) * stride + spans - sizes, 0)
        padding = np.stack([total // 2, total - total // 2], 1)
    padding = np.broadcast_to(0 if isinstance(padding, str) else padding, (2, 2))
    x = jnp.pad(x, [(0, 0), *padding.tolist(), (0, 0)])
    height, width = (np.array(x.shape[1:3]) - spans) // stride + 1
    total = 0
    for i, j in np.ndindex(kernel.shape[:2]):
        seen = x[:, i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]][:, :height, :width]
        pairs = zip(jnp.split(seen, groups, 3), jnp.split(kernel[i, j], groups, 1), strict=True)
        total += jnp.concatenate([a @ b for a, b in pairs], 3)
    return total


def resnet_unit(x, main, *, training, residual=None, shortcut=None, stride=1, shortcut_stride=1, **options):
    """`y`, and each branch's running mean and variance. It is `jax.numpy`, so JAX gives its derivatives."""
    momentum, epsilon = options.pop("momentum", 0.9), options.pop("epsilon", 1e-5)
    activation, running = options.pop("activation", "relu"), []

    def norm(c, p):
        p = replace(p, mean=jax.lax.stop_gradient(p.mean), var=jax.lax.stop_gradient(p.var))
        mean, var = (c.mean((0, 1, 2)), c.var((0, 1, 2))) if training else (p.mean, p.var)
        running.append([momentum * old + (1 - momentum) * new for old, new in ((p.mean, mean), (p.var, var))])
        return (c - mean) / jnp.sqrt(var + epsilon) * p.scale + p.bias

    y = norm(_conv(x, main.kernel, stride, **options), main)
    if residual is not None:
        y += residual if shortcut is None else norm(_conv(residual, shortcut.kernel, shortcut_stride), shortcut)
    return jax.nn.relu(y) if activation else y, running
