"""`jax.jit`, with annotations that keep a function's result type. At run time it is `jax.jit` itself."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar, cast, overload

import jax

_Result = TypeVar("_Result")


class _Jit(Protocol):
    """The arguments stay untyped, since a function that is written for arrays may be called with numbers."""

    @overload
    def __call__(self, function: Callable[..., _Result], /) -> Callable[..., _Result]: ...

    @overload
    def __call__(
        self, *, static_argnames: str | Sequence[str]
    ) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]: ...


jit = cast(_Jit, jax.jit)
