"""`make test` checks a few recorded answers of torchvision. `make test-peers` asks the real one, on many inputs,
and `make test-peers ARGS=--record` records again."""

from pathlib import Path

import numpy as np
import pytest

from tests.inputs import assert_close
from tests.peers.cases import CASES, run_ours, run_theirs

RECORDING = Path(__file__).with_name("torchvision.npz")
TOLERANCE = 2e-5  # float32 on both sides, summed in different orders


@pytest.mark.parametrize("name", CASES)
def test_matches_the_recording(device, name):
    with np.load(RECORDING) as recording:
        inputs, outputs = (
            [recording[key] for key in recording if key.startswith(f"{name}.{side}.")] for side in ("in", "out")
        )
    assert_close(run_ours(CASES[name], inputs), outputs, TOLERANCE)


@pytest.mark.peers
@pytest.mark.parametrize("name", CASES)
def test_matches_torchvision(device, rng, name):
    for n in [1, 7, 200] * 5:
        arrays = CASES[name].make(rng, n)
        assert_close(run_ours(CASES[name], arrays), run_theirs(CASES[name], arrays), TOLERANCE)


@pytest.mark.peers
def test_the_recording_is_what_torchvision_answers(request):
    import torchvision

    fresh = {}
    for name, case in CASES.items():
        inputs = case.make(np.random.default_rng(0), 8)
        for side, arrays in (("in", inputs), ("out", run_theirs(case, inputs))):
            fresh |= {f"{name}.{side}.{i}": x for i, x in enumerate(arrays)}
    if request.config.getoption("--record"):
        np.savez_compressed(RECORDING, version=f"torchvision {torchvision.__version__}", **fresh)
    with np.load(RECORDING) as recording:
        assert_close(fresh, {key: recording[key] for key in recording if key != "version"}, TOLERANCE)
