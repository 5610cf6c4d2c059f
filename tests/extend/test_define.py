import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jax_ops as jo
from jax_ops import extend
from tests.extend import rules
from tests.gradients import with_gradients
from tests.inputs import assert_close, assert_same, normal, python

X, FACTOR = np.arange(3, dtype=np.float32), np.float32(2)
WAYS = {
    "transpose": rules.bilinear,
    "jvp": lambda define: define(jvp=rules.jvp),
    "vjp": lambda define: define(vjp=rules.vjp),
    "both": lambda define: define(jvp=rules.jvp, vjp=rules.vjp),
}


@pytest.mark.parametrize("way", WAYS)
def test_gradients_with_broadcast_batch_axes(device, rng, x64, define, way):
    op, args = WAYS[way](define), (normal(rng, 2, 1, 5, dtype=float), normal(rng, 3, dtype=float))
    assert_close(with_gradients(op)(*args), with_gradients(rules.reference)(*args))
    check_grads(op, args, order=2, modes=["rev"] if way == "vjp" else ["fwd", "rev"])


@pytest.mark.parametrize("way", ["transpose", "vjp"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_stays_sharded_with_a_shared_operand(rng, define, way, kind):
    mesh, x = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu")), normal(rng, 8, 5)
    run, placed = jax.jit(with_gradients(WAYS[way](define))), jax.device_put(x, NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        got, text = run(placed, FACTOR), run.lower(placed, FACTOR).compile().as_text()
    assert_close(got, with_gradients(rules.reference)(x, FACTOR))
    assert "all-gather" not in text


@pytest.mark.parametrize("way", ["transpose", "jvp", "both"])
def test_vmap_over_the_tangents_alone(define, way):
    def derivatives(op):
        return jax.jacfwd(op, (0, 1))(X, FACTOR), jax.hessian(lambda *args: (op(*args) ** 2).sum(), (0, 1))(X, FACTOR)

    assert_close(derivatives(WAYS[way](define)), derivatives(rules.reference))


def test_attributes_scratch_optional_operands_and_several_results(define):
    echo = define(
        "echo",
        core_ranks=(0, 0),
        out_shapes=lambda x, y, **_: (ShapeDtypeStruct((7,), x.dtype), ShapeDtypeStruct((), np.int32)),
        workspace=lambda x, y, *, count, **_: count,
        vjp=lambda operands, cotangents, **_: (cotangents[0].sum(-1) + (cotangents[1] is None), None),
    )
    attributes = {"flag": True, "count": 33, "rate": 0.25, "word": "five!", "sizes": [1, 2**40], "gains": (1, 0.5)}
    with jax.default_device(jax.devices("cpu")[0]):
        for other in (None, X):
            values, scratch = echo(X, other, **attributes)
            assert values.tolist() == [[1, 33, 0.25, 5, 2**40, 0.5, other is not None]] * 3
            assert (scratch >= 33).all()
        assert jax.grad(lambda x, y: echo(x, y, **attributes)[0].sum(), (0, 1))(1.0, 1.0) == (8, 0)
        assert echo(X, X, **attributes | {"rate": 3})[0][0, 2] == 3
        with pytest.raises(Exception, match=r"echo: attribute flag: .* read as bool, int64_t and double"):
            jax.block_until_ready(echo(X, X, **attributes | {"flag": 1}))
        with pytest.raises(Exception, match="echo: attribute rate is missing"):
            jax.block_until_ready(echo(X, X, **{name: x for name, x in attributes.items() if name != "rate"}))


@pytest.mark.parametrize(
    "shapes", [[(), (), ()], [(1000,)] * 3, [(7, 1, 33), (5, 33), (7, 5, 1)], [(0, 3), (3,), ()]], ids=str
)
def test_an_elementwise_op_of_three_complex_operands(device, rng, define, shapes):
    blend, (a, b, c) = define("blend", core_ranks=(0, 0, 0)), (normal(rng, *s, dtype=np.complex64) for s in shapes)
    assert_close(blend(a, b, c, share=0.5), a * b + c / 2)


def test_a_capsule_is_a_handler(device, define, kernels):
    op = define(targets={platform: jax.ffi.pycapsule(each.address) for platform, each in kernels["scale"].items()})
    assert_same(op(X, FACTOR), 2 * X)


def test_a_saved_program_needs_the_op_defined(define, tmp_path):
    op = define(vjp=rules.vjp)
    jo.export_program(op, X, FACTOR, order=1).save(tmp_path / "program")
    assert jax.grad(lambda factor: jo.load_program(tmp_path / "program")(X, factor).sum())(FACTOR) == 3
    result = python(["-c", f"import jax_ops; jax_ops.load_program({str(tmp_path / 'program')!r})"])
    assert f"calls ops from define_op: {op.__name__}. First import" in result.stderr


def test_a_name_is_taken_unless_replaced(kernels, tmp_path):
    def define(targets, **options):
        return extend.define_op("nms", targets, core_ranks=(1, 0), out_shapes=lambda x, _: x, **options)

    first = define(kernels["scale"])  # our own names are apart
    with pytest.raises(ValueError, match=r"the name 'nms' is taken\. Choose another, or pass replace=True"):
        define(kernels["scale"])
    jo.export_program(define(kernels["scale"], replace=True), X, FACTOR, order=0).save(tmp_path / "program")
    other = define(kernels["blend"], replace=True)
    assert_same(first(X, FACTOR), 2 * X)
    with pytest.raises(ValueError, match="the kernel of nms was replaced in this process"):
        jo.export_program(other, X + 0j, 1j, order=0).save(tmp_path / "program")
    assert all("extend" not in kernel.op for kernel in jo.kernels())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "my op"}, "name must be an identifier"),
        ({"targets": {"gpu": None}}, r"targets must map 'cpu', 'cuda' or both to a handler, got \['gpu'\]"),
        ({"targets": {"cpu": print}}, r"targets\['cpu'\] must be a handler for cpu, from build or load"),
        ({"core_ranks": 1}, "core_ranks must list the rank of each"),
        ({"core_ranks": (1, -1)}, "each entry of core_ranks must be at least 0"),
        ({"out_shapes": X}, "out_shapes must be a function"),
        ({"workspace": 64}, "workspace must be a function"),
    ],
)
def test_a_wrong_definition(kernels, change, message):
    with pytest.raises((TypeError, ValueError), match=f"^define_op: {message}"):
        extend.define_op(
            **{"name": "unused", "targets": kernels["scale"], "core_ranks": (1, 0), "out_shapes": abs} | change
        )


def _call(op):
    return op(X, FACTOR)


def _grad(op):
    return jax.grad(lambda x: op(x, FACTOR).sum())(X)


def _jacfwd(op):
    return jax.jacfwd(op)(X, FACTOR)


@pytest.mark.parametrize(
    ("options", "use", "message"),
    [
        ({}, lambda op: op(X), "the call must have the 2 operands of core_ranks, got 1"),
        ({}, lambda op: op(FACTOR, FACTOR), r"operand 0 must have at least 1 axes, got \(\)\. .*correct core_ranks"),
        ({}, lambda op: op(np.ones((2, 3)), X), r"batch axes must broadcast, got \(2,\), \(3,\)"),
        ({}, lambda op: op(X.astype(int), 2), "operand 0 must have one of the dtypes float32, float64, got int32"),
        ({}, lambda op: op(X, 2), r"operand 1 must be float32\[\.\.\.\]"),
        ({}, lambda op: op(X, FACTOR, gain=np.eye(2)), "attribute gain must be a bool, int, float, str or sequence"),
        ({}, lambda op: jax.jit(lambda g: op(X, FACTOR, gain=g))(1), "gain must be static"),
        ({}, lambda op: op(X, FACTOR, absent=1), "have a name other than absent"),
        ({"core_ranks": (0, 0)}, _call, "too few axes"),
        ({"out_shapes": lambda x, _: x.shape}, _call, "out_shapes must return a jax.ShapeDtypeStruct"),
        ({"out_shapes": lambda _, factor: factor}, _call, r"result 0 must be float32\[\.\.\., 3\]"),
        ({"workspace": lambda *_: 0.5}, _call, "what workspace returns must be"),
        ({}, _grad, "no gradient rule. Pass jvp= or vjp= to define_op"),
        ({"vjp": rules.vjp}, _jacfwd, "For forward mode, also pass jvp="),
        ({"vjp": lambda _, cotangent: cotangent}, _grad, "vjp must return a tuple of 2, one for each operand"),
        ({"vjp": lambda _, c: (c[:2], None)}, _grad, r"vjp gives for operand 0 must be float32\[3\], got float32\[2\]"),
        ({"jvp": lambda _, t: jnp.float16(t[0])}, _jacfwd, r"jvp gives for result 0 must be float32\[3\], got float16"),
        ({}, lambda op: op(X, FACTOR, fault="throws"), "scale: out of cheese"),
        ({}, lambda op: op(X, FACTOR, fault="throws-int"), "scale: it threw something that is not a std::exception"),
        ({}, lambda op: op(X, FACTOR, fault="asks-for-scratch"), "it has no scratch: pass workspace="),
    ],
)
def test_a_mistake_says_what_to_do(device, define, options, use, message):
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(use(define(**options)))


def test_a_missing_transpose_is_named(define):
    inner = define()
    with pytest.raises(NotImplementedError, match=f"^{inner.__name__}: .*Pass transpose= to define_op"):
        _grad(define(jvp=lambda operands, tangents: inner(tangents[0], operands[1])))


@pytest.mark.parametrize(
    ("platform", "message"), [("cuda", "no cuda kernel .* targets need 'cuda'"), ("tpu", "not on tpu")]
)
def test_a_platform_without_a_kernel(define, kernels, platform, message):
    op = define(targets={"cpu": kernels["scale"]["cpu"]})
    with pytest.raises(NotImplementedError, match=f"^{op.__name__}: .*{message}"):
        jax.jit(op).trace(X, FACTOR).lower(lowering_platforms=(platform,))


def test_a_plain_form_serves_other_platforms_with_the_same_rules(device, rng, define):
    run, args = jax.jit(with_gradients(rules.bilinear(define))), (normal(rng, 2, 1, 5), normal(rng, 3))
    assert "custom_call" not in run.trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    with jo.options(implementation="xla"):
        assert "custom_call" not in run.lower(*args).as_text()
        assert_close(run(*args), with_gradients(rules.reference)(*args))


def test_a_plain_form_takes_one_item_with_the_attributes_and_may_call_our_ops(define):
    def plain(x, factor, *, shift):
        assert x.shape == (3,) and factor is None
        return jo.box_iou(jnp.concatenate([x * 0, x[2:]])[None].at[0, 2].set(shift), jnp.array([[0.0, 0, 4, 2]]))[0] + x

    with jo.options(implementation="xla"):
        assert define(plain=plain)(np.stack([X, X]), None, shift=2).tolist() == [[0.5, 1.5, 2.5]] * 2


def test_a_plain_form_stands_in_for_a_missing_cuda_kernel_with_a_warning(define, kernels):
    op = define(targets={"cpu": kernels["scale"]["cpu"]}, plain=rules.reference)
    with pytest.warns(RuntimeWarning, match="no cuda kernel for scale.*nvcc.*runs as plain JAX"):
        assert "custom_call" not in jax.jit(op).trace(X, FACTOR).lower(lowering_platforms=("cuda",)).as_text()


def test_a_missing_or_misshapen_plain_form_is_named(define):
    with pytest.raises(NotImplementedError, match=r"not on tpu\. It has no plain form: pass plain="):
        jax.jit(define()).trace(X, FACTOR).lower(lowering_platforms=("tpu",))
    with jo.options(implementation="xla"):
        with pytest.raises(NotImplementedError, match="It has no plain form: pass plain="):
            define()(X, FACTOR)
        with pytest.raises(TypeError, match=r"plain must return float32\[3\] for one item.*got float32\[\]"):
            define(plain=lambda x, factor: x.sum())(X, FACTOR)


@pytest.mark.parametrize(
    ("options", "args", "advice"),
    [
        ({}, (np.int8([1]), FACTOR), "add that dtype to the kernel's Declare"),
        ({}, (X, np.int32(1)), "convert it with astype"),
        ({"core_ranks": (0, 0)}, (X, FACTOR), "that core_ranks counts"),
        ({"out_shapes": lambda x, factor: factor}, (X, FACTOR), "Make out_shapes give"),
    ],
)
def test_an_authors_mistake_says_what_to_change(device, define, options, args, advice):
    with pytest.raises(Exception, match=advice):
        jax.block_until_ready(define(**options)(*args))


@pytest.mark.parametrize("label", ["out_shapes", "workspace", "plain", "jvp", "vjp"])
def test_each_function_is_named_in_its_errors(define, label):
    def run(rule):
        op = define(**{"vjp": rules.vjp, label: rule} if label != "jvp" else {label: rule})
        with jo.options(implementation="xla" if label == "plain" else "auto"):
            jax.value_and_grad(lambda x: op(x, FACTOR, epsilon=1).sum())(X)

    with pytest.raises(TypeError, match=rf"^scale_\d+: {label} must take .*epsilon.* each attribute as a keyword"):
        run(lambda first, second: first)
    with pytest.raises(TypeError, match=f"this was raised in its {label}"):
        run(lambda *_, epsilon: len(epsilon))
