"""What `import jax_ops` does, each time in a new process."""

import sys
import tomllib

import pytest

from jax_ops.core.versions import OLDEST
from tests.inputs import python


def import_beside(jax, jaxlib):
    pretend = f"import jax, jaxlib.version; jax.__version__, jaxlib.version.__version__ = {jax!r}, {jaxlib!r}"
    # As in an old JAX, a name that we import is missing.
    return python(["-c", f"{pretend}; del jax.ShapeDtypeStruct; import jax_ops"]).stderr.splitlines()[-1]


@pytest.mark.parametrize(("jax", "jaxlib"), [("0.9.0.1", "0.9.0.1"), ("0.10.2", "0.10.1")])
def test_an_old_jax_is_refused_before_anything_else_fails(jax, jaxlib):
    assert import_beside(jax, jaxlib).startswith(
        f"ImportError: jax_ops needs jax and jaxlib 0.10.2 or later, got jax {jax} and jaxlib {jaxlib}. Run `pip"
    )


def test_later_and_nightly_versions_are_let_through():
    assert "cannot import name 'ShapeDtypeStruct'" in import_beside("1.0.0.dev20270101+abc", "0.10.10rc1")


def test_pip_asks_for_the_same_oldest_version(pytestconfig):
    settings = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())
    assert {f"jax>={OLDEST}", f"jaxlib>={OLDEST}"} <= set(settings["project"]["dependencies"])


def test_it_loads_little_that_jax_has_not():
    """This is what keeps it under 0.1 s."""
    code = "import sys, jax; before = {*sys.modules}; import jax_ops; print(*sys.modules.keys() - before)"
    loaded = python(["-c", code]).stdout.split()
    others = {name for name in loaded if name.partition(".")[0] not in {"jax_ops", *sys.stdlib_module_names}}
    assert "jax_ops" in loaded
    assert others <= {"jax.experimental.custom_partitioning"}
