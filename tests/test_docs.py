"""The manual covers every public name, its examples are run, and the notebooks are stored whole."""

import inspect
import json
import re
from operator import attrgetter
from pathlib import Path

import pytest

import jax_ops as jo
from jax_ops import plot
from tests.specs import CASES

ROOT = Path(__file__).parents[1]
NAMES = [name for name in jo.__all__ if name != "extend"] + [f"extend.{name}" for name in jo.extend.__all__]
NAMES += [f"plot.{name}" for name in plot.__all__]
FUNCTIONS = [name for name in NAMES if inspect.isfunction(attrgetter(name)(jo))]
OPS = sorted({case.op for case in CASES})


@pytest.mark.parametrize("name", NAMES)
def test_a_docstring_has_examples_and_lists_the_arguments_or_fields(name):
    thing = attrgetter(name)(jo)
    text = inspect.getdoc(thing)
    assert ">>> " in text or name not in FUNCTIONS or name.startswith("extend.")  # those need a compiler
    names = [name for name in inspect.signature(thing).parameters if not name.startswith("_")]
    if len(names) > 2 or "Args:" in text or inspect.isclass(thing):
        section = re.search(r"^(?:Args|Attributes):\n((?: .*\n?)*)|\Z", text, re.M)[1] or ""
        assert re.findall(r"^    \**(\w+): ", section, re.M) == names


@pytest.mark.parametrize("op", OPS)
def test_an_ops_docstring_gives_its_shapes_and_gradients(op):
    text = inspect.getdoc(getattr(jo, op))
    assert "Returns:" in text or "broadcasting" in text
    assert re.search("[Gg]radient|differentiable|constant under", text)


def test_the_readme_gives_each_op_a_family():
    """The site groups its reference by this table."""
    rows = re.findall(r"^\| \[[^]]+\]\(docs/[\w-]+\.md\) \| (`.*) \|$", (ROOT / "README.md").read_text(), re.M)
    assert set(OPS) <= set(re.findall(r"`([\w.]+)`", "".join(rows))) <= set(FUNCTIONS)


def test_python_in_the_manual_is_written_as_doctests():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    plain = [page.name for page in pages if re.search(r"```(py|python)\n|```pycon\n(?!>>> )", page.read_text())]
    assert plain == ["tutorial.md"]  # whose files tests/extend/test_build.py runs


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_from_one_clean_run(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert not [output for output in outputs if output["output_type"] == "error"]
    warnings = "".join("".join(output["text"]) for output in outputs if output.get("name") == "stderr")
    assert all(line.startswith("build: ") for line in warnings.splitlines())  # the progress of `extend.build`
    pictures = [output["data"].pop("image/png") for output in outputs if "image/png" in output.get("data", {})]
    assert pictures
    assert not re.search(r"/(home|root|tmp|usr|Users|work)/|site-packages", json.dumps(cells))
