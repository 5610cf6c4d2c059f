"""Pytrees as JSON, so that a process without their classes can pass and receive them."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jax_ops.core.results import RESULT_CLASSES
from jax_ops.strided.view import View

Path = tuple[str | int, ...]


def _key(entry: Any) -> str | int:
    key = next((getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)), entry)
    if not isinstance(key, str | int | np.integer):
        raise TypeError(f"The keys in a program's arguments and results must be strings or integers, got {key!r}.")
    return key.item() if isinstance(key, np.integer) else key


def leaves_by_path(op: str, tree: Any) -> dict[Path, Any]:
    """A path has only keys, names and positions, so a dict can stand for a class with the same fields."""
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, View))
    if any(isinstance(leaf, View) for _, leaf in found):
        raise TypeError(f"{op}: a View cannot enter or leave a program. Pass its base, or its .copy().")
    return {tuple(map(_key, path)): leaf for path, leaf in found}


def shaped_like(result: Any, like: Any) -> Any:
    found, wanted = (leaves_by_path("run_program", tree) for tree in (result, like))
    if odd := found.keys() ^ wanted.keys():
        listed = ", ".join(sorted(name_of(path, "result") for path in odd)[:8])
        raise TypeError(f"run_program: like must have the result's keys, but only one of them has {listed}.")
    return jax.tree.unflatten(jax.tree.structure(like), [found[path] for path in wanted])


def name_of(path: Path, root: str = "args") -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def one_level(node: Any) -> tuple[list[tuple[str | int, Any]], Any]:
    """A node's children with their keys, and its auxiliary data."""
    seen: list[Any] = []  # the first node that is asked about is the root

    def is_child(node: Any) -> bool:
        seen.append(node)
        return len(seen) > 1

    structure: Any
    children, structure = jax.tree.flatten_with_path(node, is_leaf=is_child)
    return [(_key(path[0]), child) for path, child in children], structure.node_data()[1]


def describe(tree: Any) -> Any:
    """The structure of a result. Its leaves are in the order of `jax.tree.leaves`."""
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree]):
        return "array"
    children = [[key, describe(child)] for key, child in one_level(tree)[0]]
    kind = type(tree)
    if kind in (tuple, list) or kind in RESULT_CLASSES.values():
        return {"type": kind.__name__, "children": children}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return {"type": "namedtuple", "name": kind.__name__, "children": children}
    return {"type": "dict", "children": children}


@functools.cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def build(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return None
    if structure == "array":
        return next(leaves)
    kind, children = structure["type"], {key: build(child, leaves) for key, child in structure["children"]}
    if kind == "dict":
        return children
    if kind == "namedtuple":
        return _namedtuple(structure["name"], tuple(children))(*children.values())
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(children.values())
    return RESULT_CLASSES[kind](**children)
