"""The choice between a kernel and its plain form."""

import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from jax_ops.core import implementation, library
from tests.inputs import assert_close, assert_same, clustered_boxes, f32, normal, python

BOXES = f32([[0, 0, 4, 2], [0, 0, 2, 2]])


@pytest.fixture(autouse=True)
def _by_default():
    with jo.options(implementation="auto"):
        yield


def calls(function, *args, platform="cpu"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text().count("custom_call @jax_ops")


def test_the_option_reaches_a_function_that_is_already_jitted(device):
    run = jax.jit(lambda boxes: jo.box_iou(boxes, boxes))
    for name, count in (("auto", 1), ("xla", 0), ("kernel", 1)):
        with jo.options(implementation=name):
            assert run(BOXES).tolist() == [[1, 0.5], [0.5, 1]]
            assert run.lower(BOXES).compile().as_text().count('custom_call_target="jax_ops') == count


@pytest.mark.parametrize(
    "op",
    [
        lambda x: jo.roi_align(x, x[0] * 2, 2),
        lambda x: jo.row_conv(x, x[0]),
        lambda x: jo.multiply(x, x[0]),
        lambda x: jo.resnet_unit(x[None], jo.ConvNorm(x[:1, None].repeat(2, 2), *x[0], *x[1] ** 2), training=True).y,
    ],
    ids=["transposed", "fused", "arithmetic", "several stages"],
)
def test_a_block_inside_a_function_holds_for_its_derivatives(rng, op):
    def second_order(name):
        def loss(x):
            with jo.options(implementation=name):
                return (op(x) ** 2).sum()

        return jax.grad(lambda x: jax.grad(jax.jit(loss))(x).sum())

    x = normal(rng, 3, 2, 4)
    assert calls(second_order("xla"), x) == 0
    with jo.options(implementation="xla"):
        inside = calls(second_order("kernel"), x)
    assert inside == calls(second_order("kernel"), x) > 0


def test_one_function_can_mix_the_two():
    def both(boxes):
        with jo.options(implementation="xla"):
            plain = jo.box_iou(boxes, boxes)
        return plain + jo.box_iou(boxes, boxes)

    assert calls(both, BOXES) == 1
    assert calls(both, BOXES, platform="tpu") == 0


def test_the_option_belongs_to_a_thread():
    found = []

    def count():
        found.append(calls(jo.box_iou, BOXES, BOXES))

    for name in ("xla", "kernel"):
        with jo.options(implementation=name):
            (thread := threading.Thread(target=count)).start()
            thread.join()
    assert found[0] == found[1]


def test_asking_for_kernels_raises_on_another_platform():
    with jo.options(implementation="kernel"), pytest.raises(NotImplementedError, match=r"^box_iou: .* not on rocm\."):
        calls(jo.box_iou, BOXES, BOXES, platform="rocm")


def test_a_gpu_without_kernels_warns_once_and_runs_the_plain_form(monkeypatch):
    monkeypatch.setattr(library, "why_missing", lambda *_: "This card is too old. Use a newer one.")
    monkeypatch.setattr(implementation, "_warned", set())
    with pytest.warns(RuntimeWarning, match="too old. Use a newer one. Until then it runs as plain JAX") as caught:
        assert [calls(jo.box_iou, BOXES, BOXES[:n], platform="cuda") for n in (1, 2)] == [0, 0]
    assert len(caught) == 1
    with jo.options(implementation="kernel"), pytest.raises(NotImplementedError, match="This card is too old"):
        calls(jo.box_iou, BOXES, BOXES, platform="cuda")
    jax.clear_caches()


@pytest.mark.parametrize(("value", "expected"), [(" XLA ", "False"), ("", "True"), ("fast", "must be one of 'auto'")])
def test_the_environment_sets_the_default(value, expected):
    code = "import jax, jax_ops as jo; x = jax.numpy.ones((1, 4)); "
    code += "print('custom_call' in jax.jit(jo.box_iou).lower(x, x).as_text())"
    done = python(["-c", code], JAX_OPS_IMPLEMENTATION=value)
    assert expected in done.stdout + done.stderr


def test_an_unknown_implementation_is_refused():
    with pytest.raises(ValueError, match="options: implementation must be one of 'auto', 'kernel', 'xla', got 'cuda'"):
        jo.options(implementation="cuda").__enter__()


def test_ops_work_inside_platform_dependent(device, rng):
    def total(x, name="auto"):
        with jo.options(implementation=name):
            return jo.box_iou(x, x).sum()

    def by_platform(branch):
        chosen = partial(jax.lax.platform_dependent, cpu=branch, cuda=branch, default=total)
        return jax.jit(jax.vmap(jax.value_and_grad(chosen)))

    boxes, strict = clustered_boxes(rng, 2, 6), by_platform(partial(total, name="kernel"))
    expected = jax.vmap(jax.value_and_grad(total))(boxes)
    assert_close(strict(boxes), expected)
    assert calls(strict, boxes, platform="tpu") == 0
    assert_close(jax.lax.platform_dependent(jnp.asarray(boxes[0]), cpu=total, default=total), expected[0][0])
    export = jax.export.export(by_platform(total), platforms=("tpu", "cpu", "cuda"), disabled_checks=jo.export_checks())
    assert_close(export(boxes).call(boxes), expected)


def test_a_program_keeps_the_implementation_that_it_was_exported_with(device, tmp_path):
    platforms = ("tpu", "cuda", "rocm", "cpu", "a_plugin")
    for name, count in (("auto", 2), ("xla", 0)):
        with jo.options(implementation=name):
            jo.export_program(jo.box_iou, BOXES, BOXES, platforms=platforms, order=1).save(tmp_path / "iou")
        program = jo.load_program(tmp_path / "iou")
        assert program.platforms == platforms
        assert calls(program, BOXES, BOXES, platform="tpu") == count  # XLA drops the other platforms' branches
        assert program(BOXES, BOXES).tolist() == [[1, 0.5], [0.5, 1]]
        got, expected = (jax.grad(lambda a, f=f: f(a, BOXES + 0.5).sum())(BOXES) for f in (program, jo.box_iou))
        np.testing.assert_allclose(got, expected, 1e-6)


@pytest.mark.parametrize(("op", "dtype"), [(jo.divide, np.float32), (jo.multiply, jnp.bfloat16)])
def test_a_plain_form_in_a_program_leaves_out_terms_that_nobody_asked_for(op, dtype):
    """The square root has an infinite derivative at 0, and the plain forms' work on bits must not hide the zero."""

    def function(x, y, z):
        return op(x, y), z * 2

    platforms = ["cpu", "cuda", "tpu"]
    x, y, z = jnp.array([[1, 2], [2, 4], [0, 0]], dtype)

    def derivatives(function):
        def total(x):
            a, b = function(x, y, z)
            return a + jnp.sqrt(b)

        pull = jax.vjp(lambda x: function(x, y, z)[0], x)[1]
        return jax.jvp(total, (x,), (x,)), jax.jvp(pull, (x,), (y,))

    assert_close(derivatives(jo.export_program(function, x, y, z, platforms=platforms)), derivatives(function))


def test_a_plain_form_takes_a_symbolic_batch_under_x64(device, rng, x64):
    shape, boxes = jax.export.symbolic_shape("b, 3, 4"), clustered_boxes(rng, 2, 3)
    with jo.options(implementation="xla"):
        program = jo.export_program(lambda x: jo.box_iou(x, x), jax.ShapeDtypeStruct(shape, np.float32), order=0)
    assert_same(program(boxes), jo.box_iou(boxes, boxes))
