"""`make test` checks a few recorded answers of each peer. `make test-peers` asks the real ones, on many inputs,
and `make test-peers ARGS=--record` records again."""

from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import jax_ops as jo
from tests.inputs import assert_close, f32
from tests.peers import paddle_cases, torchvision_cases
from tests.peers.peer import Paddle, Torchvision, run_ours

TOLERANCE = 2e-5  # float32 on both sides, summed in different orders

# A peer's name is that of its recording and, for Paddle, of the environment that the Makefile sets up.
PEERS = {"torchvision": torchvision_cases.CASES, "paddle-2.6": paddle_cases.CASES, "paddle-1.8": paddle_cases.OLD_CASES}
every_case = pytest.mark.parametrize(("peer", "name"), [(peer, name) for peer in PEERS for name in PEERS[peer]])


def _recording(peer):
    return Path(__file__).with_name(f"{peer}.npz")


@pytest.fixture(scope="module")
def live(request):
    """Gives a peer by name, and starts it the first time."""

    @cache
    def start(peer):
        if peer == "torchvision":
            return running.enter_context(closing(Torchvision()))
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
