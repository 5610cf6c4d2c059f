"""The public dataclasses that ops return and take."""

import importlib
from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

import jax

_Class = TypeVar("_Class")

RESULT_CLASSES: dict[str, type[Any]] = {}  # by name


@dataclass_transform(frozen_default=True)
def result_class(cls: type[_Class]) -> type[_Class]:
    """Makes a frozen dataclass that is a pytree, and that exported functions can take and return.

    It derives from a class of result_methods.py, and `jax_ops` must export it. Saved programs store the names of the
    class and its fields, and `jax.export` their order, so those can never change.
    """
    cls = jax.tree_util.register_dataclass(dataclass(frozen=True, repr=False)(cls))
    cls.__module__ = "jax_ops"  # so that pickles name no private module
    RESULT_CLASSES[cls.__name__] = cls
    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jax_ops.{cls.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
        from_children=lambda _, children: cls(*children),
    )


def register_with_flax() -> None:
    """Lets `flax.serialization` save and restore `ConvNorm` and the result types, each as a dict of its fields.

    It imports Flax, and may be called more than once. Orbax needs no such step.

    Examples:
        >>> from flax import serialization
        >>> jo.register_with_flax()
        >>> kept = jo.nms(jnp.array([[0, 0, 2, 2]]), jnp.array([0.9]), 0.5)
        >>> serialization.from_bytes(kept, serialization.to_bytes(kept)).indices.tolist()
        [0]
    """
    serialization = importlib.import_module("flax.serialization")

    for cls in RESULT_CLASSES.values():
        serialization.register_serialization_state(
            cls,
            lambda x: serialization.to_state_dict(vars(x)),
            lambda like, state: type(like)(**serialization.from_state_dict(vars(like), state)),
            override=True,
        )
