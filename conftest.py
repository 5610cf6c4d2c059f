"""Set-up shared by the tests and by the examples in docstrings and docs."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes share one GPU

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo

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
    return f"jax {jax.__version__}, running on {where}"


@pytest.fixture(params=PLATFORMS)
def device(request):
    """Runs a test once on each platform present, as the default device."""
    with jax.default_device(jax.devices(request.param)[0]):
        yield jax.devices(request.param)[0]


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
