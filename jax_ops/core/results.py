"""The public dataclasses that ops return and take."""

from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

import jax

_Class = TypeVar("_Class")

RESULT_CLASSES: dict[str, type[Any]] = {}  # by name


@dataclass_transform(frozen_default=True)
def result_class(cls: type[_Class]) -> type[_Class]:
    """Makes a frozen dataclass that is a pytree, and that a saved program can return. `jax_ops` must export it.

    Saved programs store the names of the class and its fields, so those can never change.
    """
    cls = jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))
    cls.__module__ = "jax_ops"  # so that pickles name no private module
    RESULT_CLASSES[cls.__name__] = cls
    return cls
