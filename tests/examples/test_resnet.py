"""The ResNet example, with a narrow random network in place of the pretrained one."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jax_ops as jo
from examples import hub
from examples.resnet import classify, model, picture, saliency
from tests.inputs import assert_close, normal


def narrow_weights(rng):
    def conv(size, before, after):
        return {"weight": normal(rng, after, before, size, size) / np.float32(size * before**0.5)}

    def norm(channels):
        one, zero = np.ones(channels, np.float32), np.zeros(channels, np.float32)
        return {"weight": one, "bias": zero, "running_mean": zero, "running_var": one}

    weights = {"conv1": conv(7, 3, 4), "bn1": norm(4), "fc": {"weight": normal(rng, 7, 4), "bias": normal(rng, 7)}}
    for stage in range(1, 5):
        block = {"conv1": conv(3, 4, 4), "bn1": norm(4), "conv2": conv(3, 4, 4), "bn2": norm(4)}
        weights[f"layer{stage}"] = {
            "0": block | ({"downsample": {"0": conv(1, 4, 4), "1": norm(4)}} if stage > 1 else {})
        }
    return weights


def test_a_second_process_explains_the_saved_model(rng, request, tmp_path, monkeypatch, capsys):
    weights, images, path = narrow_weights(rng), picture.load(None), tmp_path / "new" / "model.jaxops"
    (tmp_path / model.FILE).touch()
    monkeypatch.setattr(hub, "read", lambda _: weights)
    monkeypatch.setattr("sys.argv", ["classify", "--weights", str(tmp_path), "--program", str(path)])
    classify.main()
    logits = model.forward(weights, images)
    assert f"class {logits.argmax()}" in capsys.readouterr().out.splitlines()[1]
    assert_close(jo.load_program(path)(images), logits, 2e-3)  # a GPU multiplies in TF32

    command = [sys.executable, "-m", "examples.resnet.saliency", "--program", path, "--out", tmp_path / "map.png"]
    printed = subprocess.check_output(command, cwd=request.config.rootpath, text=True)
    assert f"map.png for class {logits.argmax()}" in printed
    assert (tmp_path / "map.png").stat().st_size > 0


def test_saliency_is_where_the_model_looks():
    (b,) = jax.export.symbolic_shape("b")
    program = jo.export_program(
        lambda x: x[:, 1, 2] * np.float32([1, -9, 6]), jax.ShapeDtypeStruct((b, 2, 3, 3), np.float32), order=1
    )
    label, found = saliency.explain(program, np.ones((1, 2, 3, 3), np.float32))
    assert label == 2
    assert_close(found, np.array([[0, 0, 0], [0, 0, 2]]))


def test_wrong_files_get_a_message(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=r"Cannot find .*model\.safetensors\. The folder must hold"):
        model.load(tmp_path)
    (tmp_path / model.FILE).write_text("weights")
    monkeypatch.setattr(hub, "read", lambda _: {})
    with pytest.raises(SystemExit, match=r"as timm/resnet18\.a1_in1k: 'conv1' is missing"):
        model.load(tmp_path)
    monkeypatch.setattr("sys.argv", ["saliency", "--program", str(tmp_path / model.FILE)])
    with pytest.raises(SystemExit, match="is not a jax_ops program"):
        saliency.main()
