"""The registry, the loader and the handlers' own checks."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import extend
from jax_ops.core import library
from jax_ops.core.checks import Checks
from tests.inputs import python
from tests.specs import CASES


def test_both_platforms_have_the_same_kernels():
    cpu, cuda = ({(k.op, k.dtypes) for k in jo.kernels() if k.platform == name} for name in ("cpu", "cuda"))
    assert ("roi_align", ("float16", "bfloat16", "float32", "float64", "bool", "uint8")) in cpu
    assert cuda == (set() if library.describe("cuda").startswith("none") else cpu)


def test_the_module_prints_versions_platforms_and_kernels():
    output = python(["-m", "jax_ops"]).stdout
    for expected in (f"jax_ops {jo.__version__}", f"jax {jax.__version__}", "cuda kernels:", repr(jo.kernels())):
        assert expected in output


def test_import_starts_no_backend():
    code = "import jax, jax_ops; jax.config.update('jax_num_cpu_devices', 3); print(jax.device_count())"
    assert python(["-c", code]).stdout == "3\n"


def import_with_library(folder, platform, content):
    """Code that imports jax_ops from a copy in which one platform's library holds `content`, or is missing."""
    name = f"_kernels.{platform}.so"
    entries = {path.name: path for place in jo.__path__[::-1] for path in Path(place).iterdir() if path.name != name}
    for path in entries.values():
        (folder / path.name).symlink_to(path.absolute())
    if content is not None:
        (folder / name).write_bytes(content)
    return f"""if True:
        import importlib.util, sys
        spec = importlib.util.find_spec("jax_ops")
        spec.submodule_search_locations = [{str(folder)!r}]
        jo = sys.modules["jax_ops"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(jo)
    """


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "It was built without CUDA: "), (b"junk", "failed to load ({}/_kernels.cuda.so: ")],
)
@pytest.mark.kernels
def test_a_missing_cuda_library_is_explained_on_first_gpu_use(tmp_path, content, message):
    code = """
        import jax, numpy as np
        boxes = np.float32([[0, 0, 1, 1]])
        print(jo.box_iou(boxes, boxes))
        lower = lambda x: jax.jit(jo.box_iou).trace(x, x).lower(lowering_platforms=("cuda",)).as_text()
        print("jax_ops_box_iou" in lower(boxes) + lower(boxes.repeat(2, 0)))
        with jo.options(implementation="kernel"):
            lower(boxes)
    """
    result = python(["-W", "always", "-c", import_with_library(tmp_path, "cuda", content) + code])
    assert result.stdout == "[[1.]]\nFalse\n"
    explained = [line for line in result.stderr.splitlines() if "box_iou: jax_ops has no kernels for cuda" in line]
    (warning,), error = [line for line in explained if "RuntimeWarning: " in line], explained[-1]
    assert "runs as plain JAX" in warning and error.startswith("NotImplementedError: ")
    assert all(message.format(tmp_path) in line and "reinstall it from source" in line for line in (warning, error))


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "jax_ops has no compiled kernels here"), (b"junk", "jax_ops' CPU library failed to load")],
)
def test_a_missing_cpu_library_is_explained_on_import(tmp_path, content, message):
    result = python(["-c", import_with_library(tmp_path, "cpu", content)])
    assert result.stderr.splitlines()[-1].startswith(f"ImportError: {message}")


def test_a_jaxlib_older_than_the_headers_is_refused_before_any_handler_is_registered(tmp_path):
    content, count = re.subn(rb"jaxlib=0(\.\d)", rb"jaxlib=9\1", library.path_of("cpu").read_bytes())
    assert count == 1
    watch = "import jax; jax.ffi.register_ffi_target = print\n"
    result = python(["-c", watch + import_with_library(tmp_path, "cpu", content)])
    assert result.stdout == ""
    assert re.match(
        r"ImportError: jax_ops was built against jaxlib 9\.\S+ and cannot run on the older jaxlib 0\.\S+ Run `pip",
        result.stderr.splitlines()[-1],
    )


def test_the_kit_holds_every_file_that_it_includes():
    root = Path(extend.include_dir())
    files = [root / "jax_ops.h", *root.glob("csrc/**/*.*"), *root.glob("xla_ffi/**/*.*")]
    included = {name for path in files for name in re.findall(r'#include "(.*)"', path.read_text())}
    assert "csrc/common/launch.cuh" in included
    assert [name for name in included if not (root / name).is_file()] == []


def test_every_instruction_set_gives_the_same_bits():
    code = """if True:
        import hashlib, jax, jax_ops as jo, numpy as np
        rng = np.random.default_rng(0)
        boxes = np.sort(rng.uniform(0, 12, (300, 2, 2)), 1).reshape(-1, 4)
        results = [jo.nms(boxes, rng.random(300), 0.5).indices, jo.box_iou(boxes, boxes, kind="diou")]
        for dtype in ("float16", "bfloat16", "float32"):
            features = jax.numpy.asarray(rng.normal(size=(12, 12, 87)), dtype)
            pooled, pull = jax.vjp(lambda x, rois: jo.roi_align(x, rois, 3), features, boxes)
            results += [pooled, *pull(pooled)]
        for dtype in ("complex64", "complex128"):
            with jax.enable_x64(True):
                x, y = rng.normal(size=(2, 40, 100)).view(complex).astype(dtype)
                for op in (jo.multiply, jo.divide):
                    z, pull = jax.vjp(op, x, y[0])
                    results += [z, *pull(z)]
                for target in ("float8_e4m3fn", "bfloat16", "int8"):
                    results += [jo.cast(x.real, target, rounding="stochastic", key=jax.random.key(0))]
        print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in results)).hexdigest())
    """
    (digest,) = {python(["-c", code], JAX_OPS_MAX_CPU_ISA=isa).stdout for isa in ("baseline", "avx2", "avx512")}
    assert len(digest.strip()) == 64


@pytest.mark.parametrize(
    ("b", "attributes", "message"),
    [
        (np.zeros((2, 3), np.float32), {}, r"operand 1 must be float32\[..., 2, 4\]"),
        (np.zeros((2, 4), np.int32), {}, r"operand 1 must be float32\[..., 2, 4\]"),
        (np.zeros((3, 4), np.float32), {}, r"result 0 must be float32\[..., 2, 3\]"),
        (np.zeros((2, 4), np.float32), {"kind": 9}, "unknown kind of IoU"),
        (np.zeros((2, 4), np.float32), {"absent": 2}, "operand 1 is missing"),
    ],
)
def test_a_malformed_custom_call_is_an_error_not_a_crash(device, b, attributes, message):
    call = jax.ffi.ffi_call("jax_ops_box_iou", jax.ShapeDtypeStruct((2, 2), np.float32))
    attributes = {"batch_rank": 0, "absent": 0, "kind": 0, "pixel_offset": False} | attributes
    with pytest.raises(Exception, match=f"jax_ops.box_iou: {message}"):
        call(np.zeros((2, 4), np.float32), b, **attributes).block_until_ready()


@pytest.mark.parametrize("case", [case for case in CASES if case.kernels], ids=lambda case: case.name)
def test_kernels_replay_in_a_cuda_graph(gpu, rng, case):
    options = {"xla_gpu_graph_min_graph_size": 1}
    graphed = jax.jit(lambda *args: case.call(*args), compiler_options=options)
    for _ in range(4):
        args = case.batch(rng, 2, n=200)
        jax.tree.map(np.testing.assert_array_equal, graphed(*args), case.call(*args))


def test_a_call_outside_jit_copies_its_numbers_to_the_device_once(device):
    boxes, scores = jnp.array([[0.0, 0, 4, 4], [0, 0, 4, 3]]), jnp.array([2.0, 1])

    def call():
        return jo.nms(jo.clip_boxes(boxes, (4, 4)), jo.add(jo.multiply(scores, 2), 0.5), 0.5).count

    call()
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        count = call()
    assert count == 1


def test_numbers_that_are_equal_or_were_deleted_are_not_mistaken(device):
    rows, indices = jnp.ones(1), jnp.array([-1])
    assert [np.signbit(jo.take_valid(rows, indices, fill=x))[0] for x in (0.0, -0.0)] == [False, True]
    Checks("test").array("x", 0.25).delete()
    assert jo.take_valid(rows, indices, fill=0.25).tolist() == [0.25]


def test_a_remembered_argument_stands_for_no_other():
    x, sizes = jnp.arange(6), [3]
    assert jo.unfold(x, 1).shape == (6, 1)
    for equal in True, 1.0:
        with pytest.raises(TypeError, match="size must be an integer"):
            jo.unfold(x, equal)
    assert jo.unfold(x, sizes).shape == (4, 3)
    sizes[0] = 2
    assert jo.unfold(x, sizes).shape == (5, 2)
