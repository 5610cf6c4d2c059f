import itertools
from pathlib import Path

import pytest

import jax_ops as jo
from jax_ops import extend

_numbers = itertools.count()


@pytest.fixture(autouse=True)
def _with_kernels(monkeypatch):
    """Most of the ops here have no plain form, so they keep their kernels under `make test-xla`."""
    monkeypatch.delenv("JAX_OPS_IMPLEMENTATION", raising=False)
    with jo.options(implementation="auto"):
        yield


@pytest.fixture(scope="session")
def probes_folder(pytestconfig):
    return pytestconfig.rootpath / "build" / "probes"


@pytest.fixture(scope="session")
def kernels(probes_folder):
    here = Path(__file__).parent
    return extend.build(here / "probes.cc", cuda=[here / "probes_cuda.cu"], folder=probes_folder)


@pytest.fixture
def define(kernels):
    """Defines an op under a new name. By default it is `scale(x[n], factor)`, with no rules."""

    def define_op(kernel="scale", targets=None, **options):
        options = {"core_ranks": (1, 0), "out_shapes": lambda x, *_, **__: x} | options
        return extend.define_op(f"{kernel}_{next(_numbers)}", targets or kernels[kernel], **options)

    return define_op
