"""The public names, signatures and result fields, against public_api.txt. They are promised to users."""

import inspect

import pytest

import jax_ops as jo
from tests.release.public_api import PINNED, present_lines, promised_lines


def test_nothing_promised_has_changed():
    promised, present = promised_lines(), present_lines()
    changes = [
        f"promised: {line}\n     now: {present.get(name, 'gone')}"
        for name, line in promised.items()
        if present.get(name) != line
    ]
    if changes:
        advice = f"For a new optional keyword or last field, update {PINNED.name}. Any other change breaks users."
        pytest.fail("\n\n".join(["The public API has changed.", *changes, advice]), pytrace=False)


def test_everything_public_is_pinned():
    promised, present = promised_lines(), present_lines()
    if new := [line for name, line in present.items() if name not in promised]:
        pytest.fail("\n".join(["Make these private, or promise them with `make record`:", *new]), pytrace=False)


def test_help_shows_short_annotations():
    """A module needs `from __future__ import annotations`, or each `ArrayLike` is spelled out in 100 characters."""
    functions = [x for name in jo.__all__ if inspect.isfunction(x := getattr(jo, name))]
    assert [f.__name__ for f in functions if "numpy.number" in str(inspect.signature(f))] == []
