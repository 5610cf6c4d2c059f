"""Convolution, batch normalisation, a residual and a ReLU as one layer."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core import library
from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import Checks
from jax_ops.core.convolution import Pair, as_padding, as_pair
from jax_ops.core.jit import jit
from jax_ops.core.limits import MAX_CHANNELS
from jax_ops.core.result_methods import Result
from jax_ops.core.results import result_class
from jax_ops.layers.norm import Branch, Mode, normalize_and_add, statistics

_check = Checks("resnet_unit")


@result_class
class ConvNorm(Result):
    """The weights of a convolution, and those of the batch normalisation after it.

    Attributes:
        kernel: `[kh, kw, Cin / groups, Cout]`.
        scale: `[Cout]`, like the rest.
        bias: Added after scaling.
        mean: The running mean. Like `var`, it gets no gradient.
        var: The running variance, which is the biased one.
    """

    kernel: Array
    scale: Array
    bias: Array
    mean: Array
    var: Array


@result_class
class UnitOutput(Result):
    """What `resnet_unit` returns.

    Attributes:
        y: `[N, H', W', Cout]`, with the dtype of `x`.
        main: As given, with new running statistics if training.
        shortcut: Likewise, or `None` if none was given.
    """

    y: Array
    main: ConvNorm
    shortcut: ConvNorm | None


@dataclass(frozen=True)
class _Window:
    stride: Pair
    padding: tuple[Pair, Pair] | None = None  # which stands for "SAME"
    dilation: Pair = (1, 1)
    groups: int = 1


def resnet_unit(
    x: ArrayLike,
    main: ConvNorm,
    *,
    training: bool,
    residual: ArrayLike | None = None,
    shortcut: ConvNorm | None = None,
    stride: int | Sequence[int] = 1,
    shortcut_stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int | Sequence[int]] = "SAME",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    momentum: ArrayLike = 0.9,
    epsilon: ArrayLike = 1e-5,
    activation: str | None = "relu",
    axis_name: Hashable | None = None,
) -> UnitOutput:
    """`activation(bn(conv(x)) + r)`, where `r` is nothing, `residual`, or `bn(conv(residual))` with `shortcut`.

    Gradients reach `x`, the residual and the weights, and the ReLU's gradient at 0 is 0. In training they flow through
    the batch's statistics. The running statistics that you pass are constants in both modes, so their gradient is 0.
    An empty batch leaves them unchanged.

    Args:
        x: `[N, H, W, Cin]`; float16, bfloat16, float32 or float64. Kernels and the residual are converted to its
            dtype. Statistics are float32 at least.
        main: The weights for `x`.
        training: Whether to normalise by the batch's own statistics, and update the running ones.
        residual: An array with the shape of the result, or the input of `shortcut`.
        shortcut: The weights for `residual`. Its convolution has `"SAME"` padding, no dilation and one group.
        stride: One number or a pair, like `shortcut_stride` and `dilation`.
        shortcut_stride: The stride for `residual`.
        padding: `"SAME"`, `"VALID"`, one number for all sides, a number for each of height and width, or
            `((top, bottom), (left, right))`. At stride 2, torch's `padding=1` is `1`, not `"SAME"`.
        dilation: Of the kernel.
        groups: Splits the channels into this many convolutions.
        momentum: The share of the old running statistics in the new ones. It may be traced, as may `epsilon`.
        epsilon: Added to the variance.
        activation: `"relu"` or `None`.
        axis_name: An axis of `shard_map` or `vmap`, or a tuple of them, over which the statistics are also taken.
            A batch that is sharded under plain `jit` needs none.

    Returns:
        `y`, and `main` and `shortcut` with their running statistics.

    Examples:
        >>> one, zero = jnp.ones(1), jnp.zeros(1)
        >>> main = jo.ConvNorm(jnp.ones((1, 1, 1, 1)), scale=one, bias=zero, mean=zero, var=one)
        >>> out = jo.resnet_unit(jnp.array([8.0, 12.0]).reshape(2, 1, 1, 1), main, training=True, momentum=0.5)
        >>> out.y.ravel().round(3), out.main.mean, out.main.var
        (Array([0., 1.], dtype=float32), Array([5.], dtype=float32), Array([2.5], dtype=float32))
    """
    if shortcut is not None and residual is None:
        _check.fail(ValueError, "residual", "be given with shortcut, as its input", None)
    if activation is not None and not (isinstance(activation, str) and activation == "relu"):
        _check.fail(ValueError, "activation", "be 'relu' or None", repr(activation))
    groups = _check.integer("groups", groups, minimum=1)
    axes = None if axis_name is None else _check.mapped_axes("axis_name", axis_name)
    y, running = _resnet_unit(
        _check.array("x", x),
        main := _weights("main", main),
        _check.optional("residual", residual),
        shortcut := None if shortcut is None else _weights("shortcut", shortcut),
        _check.array("momentum", momentum),
        _check.array("epsilon", epsilon),
        window=_Window(
            as_pair(_check, "stride", stride),
            as_padding(_check, padding),
            as_pair(_check, "dilation", dilation),
            groups,
        ),
        shortcut_window=_Window(as_pair(_check, "shortcut_stride", shortcut_stride)),
        mode=Mode(_check.flag("training", training), activation == "relu", axes),
    )
    new = [p and replace(p, **fresh) for p, fresh in zip((main, shortcut), running, strict=True)]
    return UnitOutput(y, *new)  # type: ignore[arg-type]


def _weights(name: str, weights: Any) -> ConvNorm:
    if not isinstance(weights, ConvNorm):
        _check.fail(TypeError, name, "be a jax_ops.ConvNorm", type(weights).__name__)
    kernel, scale, bias, *running = (
        _check.array(f"{name}.{field.name}", getattr(weights, field.name)) for field in fields(ConvNorm)
    )
    # The running statistics are state. An optimiser that trained them could drive a variance below 0.
    constants = [jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x for x in running]
    return ConvNorm(kernel, scale, bias, *constants)


@jit(static_argnames=("window", "shortcut_window", "mode"))
def _resnet_unit(
    x: Array,
    main: ConvNorm,
    residual: Array | None,
    shortcut: ConvNorm | None,
    momentum: Array,
    epsilon: Array,
    *,
    window: _Window,
    shortcut_window: _Window,
    mode: Mode,
) -> tuple[Array, list[dict[str, Array]]]:
    library.check_dtype("resnet_unit", "x", x.dtype, " Convert it with .astype(jnp.float32).")
    dtype = library.computed_in(x.dtype)
    no_batch = BatchShape(_check, x, x.ndim)
    momentum, epsilon = no_batch.scalar("momentum", momentum, dtype), no_batch.scalar("epsilon", epsilon, dtype)
    convolved = _convolve("x", x, "main", main, window)
    images, height, width, channels = convolved.shape
    _check.count("the number of pixels in an image", height, width)
    _check.count("the number of channels", channels, limit=MAX_CHANNELS)

    def rows(array: Array) -> Array:
        return array.reshape(images, height * width, channels)

    def branch(array: Array, weights: ConvNorm) -> Branch:
        mean, var = (
            statistics(mode, rows(array)) if mode.training else (weights.mean.astype(dtype), weights.var.astype(dtype))
        )
        return Branch(rows(array), weights.scale.astype(dtype), weights.bias.astype(dtype), mean, var)

    branches = [branch(convolved, main)]
    if residual is not None:
        _check.float_dtype(residual=residual)
        residual, name = residual.astype(x.dtype), "residual"
        if shortcut is not None:
            residual, name = _convolve(name, residual, "shortcut", shortcut, shortcut_window), "the shortcut's result"
        _check.shape(name, residual, convolved.shape, "the convolution's result")
        branches += [] if shortcut is None else [branch(residual, shortcut)]
    plain = None if residual is None or shortcut is not None else rows(residual)
    y, _ = normalize_and_add(mode, branches, plain, epsilon)

    def blend(old: Array, new: Array) -> Array:
        kept = old.dtype if jnp.issubdtype(old.dtype, jnp.floating) and old.dtype.itemsize >= 4 else dtype
        return (momentum * old.astype(dtype) + (1 - momentum) * new).astype(kept)

    fresh: list[dict[str, Array]] = [{}, {}]
    for fields_of, weights, (*_, mean, var) in zip(fresh, (main, shortcut), branches, strict=False):
        if mode.training and weights is not None and not (isinstance(y.size, int) and y.size == 0):
            fields_of.update(mean=blend(weights.mean, mean), var=blend(weights.var, var))
    return y.reshape(convolved.shape), fresh


def _convolve(name: str, x: Array, weights_name: str, weights: ConvNorm, window: _Window) -> Array:
    kernel, groups = weights.kernel, window.groups
    if x.ndim != 4:
        _check.fail(ValueError, name, "have shape [N, H, W, C]", x.shape)
    if kernel.ndim != 4 or kernel.shape[2] * groups != x.shape[3] or kernel.shape[3] % groups or 0 in kernel.shape:
        split = f" / {groups}" if groups > 1 else ""
        expected = f"have shape [kh, kw, {x.shape[3]}{split}, Cout] to match {name} {x.shape}, with no empty axis"
        hint = f"Cout must be a multiple of {groups}. " if groups > 1 else ""
        hint += "Arrays are channels last; for torch's weights, pass weight.transpose(2, 3, 1, 0)."
        _check.fail(ValueError, f"{weights_name}.kernel", expected, kernel.shape, hint)
    for field in fields(ConvNorm):
        label, array = f"{weights_name}.{field.name}", getattr(weights, field.name)
        _check.float_dtype(**{label: array})
        if field.name != "kernel":
            _check.shape(label, array, kernel.shape[3:], f"{weights_name}.kernel {kernel.shape}")
    kernel = kernel.astype(x.dtype)
    convolve = partial(_convolution, window=window)
    sharding = jax.typeof(x).sharding
    if sharding.spec[0] is None:
        return convolve(x, kernel)
    # With explicit axes, JAX cannot infer how the kernel's gradient is sharded.
    by_image = sharding.update(spec=jax.P(sharding.spec[0]))
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        automatic = jax.sharding.auto_axes(convolve, axes=sharding.mesh.explicit_axes, out_sharding=by_image)
        y: Array = automatic(x, kernel)
    return y


def _convolution(x: Array, kernel: Array, *, window: _Window) -> Array:
    unpadded = window.padding in (None, ((0, 0), (0, 0)))
    if kernel.shape[:2] == (1, 1) and window.groups == 1 and unpadded:
        # XLA runs a matrix product faster than the same convolution, on both platforms.
        return _matrix_product(jax.lax.slice(x, (0, 0, 0, 0), x.shape, (1, *window.stride, 1)), kernel[0, 0])
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        window_strides=window.stride,
        padding=window.padding or "SAME",
        rhs_dilation=window.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=window.groups,
    )


def _matrix_product(x: Array, matrix: Array) -> Array:
    product = partial(jax.lax.dot_general, dimension_numbers=(((3,), (0,)), ((), ())))
    if x.dtype != jnp.bfloat16 or jax.__version_info__ >= (0, 12):
        return product(x, matrix)

    # XLA's CPU backend in JAX 0.11 sums the matrix's gradient in bfloat16, where a sum of ones stops at 256, unless the
    # product is float32. JAX 0.10 needs this too, for programs that it exports. On a GPU the sums are float32 already,
    # and such a product would widen the whole cotangent.
    def widened(x: Array, matrix: Array) -> Array:
        return product(x, matrix, preferred_element_type=jnp.float32).astype(x.dtype)

    y: Array = jax.lax.platform_dependent(x, matrix, cpu=widened, default=product)
    return y
