"""The benchmark's peers do the same work as the ops that they are timed against."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from benchmarks import assignment, harness, layers, peers_jax, regions, report, workloads
from benchmarks.__main__ import main
from benchmarks.rows import GROUPS
from tests.inputs import assert_close, clustered_boxes

ROWS = {row.name: row for group in GROUPS.values() for row in group}


def test_rows_have_their_own_names_and_are_like_a_target():
    assert len(ROWS) == sum(map(len, GROUPS.values()))
    assert {row.like for row in ROWS.values()} <= {None, *(row.name for row in GROUPS["targets"])}


@pytest.mark.parametrize(("microseconds", "missed"), [(7900, False), (8100, True)])
def test_many_ground_truths_are_judged_by_the_pair(microseconds, missed):
    measured = partial(harness.Measurement, bytes_moved=1000, scratch_bytes=0, floor=50)
    line = report.line(measured(ROWS["match-many"], microseconds), {"match": measured(ROWS["match"], 100)})
    assert ("missed" in line) == missed


def test_an_interrupted_run_keeps_its_rows_and_the_earlier_table(monkeypatch, tmp_path):
    def run(*rows):
        monkeypatch.setattr("sys.argv", ["benchmarks", *rows, "--out", str(tmp_path)])
        main()

    def measure(row):
        if row.name == "row-conv":
            raise KeyboardInterrupt
        return harness.Measurement(row, 100, bytes_moved=1000, scratch_bytes=0, floor=50)

    monkeypatch.setattr(harness, "measure", measure)
    run("match", "rpn-targets")
    with pytest.raises(KeyboardInterrupt):
        run("multiscale", "row-conv")

    (table,) = tmp_path.glob("*.md")
    assert "`rpn-targets`" in table.read_text()
    assert "`multiscale`" in (tmp_path / "partial" / table.name).read_text()


def test_every_target_is_also_measured_at_ten_times_its_size():
    assert [row.like for row in GROUPS["tenfold"]] == [row.name for row in GROUPS["targets"]]


@pytest.mark.parametrize(("microseconds", "scratch", "missed"), [(1000, 1e7, False), (1200, 0, True), (900, 2e7, True)])
def test_growth_is_judged_by_time_and_scratch(microseconds, scratch, missed):
    measured = partial(harness.Measurement, bytes_moved=1000, floor=50)
    small = {"match": measured(ROWS["match"], 100, scratch_bytes=1e6)}
    assert ("missed" in report.line(measured(ROWS["match-x10"], microseconds, scratch_bytes=scratch), small)) == missed


@pytest.mark.parametrize(
    "build",
    [
        partial(assignment.match, count=5),
        partial(assignment.rpn_targets, count=5),
        partial(assignment.sample, n=2050),
        partial(layers.row_conv, steps=50, channels=8),
        partial(layers.row_conv, steps=50, channels=8, gradient=True),
        partial(layers.resnet_unit, side=32, channels=(4, 16)),
        *(
            partial(op, gradient=gradient, count=20, channels=2)
            for op in (regions.multiscale, regions.perspective)
            for gradient in (None, "features", "regions")
        ),
    ],
    ids=lambda build: "-".join(map(str, [build.func.__name__, build.keywords.get("gradient", "")])),
)
def test_peers_give_our_answer(build):
    harness.check(harness.Row("small", "", build), build(True, batch=2))


@pytest.mark.parametrize("objects", [0, 4])
@pytest.mark.parametrize("anchors", [20, 600])  # fewer and more than the samples
def test_plain_targets_are_ours_with_padded_ground_truth(rng, anchors, objects):
    boxes, truths = np.split(clustered_boxes(rng, anchors + 6, per_object=100), [anchors])
    gt_valid = rng.permutation(6) < objects
    truths[~gt_valid] = np.nan

    got = peers_jax.rpn_target_assign(jnp.asarray(boxes), jnp.asarray(truths), None, gt_valid, num_samples=32)

    expected = jo.rpn_target_assign(boxes, truths, (500, 500), key=None, gt_valid=gt_valid, num_samples=32)
    assert_close(tuple(got), tuple(getattr(expected, name) for name in got._fields))


@pytest.mark.parametrize("keep_best", [False, True])
def test_plain_matches_are_ours_with_padded_proposals(rng, keep_best):
    boxes, truths = np.split(clustered_boxes(rng, 106), [100])
    masks = {"valid": rng.random(100) < 0.7, "gt_valid": np.arange(6) != 2}
    boxes[~masks["valid"]], truths[2] = 0, 0

    got = peers_jax.match_boxes(boxes, truths, keep_best=keep_best, **masks)

    expected = jo.match_boxes(boxes, truths, keep_best=keep_best, **masks)
    assert_close(tuple(got), (expected.status, expected.matched, expected.iou))


@pytest.mark.parametrize("heights", [(1, 2), (16, 64), (400, 800)])
def test_lines_of_text_are_convex_and_on_the_map(heights):
    """A void quad would cost us nothing, and a peer as much as any other."""
    features = jnp.ones((workloads.HEIGHT // 4, workloads.WIDTH // 4, 1))
    warp = partial(jo.roi_perspective_transform, features, output_size=2, spatial_scale=1 / 4)
    assert jax.vmap(warp)(workloads.text_lines(8, 64, heights)).mask.all()


def test_calls_take_turns_and_a_slow_one_runs_once(monkeypatch):
    clock, log = [0.0], []

    def call(name, seconds):
        def run():
            clock[0] += seconds

        return harness.Call(run, lambda _: log.append(name), np.asarray)

    monkeypatch.setattr(harness, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    times = harness.microseconds([call("a", 1e-3), call("slow", 0.5), call("b", 2e-2)])

    assert times == pytest.approx([1e3, 5e5, 2e4])
    assert log == ["a", "slow", "b", *["a", "b"] * 7]
