"""The public names, signatures and result fields, against public_api.txt. They are promised to users."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import jax_ops as jo
from jax_ops.core.library import Kernel
from jax_ops.extend.check import Report

PINNED = Path(__file__).with_name("public_api.txt")
PROTOCOLS = ("__call__", "__getitem__", "__len__", "__array__", "__jax_array__")


def signature(function):
    """Without annotations, which may widen, but with the class of a result that has fields."""
    full = inspect.signature(function, eval_str=True)
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in full.parameters.values()])
    result = full.return_annotation
    return f"{bare} -> {result.__name__}" if dataclasses.is_dataclass(result) else str(bare)


def describe(name, thing):
    if not inspect.isclass(thing):
        yield name + signature(thing)
        return
    fields = [field.name for field in dataclasses.fields(thing) if not field.name.startswith("_")]
    yield f"{name} has the fields ({', '.join(fields)})"
    for key, member in inspect.getmembers(thing):
        if key not in fields and (key in PROTOCOLS or not key.startswith("_")):
            yield f"{name}.{key}{signature(member) if callable(member) else ''}"


def by_name(lines):
    return {re.match(r"[\w.]+", line)[0]: line for line in lines}


@pytest.fixture(scope="module")
def promised():
    return by_name(PINNED.read_text().splitlines())


@pytest.fixture(scope="module")
def present():
    things = {name: getattr(jo, name) for name in jo.__all__ if name != "extend"}
    things |= {f"extend.{name}": getattr(jo.extend, name) for name in jo.extend.__all__}
    things |= {"kernels.row": Kernel, "extend.check_op.report": Report}  # results whose classes have no public name
    return by_name(line for name, thing in things.items() for line in describe(name, thing))


def test_nothing_promised_has_changed(promised, present):
    changes = [
        f"promised: {line}\n     now: {present.get(name, 'gone')}"
        for name, line in promised.items()
        if present.get(name) != line
    ]
    if changes:
        advice = f"For a new optional keyword or last field, update {PINNED.name}. Any other change breaks users."
        pytest.fail("\n\n".join(["The public API has changed.", *changes, advice]), pytrace=False)


def test_everything_public_is_pinned(promised, present):
    if new := [line for name, line in present.items() if name not in promised]:
        pytest.fail("\n".join([f"Make these private, or promise them in {PINNED.name}:", *new]), pytrace=False)
