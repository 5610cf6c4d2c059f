"""The rules for every op, applied to each case of the ops' specs.

A rule that outside ops obey too has its trial in `jax_ops/extend/trials.py`. The others are written here.
"""

import dataclasses
import inspect
import re
from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jax_ops as jo
from jax_ops.core.options import chosen_implementation
from jax_ops.extend import derivative_trials, trials
from jax_ops.extend.subject import Subject
from jax_ops.extend.trials import collectives
from tests.gradients import floating_leaves, of_floats, repeatable_options, sums_repeat, with_gradients
from tests.inputs import assert_close, assert_same
from tests.specs import CASES


@cache
def compiled(call):
    """Tests that use one shape share one compilation."""
    return jax.jit(with_gradients(call))


@dataclasses.dataclass(frozen=True)
class Row(Subject):
    """Stricter than check_op: the op takes batch axes itself, items are random, and answers must be closer."""

    draw: Callable

    def batch(self, *shape):
        return self.draw(*shape)

    def batched(self, axes=1):
        return self.op

    def with_gradients(self, function):
        return with_gradients(function)

    def in_one_call(self, batch):
        return compiled(self.op)(*batch)

    def compare(self, got, expected, other, *, exactly=False, only_gradients=False):
        (assert_same if (exactly or self.tolerance == 0) and sums_repeat(jax.default_backend()) else assert_close)(
            got, expected
        )


def name_of(case):
    return case.name


with_kernels = pytest.mark.parametrize("case", [case for case in CASES if case.kernels], ids=name_of)


@pytest.fixture(params=CASES, ids=name_of)
def case(request):
    return request.param


@pytest.fixture
def row(case, rng):
    """Makes the case a subject for the trials, with `n` boxes, rois or rows in an item."""

    def make(n=5, **changes):
        args, draw = case.batch(np.random.default_rng(0), n=n), partial(case.batch, rng, n=n)
        return dataclasses.replace(Row(case.call, args, None, "cpu", ["cpu", "cuda"], None, draw), **changes)

    return make


def kernel_calls(function, *args):
    return jax.jit(function).lower(*args).compile().as_text().count('custom_call_target="jax_ops_')


def expected_calls(case):
    return 0 if chosen_implementation.value == "xla" else case.kernels


def cpu_mesh(shape, names, kind):
    return jax.make_mesh(shape, names, (kind,) * len(names), devices=jax.devices("cpu")[: int(np.prod(shape))])


def test_every_public_op_has_a_row():
    functions = {name for name in jo.__all__ if inspect.isfunction(getattr(jo, name))}
    take_no_arrays = {"export_checks", "generate_anchors", "kernels", "options", "load_program", "register_with_flax"}
    have_no_batch_axes = {"export_program", "run_program", "send_recv", "pad_ragged", "to_coco"}
    assert {case.op for case in CASES} == functions - take_no_arrays - have_no_batch_axes


@pytest.mark.kernels
def test_every_kernel_is_reached_by_a_row(rng):
    text = "".join(jax.jit(with_gradients(case.call)).lower(*case.batch(rng)).as_text() for case in CASES)
    assert set(re.findall(r"custom_call @jax_ops_(\w+)", text)) == {kernel.op for kernel in jo.kernels()}


def test_eager_and_jit_agree(case, device, row):
    subject = row(tolerance=0)
    trials.jit(subject)
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(case.call(*subject.args)))
    with jax.disable_jit():
        assert_close(case.call(*map(jnp.asarray, subject.args)), subject.results)


def test_results_are_arrays_or_frozen_dataclasses(case, rng):
    result = case.call(*case.batch(rng))
    if not isinstance(result, jax.Array):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(result, dataclasses.fields(result)[0].name, None)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(result)} <= set(case.dtypes)


def test_x64_changes_nothing(case, device, rng):
    args = case.batch(rng, 2)
    expected = with_gradients(case.call)(*args)
    with jax.enable_x64(True):
        (assert_same if sums_repeat(jax.default_backend()) else assert_close)(
            with_gradients(case.call)(*args), expected
        )


def test_works_under_strict_promotion(case, rng):
    args = case.batch(rng, 2)
    run = with_gradients(case.call)
    expected = run(*args)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_same(run(*args), expected)


def test_batch_axes_and_nested_vmap_match_a_loop(case, device, rng, row):
    run = with_gradients(case.call)
    trials.nested_vmap(row(), run, jax.vmap(run, in_axes=1, out_axes=1), wrap=lambda eager: eager)
    assert kernel_calls(jax.vmap(jax.vmap(case.call)), *case.batch(rng, 2, 3)) == expected_calls(case)


def test_partly_mapped_vmap_matches_a_loop(case, device, rng, row):
    """The batch size equals the box count, so a confused axis would raise no error."""
    trials.partly_mapped(row(n=5), size=5)
    args = case.batch(rng, 5)
    for mapped in trials.partial_maps(case.call, len(args)):
        assert kernel_calls(mapped, *args) == expected_calls(case)


def test_batch_axes_of_size_1_broadcast_without_a_copy(case, device, rng):
    """Every second operand is shared along the first axis, and the others along the second."""
    whole = case.batch(rng, 4, 2)
    if len(whole) == 1 or not case.broadcasts:
        return
    is_key = [x.dtype == np.uint32 for x in whole]
    args = [x if is_key[i] else x[:, :1] if i % 2 else x[:1] for i, x in enumerate(whole)]
    got, gradients = compiled(case.call)(*args)
    copies = [np.broadcast_to(x, like.shape) for x, like in zip(args, whole, strict=True)]
    expected, of_copies = compiled(case.call)(*copies)
    assert_close(got, expected)
    for gradient, of_copy in zip(gradients, of_copies, strict=True):
        shared = tuple(axis for axis in (0, 1) if gradient.shape[axis] == 1)
        assert_close(gradient, np.asarray(of_copy).sum(shared, keepdims=True))
    if expected_calls(case):
        text = jax.jit(case.call).lower(*args).as_text()
        assert re.search(r"custom_call @jax_ops_.* : \(.*tensor<(1x2|4x1)x", text)


def test_inside_control_flow(device, row):
    trials.control_flow(row())


@pytest.mark.parametrize("case", [case for case in CASES if case.differentiable], ids=name_of)
def test_second_order_inside_a_loop(device, row):
    derivative_trials.second_order_in_a_loop(row(n=3))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2)], ids=str)
def test_stays_sharded_under_jit(row, kind, mesh_shape):
    names = ("a", "b")[: len(mesh_shape)]
    sharding = NamedSharding(cpu_mesh(mesh_shape, names, kind), P(*names))
    result, gradients = trials.sharded_under_jit(row(), sharding, 4, 2)
    moved = [gradient for gradient in gradients if gradient.any()]  # XLA replicates a constant 0
    assert all(leaf.sharding.is_equivalent_to(sharding, leaf.ndim) for leaf in jax.tree.leaves((result, moved)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_stays_sharded_with_a_shared_operand(case, rng, kind):
    """Only the shared operand's gradient needs communication."""
    mesh = cpu_mesh((4,), ("a",), kind)
    args = case.batch(rng, 8)
    if len(args) == 1:
        return
    args[0] = args[0][0]
    mapped = jax.vmap(case.call, (None, *[0] * (len(args) - 1)))
    placed = [jax.device_put(x, NamedSharding(mesh, P("a") if i else P())) for i, x in enumerate(args)]
    run = jax.jit(with_gradients(mapped))
    expected = run(*args)
    with jax.set_mesh(mesh):
        assert_close(run(*placed), expected)
        assert not collectives(jax.jit(mapped).lower(*placed).compile())
        assert set(collectives(run.lower(*placed).compile())) <= {"all-reduce"}


@pytest.mark.parametrize("manual", [{"a", "b"}, {"a"}], ids=["whole-mesh", "one-axis"])
def test_stays_sharded_in_shard_map(row, manual):
    """Both mesh axes split the batch, whether or not they are manual."""
    sharding = NamedSharding(cpu_mesh((2, 2), ("a", "b"), AxisType.Auto), P("a", "b"))
    trials.sharded_in_shard_map(row(), sharding, 4, 2, specs=P(*sorted(manual)), axis_names=manual)


def test_stays_sharded_in_a_program(case, rng):
    args, run = case.batch(rng, 4, 2), compiled(case.call)
    program = jo.export_program(lambda *args: jax.tree.leaves(run(*args)), *args, order=0)
    placed = jax.device_put(args, NamedSharding(cpu_mesh((2, 2), ("a", "b"), AxisType.Auto), P("a", "b")))
    sharded = jax.jit(program).lower(*placed).compile()
    assert not collectives(sharded)
    assert_close(sharded(*placed), jax.tree.leaves(run(*args)))


def test_shard_map_with_a_shared_operand(case, rng):
    mesh = cpu_mesh((4,), ("a",), AxisType.Auto)
    args = case.batch(rng, 8)
    if len(args) == 1:
        return
    args[0] = args[0][0]
    mapped = jax.vmap(case.call, (None, *[0] * (len(args) - 1)))
    sharded = jax.shard_map(mapped, mesh=mesh, in_specs=(P(), *[P("a")] * (len(args) - 1)), out_specs=P("a"))
    assert_close(jax.jit(with_gradients(sharded))(*args), with_gradients(mapped)(*args))


def test_a_sharded_core_axis_is_gathered(case, rng):
    mesh = cpu_mesh((2,), ("a",), AxisType.Auto)
    args = case.batch(rng, 2, n=6)
    even = [x.ndim > 1 and x.shape[1] % 2 == 0 for x in args]
    placed = jax.device_put(args, [NamedSharding(mesh, P(None, "a") if split else P()) for split in even])
    run = jax.jit(with_gradients(case.call))
    assert_close(run(*placed), run(*args))


@pytest.mark.parametrize("case", [case for case in CASES if case.smooth], ids=name_of)
def test_gradients_to_second_order(case, device, rng, x64):
    args = [x.astype(np.promote_types(x.dtype, float)) if x.dtype.kind in "fc" else x for x in case.batch(rng, 2, n=3)]
    narrowed, floats = of_floats(case.call, args)
    if case.differentiable:
        smooth = jax.jit(lambda *floats: floating_leaves(narrowed(*floats)))
        check_grads(smooth, floats, order=2, modes=["fwd", "rev"], eps=1e-6, atol=1e-5, rtol=1e-5)
        return

    def total(*floats):
        return sum(leaf.sum() for leaf in jax.tree.leaves(narrowed(*floats)))

    def loss(*floats):  # a selection is a constant, so only the second factor is differentiated
        return total(*floats) * floats[0].sum()

    for derivative in (jax.grad, jax.jacfwd):
        assert_same(derivative(loss)(*floats), np.full(floats[0].shape, float(total(*floats))))


@pytest.mark.parametrize("shape", [(0,), (2, 0)], ids=str)
def test_empty_batch(device, row, shape):
    trials.empty_batch(row(), shape)


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_empty_items_give_padding(case, device, rng, batch):
    result, gradients = jax.jit(with_gradients(case.call))(*case.batch(rng, *batch, n=0))
    for leaf in jax.tree.leaves((result, gradients)):
        assert leaf.shape[: len(batch)] == batch
        assert set(leaf.ravel().tolist()) <= ({0, -1} if leaf.dtype == jnp.int32 else {0})


def test_hostile_values_stay_in_their_batch_item(device, row):
    trials.hostile_values(row(n=20))


def test_unaligned_operands(device, row):
    trials.unaligned(row())


def test_results_repeat_bit_for_bit(case, device, rng, row):
    options = repeatable_options(device)
    run = jax.jit(with_gradients(case.call), compiler_options=options) if options else compiled(case.call)
    trials.repeatable(row(op=run, args=case.batch(rng, 2, n=300)))


def test_cpu_and_gpu_agree(gpu, row):
    trials.platforms_agree(row(n=50))


def test_exports_for_both_platforms_with_a_symbolic_batch(device, row):
    trials.export(row())


@with_kernels
def test_the_plain_form_agrees_with_the_kernel(case, device, rng, row):
    batch, run = case.batch(rng, 3, n=20), compiled(case.call)
    with jo.options(implementation="kernel"):
        expected = run(*batch)
    with jo.options(implementation="xla"):
        assert "custom_call @jax_ops_" not in run.lower(*batch).as_text()
        assert_close(run(*batch), expected)
        trials.hostile_values(row(n=20))


@with_kernels
def test_exports_for_every_platform_without_float64(case, rng):
    run, batch, checks = compiled(case.call), case.batch(rng, 2), jo.export_checks()
    with jo.options(implementation="auto"):
        elsewhere = run.trace(*batch).lower(lowering_platforms=("tpu", "rocm")).as_text()
        leaves = jax.jit(lambda *batch: jax.tree.leaves(run(*batch)))
        everywhere = jax.export.export(leaves, platforms=("cpu", "cuda", "tpu"), disabled_checks=checks)(*batch)
    assert not re.search(r"custom_call @jax_ops_|[<x]f64>", elsewhere)
    assert "custom_call @jax_ops_" in everywhere.mlir_module()


@pytest.mark.parametrize("case", [case for case in CASES if not case.any_shape], ids=name_of)
def test_a_wrong_shape_names_the_op(case, rng):
    args = case.batch(rng, 2)
    args[0] = np.concatenate([args[0], args[0]], axis=0 if len(args) > 1 else -1)
    with pytest.raises(ValueError, match=rf"^{case.op}: [\w.\[\]]+ must .*, got [(\d]"):
        case.call(*args)
