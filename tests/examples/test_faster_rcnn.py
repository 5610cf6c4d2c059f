"""The Faster R-CNN example at a small setting, on the CPU. The tests share one setting, and so one compilation."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_ops as jo
from examples.faster_rcnn import step, train
from examples.faster_rcnn.model import Detector
from examples.training import loop, scenes, score

STEPS, BATCH, SIZE, WIDTH = 60, 4, 64, 16


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def some_scenes():
    return jax.device_get(scenes.compose(scenes.load_albums()[0], jax.random.key(0), 0, BATCH, SIZE, masks=True))


def test_held_out_scenes_use_only_held_out_digits():
    for held_out, album in enumerate(scenes.load_albums()):
        numbered = album._replace(labels=jnp.arange(len(album.labels)))
        made = jax.device_get(scenes.compose(numbered, jax.random.key(0), 0, BATCH, SIZE))
        assert ((made.labels[made.valid] >= scenes.TRAINING_DIGITS) == held_out).all()


def test_boxes_fit_the_ink():
    album = scenes.load_albums()[0]
    on_black = album._replace(photographs=0 * album.photographs)
    made = jax.device_get(scenes.compose(on_black, jax.random.key(0), 0, BATCH, SIZE))
    assert made.valid.any(1).all()
    for image, boxes, valid in zip(made.images.max(-1), made.boxes.astype(int), made.valid, strict=True):
        for x1, y1, x2, y2 in boxes[valid]:
            inside = image[y1:y2, x1:x2]
            assert min(edge.max() for edge in (inside[0], inside[-1], inside[:, 0], inside[:, -1])) > 0.35
            inside[:] = 0
        assert image.max() <= 0.5


def test_the_loss_falls(tmp_path, capsys):
    setting = f"--steps={STEPS} --batch={BATCH} --size={SIZE} --width={WIDTH} --held-out=8".split()
    history = loop.train(train.recipe(Detector(width=WIDTH), STEPS), train.parse([*setting, "--out", str(tmp_path)]))
    assert history.shape == (STEPS, len(step.LOSSES))
    first, last = history[:3].mean(0), history[-10:].mean(0)
    assert last.sum() < 0.7 * first.sum()
    for name in ("objectness", "classes"):
        assert last[step.LOSSES.index(name)] < 0.6 * first[step.LOSSES.index(name)]
    assert f"\n{STEPS:6} " in capsys.readouterr().out
    assert all((tmp_path / name).stat().st_size > 0 for name in ("loss.png", "detections.png"))


def test_a_sharded_step_equals_a_whole_one():
    model = Detector(width=WIDTH)
    state, batch = step.initial_state(model, STEPS, jax.random.key(0)), some_scenes()
    whole, expected = step.train_step(model, STEPS, state, batch)

    mesh = Mesh(np.array(jax.devices("cpu")[:4]), ("batch",))
    state = jax.device_put(state, NamedSharding(mesh, PartitionSpec()))
    batch = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("batch")))
    compiled = step.train_step.lower(model, STEPS, state, batch).compile()
    sharded, losses = compiled(state, batch)

    assert len(losses.devices()) == 4
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    # After one step, Adam's moments are multiples of the gradients and of their squares.
    for got, want in zip(jax.tree.leaves(sharded.moments), jax.tree.leaves(whole.moments), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max())
    assert "all-gather" not in compiled.as_text()


def test_the_ground_truth_scores_one_and_mistakes_zero():
    pytest.importorskip("pycocotools")
    truth = some_scenes()

    def scored(boxes, labels):
        labels = np.where(truth.valid, labels, -1)
        found = jo.Detections(boxes, 1.0 * truth.valid, labels, labels, (labels >= 0).sum(1))
        return score.average_precision(truth, found)

    assert scored(truth.boxes, truth.labels) == pytest.approx((1, 1))
    assert scored(truth.boxes, (truth.labels + 1) % 10) == (0, 0)
    assert scored(truth.boxes + SIZE, truth.labels) == (0, 0)
    assert scored(truth.boxes, -1) == (0, 0)  # nothing found


def test_the_true_masks_score_one_and_their_negatives_zero():
    pytest.importorskip("pycocotools")
    truth = some_scenes()
    rows = np.where(truth.valid, np.arange(truth.valid.shape[1]), -1)
    found = jo.Detections(truth.boxes, 1.0 * truth.valid, truth.labels, rows, truth.valid.sum(1))
    masks = jo.crop_masks(truth.masks, truth.boxes, rows, 56)
    assert score.mask_average_precision(truth, found, masks)[0] == pytest.approx(1)
    assert score.mask_average_precision(truth, found, 1 - masks) == (0, 0)


@pytest.mark.parametrize("option", ["--steps=0", "--batch=0", "--size=10", "--width=20", "--held-out=1"])
def test_a_bad_option_gets_a_message(capsys, option):
    with pytest.raises(SystemExit):
        train.parse([option])
    assert f"{option.split('=')[0]} must be " in capsys.readouterr().err


def test_an_unusable_folder_gets_a_message(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(sys, "argv", ["train", "--out", str(tmp_path / "file")])
    with pytest.raises(SystemExit, match=r"Cannot make the folder .*file: File exists"):
        train.main()
