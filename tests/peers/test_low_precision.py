"""The MX and NVFP4 bytes are torchao's where its rule is ours, and `apply_updates` takes an Equinox model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.quantization.inputs import matrix

pytestmark = pytest.mark.peers


def assert_same_bytes(ours, theirs):
    import torch

    if ours.dtype == jnp.float4_e2m1fn:
        ours = jax.lax.bitcast_convert_type(ours.reshape(len(ours), -1, 2), np.uint8)
    np.testing.assert_array_equal(np.asarray(ours).view(np.uint8), theirs.view(torch.uint8).reshape(ours.shape).numpy())


@pytest.mark.parametrize("rule", ["floor", "ceil"])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_mx_matches_torchao(device, rng, format, rule):
    import torch
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    x = matrix(rng, 256, 512, dtype=jnp.bfloat16).astype(np.float32)
    dtype = torch.float8_e4m3fn if format == "mxfp8" else torch.float4_e2m1fn_x2
    mode = ScaleCalculationMode.FLOOR if rule == "floor" else ScaleCalculationMode.RCEIL
    scales, values = to_mx(torch.tensor(x), dtype, 32, mode)
    q = jo.quantize(x, format, scale_rule=rule)
    assert_same_bytes(q.scales, scales)
    assert_same_bytes(q.values, values)


def test_nvfp4_matches_torchao(device, rng):
    """No block is so small that torchao raises its scale to 2^-6."""
    import torch
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    x = np.float32(rng.standard_normal((256, 512)) * 2 ** rng.uniform(-4, 4, (256, 1)))
    tensor_scale = per_tensor_amax_to_scale(torch.tensor(x).abs().max())
    scales, values = nvfp4_quantize(torch.tensor(x), 16, tensor_scale)
    q = jo.quantize(x, "nvfp4")
    assert float(q.tensor_scale) == pytest.approx(float(tensor_scale), rel=2e-7)
    assert_same_bytes(q.scales, scales)
    assert_same_bytes(q.values, values)


def test_an_equinox_model_takes_its_filtered_gradients(device):
    import equinox

    key = jax.random.key(0)
    model = jo.cast_tree(equinox.nn.MLP(4, 1, 8, 1, key=key), jnp.bfloat16)

    @equinox.filter_jit
    def step(model):
        grads = equinox.filter_grad(lambda model: model(jnp.ones(4, jnp.bfloat16))[0])(model)
        return jo.apply_updates(model, jax.tree.map(lambda g: g * 1024, grads), key=key)

    moved = step(model)
    assert moved.activation is model.activation
    assert moved.layers[-1].bias.dtype == jnp.bfloat16
    assert float(moved.layers[-1].bias[0]) == pytest.approx(1024, abs=8)
