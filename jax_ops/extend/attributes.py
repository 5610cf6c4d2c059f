"""An outside op's keyword arguments, which reach its handler as the custom call's attributes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jax_ops.core.checks import Checks

_RESERVED = ("absent", "batch_rank", "lent", "scratch_bytes")  # any that we add will start with jax_ops_


@dataclass(frozen=True)
class Attributes:
    """They compare as text, since 1, 1.0 and True are equal in Python and are three types to a handler."""

    text: str
    _values: dict[str, Any] = field(compare=False, repr=False)

    @classmethod
    def of(cls, check: Checks, given: dict[str, Any]) -> "Attributes":
        values = {name: _plain(check, name, value) for name, value in sorted(given.items())}
        return cls(repr(values), values)

    def call(self, check: Checks, label: str, rule: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the function that `define_op` got as `label`, with these as its keywords."""
        try:
            return rule(*arguments, **self._values)
        except Exception as error:
            if isinstance(error, TypeError) and error.__traceback__ and not error.__traceback__.tb_next:  # not entered
                expected = f"take {len(arguments)} positional arguments and the call's attributes {self.text}"
                hint = "It must take each attribute as a keyword, or ignore them with **_."
                check.fail(TypeError, label, expected, f"'{error}'", hint)
            error.add_note(f"{check.op}: this was raised in its {label}.")
            raise

    def for_xla(self) -> dict[str, Any]:
        """Numbers have 64 bits whether or not JAX's arrays may."""
        return {name: _typed(value) for name, value in self._values.items()}


def _plain(check: Checks, name: str, value: Any) -> Any:
    if name in _RESERVED or name.startswith("jax_ops_"):
        check.fail(ValueError, "an attribute", f"have a name other than {', '.join(_RESERVED)} or jax_ops_*", name)
    if isinstance(value, str):
        return str(value)
    hint = "An array, or a value that changes from call to call, belongs among the operands."
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
        check.fail(TypeError, f"attribute {name}", "be static", "a traced value", hint)
    array = check.concrete(f"attribute {name}", value) if value is not None else None
    if array is None or np.ndim(array) > 1 or array.dtype.kind not in "biuf":
        check.fail(
            TypeError, f"attribute {name}", "be a bool, int, float, str or sequence of numbers", repr(value), hint
        )
    if array.dtype.kind == "u" and array.size and array.max() >= 2**63:
        check.fail(ValueError, f"attribute {name}", "fit in int64", repr(value))
    return tuple(array.tolist()) if array.ndim else array.item()


def _typed(value: Any) -> Any:
    if isinstance(value, tuple):
        return np.array(value, np.float64 if any(isinstance(x, float) for x in value) else np.int64)
    return (
        value if isinstance(value, str | bool) else np.float64(value) if isinstance(value, float) else np.int64(value)
    )
