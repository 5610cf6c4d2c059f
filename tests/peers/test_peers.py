"""`make test` checks a few recorded answers of each peer. `make test-peers` asks the real ones, on many inputs,
and `make test-peers ARGS=--record` records again."""

from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

import jax_ops as jo
from tests.inputs import assert_close, f32
from tests.peers import opencv_cases, paddle_cases, point_cases, scenes, torchvision_cases
from tests.peers.peer import InTorch, OpenCV, Paddle, run_ours

TOLERANCE = 2e-5  # float32 on both sides, summed in different orders

# A peer's name is that of its recording and, for Paddle, of the environment that the Makefile sets up.
PEERS = {
    "torch": point_cases.TORCH,
    "torchvision": torchvision_cases.CASES | point_cases.TORCHVISION,
    "transformers": point_cases.TRANSFORMERS,
    "paddle-2.6": paddle_cases.CASES,
    "paddle-1.8": paddle_cases.OLD_CASES,
    "opencv": opencv_cases.CASES,
}
IN_PROCESS = {name: partial(InTorch, name) for name in ("torch", "torchvision", "transformers")} | {"opencv": OpenCV}
every_case = pytest.mark.parametrize(("peer", "name"), [(peer, name) for peer in PEERS for name in PEERS[peer]])


def _recording(peer):
    return Path(__file__).with_name(f"{peer}.npz")


@pytest.fixture(scope="module")
def live(request):
    """Gives a peer by name, and starts it the first time."""

    @cache
    def start(peer):
        if peer in IN_PROCESS:
            return running.enter_context(closing(IN_PROCESS[peer]()))
        environment = request.config.rootpath / request.config.getoption("--paddle-envs") / peer
        if not (environment / ".installed").exists():
            pytest.skip(f"{peer} is not set up in {environment.parent}; `make paddle` does that, or says what it lacks")
        return running.enter_context(closing(Paddle(environment / "bin" / "python")))

    with ExitStack() as running:
        yield start


@every_case
def test_matches_the_recording(device, peer, name):
    with np.load(_recording(peer)) as recording:
        inputs, outputs = (
            [recording[key] for key in recording if key.startswith(f"{name}.{side}.")] for side in ("in", "out")
        )
    assert outputs, "this case has no recording: run `make test-peers ARGS=--record`"
    assert_close(run_ours(PEERS[peer][name], inputs), outputs, TOLERANCE)


@pytest.mark.peers
@every_case
def test_matches_the_peer(device, rng, live, peer, name):
    case = PEERS[peer][name]
    for n in [1, 7, 200] * 5:
        arrays = case.make(rng, n)
        assert_close(run_ours(case, arrays), live(peer).answer(case, arrays), TOLERANCE)


@pytest.mark.peers
@pytest.mark.parametrize("peer", PEERS)
def test_the_recording_is_what_the_peer_answers(request, live, peer):
    fresh = {}
    for name, case in PEERS[peer].items():
        inputs = case.make(np.random.default_rng(0), 8)
        for side, arrays in (("in", inputs), ("out", live(peer).answer(case, inputs))):
            fresh |= {f"{name}.{side}.{i}": x for i, x in enumerate(arrays)}
    if request.config.getoption("--record"):
        np.savez_compressed(_recording(peer), version=live(peer).version, **fresh)
    with np.load(_recording(peer)) as recording:
        assert_close(fresh, {key: recording[key] for key in recording if key != "version"}, TOLERANCE)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("boxes", "pixel_offset", "ours", "theirs"),
    [
        pytest.param([[0, 0, 0, 9], [0.25, 0, 0.25, 9]], True, 1, 2, id="less-than-a-pixel-apart"),
        pytest.param([[0, 0, 1, 9], [0.5, 0, 0.3, 9]], True, 2, 1, id="less-than-a-pixel-wide"),
        pytest.param([[5, 5, 5, 5], [5, 5, 5, 5]], False, 2, 1, id="empty-twins"),
    ],
)
def test_paddle_keeps_another_number_of_degenerate_boxes(live, boxes, pixel_offset, ours, theirs):
    """The cases stay clear of these pairs, and docs/migrating.md lists them."""
    boxes, scores = f32([boxes]), f32([[[0.9, 0.8]]])
    options = {"score_threshold": 0.0, "nms_top_k": -1, "keep_top_k": -1, "background_label": -1, "nms_threshold": 0.5}
    inputs = {"BBoxes": boxes, "Scores": scores}
    (rows,) = live("paddle-2.6")("multiclass_nms", inputs, "Out", normalized=not pixel_offset, nms_eta=1.0, **options)
    assert len(rows) == theirs
    assert jo.multiclass_nms(boxes, scores.swapaxes(1, 2), 0.5, pixel_offset=pixel_offset).count == ours


# The cases stay clear of the departures below too.
_ANCHORS = f32([[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]])


def _paddle_labels(paddle, objects, **options):
    """The label that each of `_ANCHORS` is scored with."""
    inputs = f32([objects]), np.zeros((1, len(objects)), np.int32), f32([[99, 99, 1]])
    scored, labels, *_ = paddle_cases.assign_targets(paddle, _ANCHORS, *inputs, 8, **options)
    return dict(zip(scored.tolist(), labels.ravel().tolist(), strict=True))


def _our_labels(objects, **options):
    found = jo.rpn_target_assign(_ANCHORS, f32(objects), (99, 99), key=None, pixel_offset=True, **options)
    return dict(zip(found.indices[found.valid].tolist(), found.status[found.valid].tolist(), strict=True))


@pytest.mark.peers
@pytest.mark.parametrize("peer", ["paddle-2.6", "paddle-1.8"])
def test_paddle_makes_a_poor_best_match_negative(live, peer):
    objects = [[0, 0, 9, 9], [22, 2, 24, 4]]
    assert _paddle_labels(live(peer), objects) == {0: 1, 1: 0, 2: 0}
    assert _our_labels(objects) == {0: 1, 1: 1, 2: 0}


@pytest.mark.peers
@pytest.mark.parametrize("peer", ["paddle-2.6", "paddle-1.8"])
def test_paddle_matches_every_anchor_to_an_object_that_overlaps_none(live, peer):
    objects = [[0, 0, 9, 9], [80, 80, 89, 89]]
    assert _paddle_labels(live(peer), objects, iou=(0.7, 0.0)) == {0: 1, 1: 1, 2: 1}  # or negatives would overwrite
    assert _our_labels(objects, negative_iou=0.0) == {0: 1}


@pytest.mark.peers
def test_torchvision_rounds_the_share_of_positives_in_float64():
    import torch
    import torchvision

    sampler = torchvision.models.detection._utils.BalancedPositiveNegativeSampler(100, 0.29)
    assert sampler([torch.ones(50)])[0][0].sum() == 28
    matches = jo.match_boxes(_ANCHORS[[0] * 50], _ANCHORS)
    assert jo.sample_matches(matches, key=None, num_samples=100, positive_fraction=0.29).count == 29


@pytest.mark.peers
def test_torchvision_matches_every_anchor_to_an_object_that_overlaps_none():
    import torch
    import torchvision

    objects = f32([[0, 0, 9, 9], [80, 80, 89, 89]])
    matcher = torchvision.models.detection._utils.Matcher(0.5, 0.4, allow_low_quality_matches=True)
    assert matcher(torchvision.ops.box_iou(torch.tensor(objects), torch.tensor(_ANCHORS))).tolist() == [0, 0, 0]
    assert jo.match_boxes(_ANCHORS, objects).matched.tolist() == [0, -1, -1]


@pytest.mark.peers
def test_paddle_drops_some_of_a_quads_outline(rng, live):
    x, quads = scenes.maps_and_quads(rng, 200, scale=1)
    x, quads = np.tile(x, (1, 1, 30, 30)), 20 * quads  # the larger the coordinates, the more they round
    theirs = paddle_cases.warp(live("paddle-1.8"), x, quads, (5, 12))[1]
    ours = np.asarray(jo.roi_perspective_transform(x, quads, (5, 12), layout="NCHW").mask)
    assert (ours >= theirs).all()
    assert ours.sum() > theirs.sum()


@pytest.mark.peers
def test_paddle_samples_a_quad_that_is_not_convex(live):
    x, quads = np.ones((1, 1, 10, 10), np.float32), f32([[[[0, 0], [9, 0], [4, 4], [0, 9]]]])
    assert paddle_cases.warp(live("paddle-1.8"), x, quads, (5, 5))[0].any()
    assert not jo.roi_perspective_transform(x, quads, (5, 5), layout="NCHW").values.any()


@pytest.mark.peers
def test_torch_gives_nan_for_an_infinite_coordinate():
    import torch

    x, grid = f32([[[[10, 20, 30, 40]]]]), f32([[[[np.inf, 0]]]])
    assert torch.nn.functional.grid_sample(torch.tensor(x), torch.tensor(grid), align_corners=False).isnan()
    assert jo.grid_sample(x, grid, layout="NCHW") == 0
