"""The benchmark's peers do the same work as the ops that they are timed against."""

import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from benchmarks import harness, publish, report, workloads
from benchmarks.__main__ import main
from benchmarks.catalogue import BENCHMARKS, GROUPS, PUBLISHED, ROWS, by_group
from benchmarks.contest import Call
from benchmarks.detection.boxes import iou
from benchmarks.detection.heads.top_k import top_k, top_k_of_each
from benchmarks.detection.targets import match, rpn_targets
from benchmarks.record import Record
from benchmarks.rows import Benchmark, Row, job
from tests.inputs import assert_close, clustered_boxes

ROOT = Path(__file__).parents[1]
measured = partial(harness.Measurement, "some boxes", elements=1000, bytes_moved=4000)


def holds(name, figures, device="gpu"):
    """Judges a row, given that the target row that it is compared with takes 100 microseconds."""
    row = ROWS[name]
    return report.judge(row, Record(device, "", {row.like: measured(100, scratch_bytes=1e6), name: figures})).holds


def test_rows_have_their_own_names_and_are_like_a_target():
    assert len(ROWS) == sum(map(len, GROUPS.values()))
    assert {row.like for row in ROWS.values()} <= {None, *(row.name for row in GROUPS["targets"])}


@pytest.mark.parametrize(
    ("name", "bound", "figures"),
    [
        ("retinanet", 100, {"peers": {"torch": [9000], "jax": [2000, 700]}}),  # the fastest form of the faster peer
        ("retinanet", 230, {"peers": {"jax": [700]}, "limits": {"an empty call": 50, "a copy": 200}}),
        ("nms-tied", 700, {"peers": {"jax": [700]}}),
        ("nms-apart-100k", 300, {"elements": 5000}),
        ("cast-8", 200, {"bytes_moved": 1000}),
        ("cast-8", 400, {"elements": 2000}),
        ("cast-64", 400, {"bytes_moved": 8000}),
        ("match-one", 100, {"elements": 125, "bytes_moved": 500}),
        ("match-many", 8000, {}),
        ("match-x10", 1100, {"scratch_bytes": 1e7}),
    ],
)
def test_a_row_holds_up_to_its_bound(name, bound, figures):
    assert holds(name, measured(0.99 * bound, **figures))
    assert not holds(name, measured(1.01 * bound, **figures))


def test_scratch_may_grow_no_more_than_the_job():
    assert not holds("match-x10", measured(900, scratch_bytes=2e7))


def test_the_cpu_has_its_own_targets_and_no_rule_on_cliffs():
    assert holds("retinanet", measured(100, {"jax": [210]}), "cpu")
    assert not holds("retinanet", measured(100, {"jax": [190]}), "cpu")
    assert holds("cast-8", measured(900), "cpu")


def test_an_interrupted_run_keeps_its_rows_and_resumes(monkeypatch, tmp_path, capsys):
    timed = []

    def run(*options):
        monkeypatch.setattr("sys.argv", ["benchmarks", "match", "nms-tied", "fold", "--out", str(tmp_path), *options])
        main()

    def measure(row):
        timed.append(row.name)
        if len(timed) == 3:
            raise KeyboardInterrupt
        return measured(100, {"jax": [50]})

    monkeypatch.setattr(harness, "measure", measure)
    with pytest.raises(KeyboardInterrupt):
        run()
    (figures,) = tmp_path.iterdir()
    assert Record.load(figures).rows == dict.fromkeys(["match", "nms-tied"], measured(100, {"jax": [50]}))

    run("--resume")
    assert timed == ["match", "nms-tied", "fold", "fold"]
    assert "Missed: match, nms-tied, fold" in capsys.readouterr().out

    replace(Record.load(figures), setting="another machine").save(tmp_path)
    with pytest.raises(SystemExit, match="another machine"):
        run("--resume")


def test_publishing_gives_users_ops_and_factors_and_no_regression_rows(tmp_path):
    readme, folder = Path(shutil.copy(ROOT / "README.md", tmp_path)), tmp_path / "docs" / "speed"
    record = Record("gpu", "a card", dict.fromkeys(ROWS, measured(100, {"torch": [4200], "jax": [900, 50]})))
    with pytest.raises(SystemExit, match="lacks nms-1k"):
        publish.publish(replace(record, rows={}), tmp_path)

    publish.publish(record, tmp_path)

    page = (folder / "gpu.md").read_text()
    line = "| `cast` | some boxes, to bfloat16 | 100 | 4,200 (**42x**) | 50 (**0.50x**) |"
    assert f"{line}  |\n" in page
    assert f"{line}\n" in readme.read_text()
    assert page.count("some boxes") == len(PUBLISHED) == len(GROUPS["targets"] + GROUPS["uses"])
    assert list(Record.load(folder / "gpu.json").rows) == [row.name for row in PUBLISHED]

    publish.publish(record, tmp_path, without=["cast"])
    assert "| `cast` |" not in (folder / "gpu.md").read_text() + readme.read_text()
    assert "cast" not in Record.load(folder / "gpu.json").rows


def test_every_target_is_also_measured_at_ten_times_its_size():
    assert [row.like for row in GROUPS["tenfold"]] == [row.name for row in GROUPS["targets"]]


@pytest.fixture
def small_images(monkeypatch):
    monkeypatch.setattr(workloads, "anchor_levels", lambda retinanet: workloads.pyramid((32, 128), 1, 4))
    monkeypatch.setattr(workloads, "anchored_head", workloads.anchored_head.__wrapped__)
    monkeypatch.setattr(workloads, "CLASSES", 4)


@pytest.mark.parametrize(
    "small",
    [pytest.param(x, id=f"{module}-{x.name}") for module, benchmark in BENCHMARKS.items() for x in benchmark.checks],
)
def test_peers_give_our_answer(monkeypatch, small_images, small):
    """Where a contest chooses its forms by device, both choices are checked on the device that is present."""
    asked = []

    def by_device(**choices):
        asked.append(forms)
        return choices[forms]

    for name, module in list(sys.modules.items()):
        if name.startswith("benchmarks.") and hasattr(module, "by_device"):
            monkeypatch.setattr(module, "by_device", by_device)
    for forms in ("gpu", "cpu"):
        contest = small.build(True)
        assert contest.peers["jax"]
        if not small.with_torch:
            contest.peers.pop("torch", None)
        harness.check(f"{small.name} with the {forms}'s forms", contest)
        if not asked:
            break


def test_every_benchmark_checks_its_peers():
    assert BENCHMARKS
    assert [module for module, benchmark in BENCHMARKS.items() if not benchmark.checks] == []


def test_an_unknown_group_and_a_repeated_name_are_refused():
    with pytest.raises(ValueError, match=r"benchmarks\.new: no group is named 'target'"):
        by_group({"new": Benchmark({"target": []}, [])})
    with pytest.raises(ValueError, match="several rows are named fold"):
        by_group(BENCHMARKS | {"new": Benchmark({"others": [ROWS["fold"]]}, [])})


def test_a_measurement_has_the_size_that_ran_and_both_limits(monkeypatch):
    monkeypatch.setattr(harness, "microseconds", lambda calls: [call.wait(call.run()) is not None for call in calls])
    found = harness.measure(Row("small", "", job(iou.contest, n=30, m=20)))
    assert (found.size, found.elements, found.bytes_moved) == ("30 x 20 boxes", 800, 3200)
    assert found.limits.keys() == {"an empty call", "a copy"}


@pytest.mark.parametrize("lengths", [(5000, 1234), (333, 7)])
def test_chunked_top_k_is_exact(rng, lengths):
    lists = [rng.permutation(n).astype(np.float32) for n in lengths]
    together = jax.jit(top_k_of_each, static_argnums=(1, 2, 3))(lists, 10, 16, 4)
    for x, shared in zip(lists, together, strict=True):
        best = np.argsort(-x)[:10]
        for values, indices in (shared, jax.jit(top_k, static_argnums=(1, 2, 3))(x, 10, 16, 4)):
            assert indices[: len(x)].tolist() == best.tolist()
            assert values[: len(x)].tolist() == x[best].tolist()


@pytest.mark.parametrize("objects", [0, 4])
@pytest.mark.parametrize("anchors", [20, 600])  # fewer and more than the samples
def test_plain_targets_are_ours_with_padded_ground_truth(rng, anchors, objects):
    boxes, truths = np.split(clustered_boxes(rng, anchors + 6, per_object=100), [anchors])
    gt_valid = rng.permutation(6) < objects
    truths[~gt_valid] = np.nan

    got = jax.jit(partial(rpn_targets.rpn_target_assign, num_samples=32))(boxes, truths, None, gt_valid)

    expected = jo.rpn_target_assign(boxes, truths, (500, 500), key=None, gt_valid=gt_valid, num_samples=32)
    assert_close(tuple(got), tuple(getattr(expected, name) for name in got._fields))


@pytest.mark.parametrize("keep_best", [False, True])
def test_plain_matches_are_ours_with_padded_proposals(rng, keep_best):
    boxes, truths = np.split(clustered_boxes(rng, 106), [100])
    masks = {"valid": rng.random(100) < 0.7, "gt_valid": np.arange(6) != 2}
    boxes[~masks["valid"]], truths[2] = 0, 0

    got = jax.jit(partial(match.match_boxes, keep_best=keep_best))(boxes, truths, **masks)

    expected = jo.match_boxes(boxes, truths, keep_best=keep_best, **masks)
    assert_close(tuple(got), (expected.status, expected.matched, expected.iou))


@pytest.mark.parametrize("heights", [(1, 2), (16, 64), (400, 800)])
def test_lines_of_text_are_convex_and_on_the_map(heights):
    """A degenerate quad would cost us nothing, and a peer as much as any other."""
    features = jnp.ones((workloads.HEIGHT // 4, workloads.WIDTH // 4, 1))
    transform = partial(jo.roi_perspective_transform, features, output_size=2, spatial_scale=1 / 4)
    assert jax.vmap(transform)(workloads.text_lines(8, 64, heights)).mask.all()


def test_calls_alternate_and_a_slow_one_runs_once(monkeypatch):
    clock, log = [0.0], []

    def call(name, seconds):
        def run():
            clock[0] += seconds

        return Call(run, lambda _: log.append(name), np.asarray)

    monkeypatch.setattr(harness, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    times = harness.microseconds([call("a", 1e-3), call("slow", 0.5), call("b", 2e-2)])

    assert times == pytest.approx([1e3, 5e5, 2e4])
    assert log == ["a", "slow", "b", *["a", "b"] * 7]
