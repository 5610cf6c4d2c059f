"""Describes each public name in a line of text. public_api.txt holds the lines that are promised to users."""

import dataclasses
import inspect
import re
from pathlib import Path

import jax_ops as jo
from jax_ops import plot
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


def promised_lines():
    return by_name(PINNED.read_text().splitlines())


def present_lines():
    things = {name: getattr(jo, name) for name in jo.__all__ if name != "extend"}
    things |= {f"extend.{name}": getattr(jo.extend, name) for name in jo.extend.__all__}
    things |= {f"plot.{name}": getattr(plot, name) for name in plot.__all__}
    things |= {"kernels.row": Kernel, "extend.check_op.report": Report}  # results whose classes have no public name
    return by_name(line for name, thing in things.items() for line in describe(name, thing))


def add_missing():
    """A promised line stays as it is, even if its name has changed or gone, so that the tests still say so."""
    promised, present = promised_lines(), present_lines()
    if new := [line for name, line in present.items() if name not in promised]:
        PINNED.write_text("".join(f"{line}\n" for line in (present | promised).values()))
        print(f"Added to {PINNED}:", *new, sep="\n")
