"""Results as short text, and as tables in a notebook."""

import html
import itertools
import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

_MAX_ITEMS, _MAX_ROWS, _FEW_VALUES = 4, 10, 8


def _is_on_hand(x: Any) -> bool:
    """Whether its values can be read. A pytree may also hold tracers, shapes, axis numbers or anything else."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        return not x.is_deleted() and x.is_fully_addressable
    return isinstance(x, np.ndarray) and x.dtype != jax.dtypes.float0


def summary(name: str, fields: dict[str, Any]) -> str:
    """Each field on one line: a few values, or else a dtype and a shape."""

    def described(x: Any) -> str:
        if not (hasattr(x, "shape") and hasattr(x, "dtype")):
            return repr(x)
        return _cell(np.asarray(x)) if _is_on_hand(x) and x.size <= _FEW_VALUES else f"{x.dtype}{list(x.shape)}"

    return f"{name}({', '.join(f'{key}={described(x)}' for key, x in fields.items())})"


def _cell(x: Any) -> str:
    if np.ndim(x):
        return f"[{', '.join(map(_cell, x))}]"
    return f"{float(x):.5g}" if "float" in x.dtype.name else str(x)


@dataclass(frozen=True)
class _Item:
    title: str
    lines: list[list[str]]  # the header, and then the first few rows
    left_out: int


@dataclass(frozen=True)
class Page:
    """The first few rows of the first few batch items."""

    items: list[_Item]
    left_out: int

    @classmethod
    def of(cls, name: str, columns: dict[str, Any], listed_by: str, *, numbered: bool) -> Self | None:
        """`None` unless the columns hold values for the same rows."""
        if not all(map(_is_on_hand, columns.values())):
            return None
        shape = columns[listed_by].shape
        if not shape or 0 in shape[:-1] or any(x.shape[: len(shape)] != shape for x in columns.values()):
            return None
        arrays, items = {key: np.asarray(x) for key, x in columns.items()}, []
        for index in itertools.islice(np.ndindex(shape[:-1]), _MAX_ITEMS):
            rows = np.flatnonzero(arrays[listed_by][index] >= 0)
            lines = [["row"] * numbered + list(arrays)] * bool(len(rows))
            for row in rows[:_MAX_ROWS]:
                lines.append([str(row)] * numbered + [_cell(x[index][row]) for x in arrays.values()])
            title = f"{name}{list(index) or ''}: {len(rows)} of {shape[-1]} rows {'matched' if numbered else 'valid'}"
            items.append(_Item(title, lines, max(len(rows) - _MAX_ROWS, 0)))
        return cls(items, math.prod(shape[:-1]) - len(items))

    def as_text(self) -> str:
        text = []
        for item in self.items:
            widths = [max(map(len, column)) for column in zip(*item.lines, strict=True)]
            text.append(item.title)
            text += ["  " + "  ".join(map(str.rjust, line, widths)) for line in item.lines]
            text += [f"  and {item.left_out} more"] * bool(item.left_out)
        return "\n".join(text + self._ending())

    def as_html(self) -> str:
        def tagged(tag: str, *texts: str) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        parts = []
        for item in self.items:
            rows = "".join(f"<tr>{tagged('td' if i else 'th', *line)}</tr>" for i, line in enumerate(item.lines))
            parts += [tagged("p", item.title), f"<table>{rows}</table>"]
            parts += [tagged("p", f"and {item.left_out} more")] * bool(item.left_out)
        return "".join(parts) + tagged("p", *self._ending())

    def _ending(self) -> list[str]:
        return [f"and {self.left_out} more in the batch"] * bool(self.left_out)
