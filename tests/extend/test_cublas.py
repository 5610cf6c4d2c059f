import ctypes
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct

from tests.inputs import assert_close, normal, python

X = np.ones(3, np.float32)
GRAPHED = {"xla_gpu_graph_min_graph_size": 1}


@pytest.fixture
def probe(gpu, define):
    return define("handle", core_ranks=(1,), out_shapes=lambda _: ShapeDtypeStruct((5,), np.uint32))


@pytest.fixture
def product(gpu, define):
    def result(a, b, *, a_transposed, b_transposed):
        return ShapeDtypeStruct((a.shape[a_transposed], b.shape[not b_transposed]), a.dtype)

    return define("product", core_ranks=(2, 2), out_shapes=result)


@pytest.fixture
def cuda_library(kernels, probes_folder):
    if "handle" not in kernels:
        pytest.skip("needs nvcc")
    (path,) = probes_folder.glob("kernels_cuda-*.so")
    return path


def test_the_handle_has_the_calls_stream_and_is_reused_with_its_modes_reset(probe):
    first, *rest = (probe(X).tolist() for _ in range(5))
    assert first[2:] == [True, True, 0]
    assert rest == [first] * 4


def test_the_first_handle_can_be_made_while_a_graph_is_captured(gpu, cuda_library, tmp_path):
    (tmp_path / "probes_cuda.so").symlink_to(cuda_library)
    code = f"""if True:
        import jax, numpy as np
        from jax_ops import extend
        targets = extend.load("probes", {str(tmp_path)!r})["product"]
        product = extend.define_op("product", targets, core_ranks=(2, 2), out_shapes=lambda a, b, **_: a)
        def square(x):
            return product(x, x, a_transposed=False, b_transposed=False, only_in_a_graph=True)
        run = jax.jit(square, compiler_options={GRAPHED})
        found = [np.asarray(run(np.full((64, 64), k, np.float32)))[0, 0].item() for k in range(4)]
        print(found[1:])  # XLA makes its first call outside the graph
    """
    result = python(["-c", code], JAX_PLATFORMS="")
    assert result.stdout == "[64.0, 256.0, 576.0]\n", result.stderr


def test_calls_at_one_time_have_handles_of_their_own(gpu, cuda_library):
    hold = ctypes.CDLL(str(cuda_library)).hold_a_handle
    hold.restype = ctypes.c_void_p
    with ThreadPoolExecutor(4) as pool:
        first, second = (list(pool.map(hold, [1500] * 4)) for _ in range(2))
    assert None not in first + second
    assert len(set(second)) == 4
    assert set(first) <= set(second)


@pytest.mark.kernels
@pytest.mark.parametrize("options", [{}, GRAPHED], ids=["direct", "graphed"])
def test_eight_threads_multiply_at_once(rng, product, options):
    """Long sums of few results, for which cuBLAS uses its workspace."""
    run = jax.jit(lambda a: product(a, a, a_transposed=True, b_transposed=False), compiler_options=options)
    inputs = [jnp.asarray(normal(rng, 20_000, 16)) for _ in range(8)]
    expected = [np.asarray(run(a)).tobytes() for a in inputs]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda a: {np.asarray(y).tobytes() for y in [run(a) for _ in range(30)]}, inputs))
    assert found == [{x} for x in expected]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 1e-3), ("bfloat16", 8e-3), ("float32", 1e-6), ("float64", 1e-14)]
)
@pytest.mark.parametrize("k", [0, 37])
def test_matmul_in_each_dtype_and_order(rng, x64, product, dtype, tolerance, k):
    a, b = jnp.asarray(normal(rng, 2, 5, k), dtype), jnp.asarray(normal(rng, k, 3), dtype)
    for ta, tb in ((False, False), (False, True), (True, False), (True, True)):
        got = product(a.mT if ta else a, b.mT if tb else b, a_transposed=ta, b_transposed=tb)
        assert_close(got, np.float64(a) @ np.float64(b), tolerance)


def test_no_workspace_is_an_error(gpu, define):
    with pytest.raises(Exception, match="pass define_op a cublas_workspace above 0"):
        define(cublas_workspace=0)(X, X[0], fault="asks-for-cublas").block_until_ready()


def test_the_cpu_has_no_handle(define):
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="there is no cuBLAS on the CPU"):
        define()(X, X[0], fault="asks-for-cublas").block_until_ready()


def test_a_machine_without_cublas_gets_an_error(cuda_library):
    code = f"""if True:
        import ctypes
        why = ctypes.CDLL({str(cuda_library)!r}).why_no_cublas
        why.restype = ctypes.c_char_p
        print(why().decode() or open("/proc/self/maps").read())
    """
    output = python(["-c", code]).stdout
    if "/libcublas.so" in output:
        pytest.skip("cuBLAS is on this machine's library path")
    assert "cuBLAS is not loaded" in output
    assert "pip install 'jax[cuda13]'" in output
