"""A transformer's feed-forward block as one op."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_ops import extend

__all__ = ["feed_forward", "reference"]

_kernels = extend.load("feed_forward", __path__)


def reference(x: Array, w1: Array, b1: Array, w2: Array, b2: Array) -> Array:
    """What `feed_forward` computes, for `x` of `[..., tokens, width]`."""
    return jax.nn.gelu(x @ w1 + b1[..., None, :]) @ w2 + b2[..., None, :]


def _result(x: ShapeDtypeStruct, *weights: ShapeDtypeStruct) -> ShapeDtypeStruct:
    width, inner = x.shape[1], weights[0].shape[1]
    wanted = {"w1": (width, inner), "b1": (inner,), "w2": (inner, width), "b2": (width,)}
    for (name, shape), got in zip(wanted.items(), weights, strict=True):
        if got.shape != shape or got.dtype != x.dtype:
            raise ValueError(f"feed_forward: {name} must be {x.dtype}{list(shape)}, got {got.dtype}{list(got.shape)}.")
    return x


def _vjp(operands: Sequence[Array], cotangent: Array) -> Any:
    """It computes the hidden layer again, so the forward pass keeps nothing. XLA does these products."""
    x, w1, b1, w2, _ = operands
    bias = b1[..., None, :]
    before, through_first = jax.vjp(jnp.matmul, jnp.broadcast_to(x, cotangent.shape), w1)
    hidden = jax.nn.gelu(before + bias)
    for_hidden, for_w2 = jax.vjp(jnp.matmul, hidden, w2)[1](cotangent)  # shared weights get one sum over the batch
    back = _bias_gelu_tangent(before, bias, for_hidden)
    return *through_first(back), back.sum(-2), for_w2, cotangent.sum(-2)


def _plain_tangent(x: Array, bias: Array, tangent: Array) -> Array:
    return jax.jvp(jax.nn.gelu, (x + bias,), (jnp.ones_like(x + bias),))[1] * tangent


_bias_gelu_tangent = extend.define_op(
    "bias_gelu_tangent",
    _kernels["bias_gelu_tangent"],
    core_ranks=(0, 0, 0),
    out_shapes=lambda x, bias, tangent: x,
    plain=_plain_tangent,
    jvp=lambda operands, tangents: jax.jvp(_plain_tangent, operands, tangents)[1],  # for the second order
    cublas_workspace=0,
)

feed_forward = extend.define_op(
    "feed_forward",
    _kernels["feed_forward"],
    core_ranks=(2, 2, 1, 2, 1),
    out_shapes=_result,
    workspace=lambda x, w1, *_: x.shape[0] * w1.shape[1] * x.dtype.itemsize,
    plain=reference,
    vjp=_vjp,
    jvp=lambda operands, tangents: jax.jvp(reference, operands, tangents)[1],
    cublas_workspace=32 * 2**20,
)
