"""Printing, indexing, filtering and unpadding results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from jax_ops.core.result_methods import Batched, Padded
from tests.inputs import assert_same, f32
from tests.specs import CASES

BOXES = f32([[0, 0, 10, 10], [1, 0, 11, 10], [20, 20, 30.5, 30]])
SCORES = f32([[0.5, 0], [0.25, 0.75], [0.125, 0]])
OPS = {"nms", "multiclass_nms", "match_boxes", "sample_matches", "rpn_target_assign", "linear_sum_assignment"}
OPS |= {"task_aligned_assign", "roi_perspective_transform", "quantize", "quantize_both"}


def detect(scores=SCORES):
    return jo.multiclass_nms(BOXES, scores, 0.5, score_threshold=0.1, max_output=100)


@pytest.fixture(scope="module", params=sorted(OPS))
def batch(request):
    case = next(case for case in CASES if case.op == request.param)
    result = case.call(*case.batch(np.random.default_rng(0), 2, 3))
    assert isinstance(result, Batched)
    return result[:, :, 0] if "quantize" in case.op else result  # whose items have a batch axis of their own


def test_only_the_valid_rows_are_printed():
    assert repr(detect()).splitlines() == [
        "Detections: 3 of 100 rows valid",
        "               boxes  scores  labels  indices",
        "      [1, 0, 11, 10]    0.75       1        1",
        "      [0, 0, 10, 10]     0.5       0        0",
        "  [20, 20, 30.5, 30]   0.125       0        2",
    ]
    assert detect()._repr_html_().count("<tr>") == 4


def test_a_large_batch_prints_briefly():
    text = repr(jo.Selection(jnp.tile(jnp.arange(500), (3, 3, 1)), jnp.full((3, 3), 500)))
    assert text.startswith("Selection[0, 0]: 500 of 500 rows valid")
    assert text.endswith("  and 490 more\nand 5 more in the batch")
    assert len(text.splitlines()) < 60


def test_whatever_a_result_holds_can_be_printed(batch):
    def traced(result):
        assert repr(result) == repr(jax.eval_shape(lambda: batch))
        return 0

    jax.jit(traced)(batch)
    deleted = jax.tree.map(jnp.copy, batch)
    jax.tree.map(lambda x: x.delete(), deleted)
    others = [jax.tree.map(change, batch) for change in (lambda x: 0, lambda x: None, lambda x: x.ravel()[0])]
    for result in (batch, batch[0, 0], batch[:0], deleted, *others):
        assert repr(result).startswith(type(batch).__name__)
        assert len(repr(result).splitlines()) < 60


@pytest.mark.parametrize("key", [1, -1, (1, 2), np.s_[:, 1:], None, np.array([1, 0]), np.array([True, False])], ids=str)
def test_indexing_reaches_every_field(batch, key):
    assert_same(batch[key], jax.tree.map(lambda x: np.asarray(x)[key], batch))


def test_indexing_stays_within_the_batch_axes(batch):
    assert_same(batch[..., 2], batch[:, 2])
    assert_same(jax.jit(lambda result, i: result[i])(batch, 1), batch[1])
    assert_same(list(batch), [batch[0], batch[1]])
    for key in (2, (0, -4), (0, 0, 0)):
        with pytest.raises(IndexError):
            batch[key]
    with pytest.raises(TypeError, match="no batch axis"):
        list(batch[0, 0])


def test_filter_and_unpad_keep_the_chosen_rows(device, batch, rng):
    if not isinstance(batch, Padded):
        assert not hasattr(batch, "filter")
        return
    batch, mask = jax.device_put(batch, device), rng.random(batch.valid.shape) < 0.6
    filtered = jax.jit(type(batch).filter)(batch, mask)
    assert_same(batch.filter(np.ones(mask.shape[-1], bool)), batch)
    for i, j in np.ndindex(2, 3):
        item, chosen = filtered.unpad()[i][j], mask[i, j] & np.asarray(batch.valid[i, j])
        assert item.count == chosen.sum()
        for name in batch._COLUMNS:
            column = np.asarray(getattr(filtered, name)[i, j])
            assert type(getattr(item, name)) is np.ndarray
            assert_same(
                [getattr(item, name), column[: item.count]], [np.asarray(getattr(batch, name))[i, j][chosen]] * 2
            )
            assert (column[item.count :] == (0 if column.dtype.kind == "f" else -1)).all()


def test_a_filtered_assignment_forgets_its_dropped_pairs():
    pairs = jo.linear_sum_assignment(f32([[9, 0, 9], [9, 9, 0]])).filter(np.array([False, True]))
    assert [x.tolist() for x in jax.tree.leaves(pairs)] == [[1, -1], [2, -1], [-1, 2], [-1, -1, 1], 1, False]
    assert jo.linear_sum_assignment(np.zeros((0, 3))).filter(np.zeros(0, bool)).col_to_row.tolist() == [-1] * 3


def test_gradients_pass_through_filter_and_replace():
    def loss(scores):
        found = detect(scores)
        return found.replace(scores=found.scores * 2).filter(found.labels == 0).scores @ jnp.arange(1.0, 101)

    assert jax.grad(loss)(SCORES).tolist() == [[2, 0], [0, 0], [4, 0]]


def test_errors_say_what_to_do():
    found = detect()
    with pytest.raises(IndexError, match=r"^Detections: only its batch axes .* filter\(mask\) or unpad"):
        found[0]
    with pytest.raises(TypeError, match=r"^Detections.filter: mask must have dtype bool"):
        found.filter(found.scores)
    with pytest.raises(ValueError, match=r"^Detections.filter: mask must have shape \(100,\)"):
        found.filter(np.ones(3, bool))
    with pytest.raises(TypeError, match=r"^Detections.unpad: .* outside jax.jit"):
        jax.jit(jo.Detections.unpad)(found)
    with pytest.raises(ValueError, match=r"^multiclass_nms: .* pass scores.mT"):
        detect(SCORES.T)


def test_take_valid_takes_a_pytree_and_a_result():
    kept, labels = jo.nms(BOXES, SCORES[:, 0], 0.5), np.int32([7, 8, 9])
    assert_same(jo.take_valid((BOXES, labels), kept), (f32([BOXES[0], BOXES[2], [0] * 4]), np.int32([7, 9, 0])))
    assert_same(jo.take_valid([labels, labels], kept, fill=[-1, -2]), [np.int32([7, 9, -1]), np.int32([7, 9, -2])])
    assert_same(jo.take_valid({"a": [7, 8, 9], "b": None}, kept, fill=-1), {"a": np.int32([7, 9, -1]), "b": None})
    with pytest.raises(ValueError, match=r"^take_valid: x\['a'\] must have shape"):
        jo.take_valid({"a": jnp.ones(())}, kept)
    with pytest.raises(ValueError, match=r"^take_valid: fill must be one for all leaves"):
        jo.take_valid((BOXES, labels), kept, fill={"a": 0})
    with pytest.raises(TypeError, match=r"^take_valid: indices must .* got Matches. Pass one of its fields"):
        jo.take_valid(BOXES, jo.match_boxes(BOXES, BOXES))
