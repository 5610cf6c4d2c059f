"""check_op passes right ops, and names the rule that each wrong one breaks."""

import traceback
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from jax_ops.extend import check_op
from tests.extend import rules
from tests.inputs import clustered_boxes, normal

ARGS = np.array([0.5, -1, 2, 3], np.float32), np.float32(1.5)
RULES = [
    *(
        "repeatable",
        "reference",
        "jit",
        "gradients",
        "vmap",
        "forward mode",
        "second order",
        "large batch",
        "control flow",
        "second order in a loop",
    ),
    *("sharding", "unaligned operands", "empty batch", "hostile values", "plain form", "export"),
]


def on_the_cpu(entries):
    return [
        entry.removesuffix(" on cpu") for entry in entries if entry.endswith(" on cpu") and "platforms" not in entry
    ]


@pytest.mark.parametrize("reference", [rules.reference, lambda x, factor: np.multiply(x, factor)], ids=["jax", "numpy"])
def test_a_right_op_passes_every_rule(define, reference):
    assert on_the_cpu(check_op(rules.bilinear(define), *ARGS, reference=reference).passed) == RULES


def test_what_cannot_be_tried_is_listed(define):
    assert on_the_cpu(check_op(define(vjp=rules.vjp), *ARGS).skipped) == ["reference", "forward mode", "plain form"]
    report = check_op(define(), *ARGS, reference=rules.reference)
    assert on_the_cpu(report.skipped) == [
        "gradients",
        "forward mode",
        "second order",
        "second order in a loop",
        "plain form",
    ]
    assert "has no gradient rule" in repr(report)


def test_a_gradient_of_zero_raises_no_false_alarm():
    def plain(x, shift):
        return jnp.exp(x + shift) / jnp.exp(x + shift).sum()

    assert "second order on cpu" in check_op(lambda x, shift: jax.nn.softmax(x + shift), *ARGS, reference=plain).passed


def test_options_and_the_references_own_faults(define):
    wrong = WRONG["reference"](define)
    assert "vmap on cpu" in check_op(wrong, *ARGS, reference=rules.reference, tolerance=0.01, skip=["vmap"]).skipped
    with pytest.raises(ValueError, match="each of skip must"):
        check_op(wrong, *ARGS, skip=["vamp"])
    with pytest.raises(AttributeError, match="mulitply"):
        check_op(wrong, *ARGS, reference=lambda *args: jnp.mulitply(*args))
    with pytest.raises(AssertionError, match="is bfloat16, against float32"):
        check_op(lambda x, _: jnp.bfloat16(x), *ARGS, reference=lambda x, _: jnp.asarray(x))


def test_takes_our_own_ops(rng):
    assert "vmap on cpu" in check_op(jo.nms, clustered_boxes(rng, 9), normal(rng, 9), iou_threshold=0.5).passed
    assert "second order on cpu" in check_op(jo.row_conv, normal(rng, 5, 2), normal(rng, 3, 2)).passed


def _halved(rule):
    return lambda *args: jax.tree.map(lambda x: x / 2, rule(*args))


def _wrong_curvature(define):
    return define(vjp=lambda operands, cotangent: rules.vjp(jax.lax.stop_gradient(operands), cotangent))


def _constant_under_custom_jvp(_):
    op = jax.custom_jvp(lambda *args: jax.lax.stop_gradient(rules.reference(*args)))
    op.defjvp(lambda args, tangents: (op(*args), jax.jvp(rules.reference, args, tangents)[1]))
    return op


def _traced_within(caller, then):
    """An op that is right, except where `caller` traces it."""

    def op(x, factor):
        callers = {frame.name for frame in traceback.extract_stack()}
        return then(x * factor) if caller in callers else x * factor

    return lambda _: op


def _only_when_mapped(rule):
    """An op whose rule for vmap is `rule(size, products)`."""

    def make(define):
        op = jax.custom_batching.custom_vmap(rules.reference)
        op.def_vmap(lambda size, _, *args: (rule(size, rules.reference(*args)), True))
        constant = define()  # has no gradient, so none is tried
        return lambda x, factor: constant(op(*jax.lax.stop_gradient((x, factor))), jnp.ones_like(factor) + 0 * factor)

    return make


WRONG = {
    "plain form": lambda define: define(plain=lambda x, factor: x + factor),
    "repeatable": lambda define: partial(define(), fault="drifts"),
    "reference": lambda define: lambda x, factor, op=define(): op(x, factor + 0.01),  # noqa: B008
    "jit": lambda _: lambda x, factor: x * factor + isinstance(x, jax.core.Tracer),
    "gradients": lambda define: define(vjp=_halved(rules.vjp)),
    "forward mode": lambda define: define(vjp=rules.vjp, jvp=_halved(rules.jvp)),
    "second order": _wrong_curvature,
    "vmap": lambda define: partial(define(), fault="first-item"),
    "large batch": _only_when_mapped(lambda size, y: y + (size > 1000)),
    "control flow": _traced_within("scan", lambda y: y + 1),
    "second order in a loop": _constant_under_custom_jvp,
    "sharding": _only_when_mapped(lambda _, y: jax.pure_callback(np.copy, y, y, vmap_method="broadcast_all")),
    "unaligned operands": _traced_within("sliced", jnp.flip),
    "empty batch": _only_when_mapped(lambda _, y: y + 0 * jnp.isnan(y[0])),
    "hostile values": lambda define: partial(define(), fault="leaks"),
    "export": _only_when_mapped(lambda size, y: y + 0 * int(size)),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_wrong_op_breaks_its_rule(define, rule):
    with pytest.raises(AssertionError, match=f"^check_op: .* breaks the rule '{rule}' on cpu"):
        check_op(WRONG[rule](define), *ARGS, reference=rules.reference)


@pytest.mark.parametrize("rule", ["gradients", "second order"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_finite_differences_find_a_wrong_gradient(define, rule, dtype):
    op = WRONG[rule](define)

    def narrowed(*args):
        return op(*(x.astype(np.float32) if dtype == np.float32 else x for x in args))

    with pytest.raises(AssertionError, match=f"'{rule}' on cpu. Its gradient for operand . predicts"):
        check_op(narrowed, *ARGS)


def test_a_rule_that_mixes_batch_items_is_named(define):
    def vjp(operands, cotangent):
        x, factor = operands
        return rules.reference(cotangent, factor), jnp.full_like(factor, (cotangent * x).sum())

    with pytest.raises(AssertionError, match=r"'vmap' on cpu.*core axes only"):
        check_op(define(vjp=vjp), *ARGS)


def test_a_missing_transpose_fails_and_is_not_skipped(define):
    inner = define()
    with pytest.raises(AssertionError, match=r"'gradients' on cpu.*Pass transpose="):
        check_op(define(jvp=lambda operands, tangents: inner(tangents[0], operands[1])), *ARGS)


def test_platforms_that_disagree(gpu):
    def op(x):
        return jax.lax.platform_dependent(x, cpu=lambda x: x, cuda=lambda x: x + 1)

    with pytest.raises(AssertionError, match="'platforms agree'"):
        check_op(op, np.arange(3, dtype=np.int32))
