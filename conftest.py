"""Set-up shared by the tests and by the examples in docstrings and docs."""

import gc
import os
from importlib.metadata import version

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes share one GPU

# Nearly all of a test's time is XLA's compiling, which these cut to a third. Only JAX 0.10 has the second setting.
# They do not touch our kernels, and `make test-versions` runs without them.
if os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1" and version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}"

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from jax_ops.core.options import chosen_implementation

jax.config.update("jax_num_cpu_devices", 4)
hypothesis.settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")

PLATFORMS = ["cpu", "gpu"] if jax.default_backend() == "gpu" else ["cpu"]


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="rewrite tests/peers/*.npz from the real peers")
    parser.addoption("--paddle-envs", default=".venv", help="the folder in which `make paddle` set up PaddlePaddle")


def pytest_report_header():
    where = f"the CPU and {jax.devices()[0].device_kind}" if "gpu" in PLATFORMS else "the CPU only: JAX sees no GPU"
    return f"jax {jax.__version__}, implementation {chosen_implementation.value!r}, running on {where}"


def _group(item):
    """Tests of one file, and in the contract suite those of one case, share compiled code."""
    case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
    return item.path, case.name if item.path.name == "test_contract.py" and case else ""


def pytest_itemcollected(item):
    if "gpu" in getattr(item, "fixturenames", ()):
        item.extra_keyword_matches.add("gpu")  # so that `-k gpu` selects every test that is for the GPU


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernels") and chosen_implementation.value == "xla":
        pytest.skip("is about the kernels")


def pytest_collection_modifyitems(items):
    files = {path: place for place, path in enumerate(dict.fromkeys(item.path for item in items))}
    items.sort(key=lambda item: (files[item.path], _group(item)))
    gc.freeze()  # tracing makes so many objects that the collector would keep walking all the imported ones


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """JAX keeps all that it has compiled, which would grow to several gigabytes in each process."""
    if nextitem and _group(nextitem) != _group(item):
        jax.clear_caches()
        gc.collect()


@pytest.fixture(params=PLATFORMS)
def device(request):
    """Runs a test once on each platform present, as the default device."""
    with jax.default_device(jax.devices(request.param)[0]):
        yield jax.devices(request.param)[0]


@pytest.fixture(params=["xla"] if chosen_implementation.value == "xla" else ["kernel", "xla"])
def implementation(request):
    """Runs a test through the kernels and through the plain forms. `make test-xla` runs every test through those."""
    with jo.options(implementation=request.param):
        yield request.param


@pytest.fixture
def gpu():
    if "gpu" not in PLATFORMS:
        pytest.skip("needs a GPU")
    return jax.devices("gpu")[0]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jo=jo)
