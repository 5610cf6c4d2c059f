"""Records a pytree's classes and static fields as text, so that any process can tell if they have changed."""

import dataclasses
import enum
import functools
import hashlib
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops.programs import trees

_SHOWN = 200  # characters; a digest stands for the rest


def record(tree: Any) -> list[Any]:
    """The path, class name and static fields of each node that is not a built-in container."""
    return [[list(path), type(node).__name__, _text(static)] for path, node, static in _nodes(tree) if _is_class(node)]


def check_arguments(args: Any, recorded: list[Any] | None) -> None:
    """A built-in container or a mapping may stand for a class, and then has the example's static fields."""
    expected = {tuple(path): (name, text) for path, name, text in recorded or ()}
    classes, present = set(), set()
    for path, node, static in _nodes(args):
        present.add(path)
        name, where = type(node).__name__, trees.name_of(path)
        if not _is_class(node):
            continue
        if path in expected and name == expected[path][0]:
            _compare(where, static, expected[path][1], "the program was exported with")
            classes.add(path)
        elif recorded is None and not _is_blank(static, node):
            raise TypeError(
                f"run_program: {where} has the static fields {_text(static)}, and format 1 did not store those that "
                "the program was exported with. If they are the same, record them: export_program(program, *args)."
            )
        elif path in expected and not (isinstance(node, Mapping) and _is_blank(static, node)):
            raise TypeError(
                f"run_program: {where} must be a {expected[path][0]}, or a dict of its fields, got a {name}."
            )
        elif path not in expected and not jax.tree.leaves(node) and not _is_blank(static, node):
            raise TypeError(f"run_program: {where} is a {name} with static fields, and the example had none there.")
    for path in expected.keys() - present:
        if any(path[:n] in classes for n in range(len(path))):
            raise TypeError(f"run_program: {trees.name_of(path)} must be a {expected[path][0]}, as in the example.")


def check_like(like: Any, recorded: list[Any] | None) -> None:
    expected = {(tuple(path), name): text for path, name, text in recorded or ()}
    for path, node, static in _nodes(like):
        if (key := (path, type(node).__name__)) in expected:
            _compare(trees.name_of(path, "like"), static, expected[key], "the function returned")


def _compare(where: str, static: Any, expected: str, source: str) -> None:
    if (found := _text(static)) != expected:
        raise ValueError(
            f"run_program: {where} has the static fields {found}, but {source} {expected}. "
            "They are part of its code: export it again, or make them arrays."
        )


def _nodes(tree: Any, path: trees.Path = ()) -> Iterator[tuple[trees.Path, Any, Any]]:
    """Each node but None and the leaves, with its auxiliary data."""
    if tree is not None and not jax.tree_util.all_leaves([tree]):
        children, static = trees.one_level(tree)
        yield path, tree, None if static is type(tree) else static
        for key, child in children:
            yield from _nodes(child, (*path, key))


def _is_class(node: Any) -> bool:
    return type(node) not in (dict, list, tuple)


def _is_blank(static: Any, node: Any) -> bool:
    """Whether a node's auxiliary data holds nothing but the names of its children."""
    keys = [key for key, _ in trees.one_level(node)[0]]
    leaves = jax.tree.leaves(static, is_leaf=lambda x: x is not None and _is_class(x))
    if isinstance(node, Mapping):  # a defaultdict also holds its factory
        return all(x in keys or x is getattr(node, "default_factory", None) for x in leaves)
    return all(isinstance(x, str) and x in keys for x in leaves)


def _is_anonymous(function: types.FunctionType) -> bool:
    """Whether it is a lambda or a closure, which its name does not identify. Some of JAX's functions are wrapped."""
    return "<" in (
        function.__qualname__ if str(function.__module__).startswith("jax.") else function.__code__.co_qualname
    )


def _text(value: Any) -> str:
    text = _describe(value, ())
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}... ({digest[:32]})"


def _describe(value: Any, outer: tuple[int, ...]) -> str:
    """Equal values give equal text in every process. It is part of the stored format."""
    if id(value) in outer:
        return "..."

    def listed(*items: Any) -> str:
        return ", ".join(_describe(x, (*outer, id(value))) for x in items)

    match value:
        case enum.Enum():
            return f"{type(value).__name__}.{value.name}"
        case np.number() | np.bool_() | np.str_():
            return listed(value.item())
        case float() if value.is_integer():
            return repr(int(value))
        case None | int() | float() | complex() | str() | bytes():
            return repr(value)
        case tuple() | list():
            return f"({listed(*value)})"
        case set() | frozenset():
            return f"{{{', '.join(sorted(map(listed, value)))}}}"
        case Mapping():
            return f"{{{', '.join(sorted(f'{listed(key)}: {listed(x)}' for key, x in value.items()))}}}"
        case np.dtype():
            return str(value)
        case type() | types.ModuleType():
            return value.__name__
        case jax.core.Tracer():
            return "a traced value"
        case jax.Array() if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return f"key({listed(jax.random.key_data(value))})"
        case np.ndarray() if value.dtype == object:
            return listed(value.tolist())
        case np.ndarray() | jax.Array():
            return f"{value.dtype}[{listed(*value.shape)}] {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
        case jax.tree_util.PyTreeDef():
            return f"tree({listed(value.node_data(), *value.children())})"
        case functools.partial():
            return f"partial({listed(value.func, value.args, value.keywords)})"
        case types.MethodType():
            return f"{listed(value.__self__)}.{value.__name__}"
        case types.CodeType():
            return f"code({listed(value.co_names, value.co_consts, hashlib.sha256(value.co_code).hexdigest()[:8])})"
        case types.FunctionType() if _is_anonymous(value):
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
            code = [value.__code__] * (value.__name__ == "<lambda>")
            return f"{value.__name__}({listed(*code, *cells, value.__defaults__, value.__kwdefaults__)})"
    if hasattr(value, "__wrapped__") and not isinstance(value, types.FunctionType):  # as from `jit` or `custom_jvp`
        return listed(value.__wrapped__)
    if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
        return name
    if dataclasses.is_dataclass(value):
        fields = {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value) if x.compare}
        return f"{type(value).__name__}{listed(fields)}"
    try:
        contents = value.__reduce_ex__(4)  # what pickling would store
    except Exception:
        return re.sub(r" at 0x\w+", "", repr(value))
    parts = [contents] if isinstance(contents, str) else [*contents[1:3], *(list(x or ()) for x in contents[3:5])]
    return f"{type(value).__name__}({listed(*parts)})"
