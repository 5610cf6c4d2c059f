"""Argument checks whose errors name the op, the argument, what was expected and what came."""

import math
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core import compat
from jax_ops.core.literals import is_literal, is_number, on_device

# Kernels count with 32 bits, and leave themselves room to step past the end.
MAX_COUNT = 2**30

_USUAL_DTYPES = "?bBhHiIlLqQefdFD"  # as NumPy's characters; these skip the slower checks


@dataclass(frozen=True)
class Checks:
    """The checks of one op. Those that convert return the converted value."""

    op: str

    def fail(self, kind: type[Exception], name: str, expected: str, got: object, hint: str = "") -> NoReturn:
        raise kind(f"{self.op}: {name} must {expected}, got {got}.{' ' if hint else ''}{hint}")

    def array(self, name: str, value: Any) -> Any:
        """Something that `jax.jit` takes as one array, for numbers that are used as floats. Arrays stay where they are.

        Integers that would wrap on their way into JAX become floats here.
        """
        if isinstance(value, jax.Array):
            return value
        if is_literal(value) and compat.is_eager():
            return on_device(value, weak=type(value) is float)  # as `jit` would type it
        return self._for_jax(name, value, _floats_if_wide)

    def exact(self, name: str, value: Any) -> Any:
        """As `array`, for data that keeps its dtype. Integers that would wrap are refused."""
        return value if isinstance(value, jax.Array) else self._for_jax(name, value, partial(self._unwrapped, name))

    def _for_jax(self, name: str, value: Any, narrow: Callable[[Any], Any]) -> Any:
        if hasattr(value, "__jax_array__"):
            return value.__jax_array__()
        array = value if isinstance(value, float) else narrow(self._from_host(name, value, narrow))
        return jnp.asarray(array) if compat.jit_is_disabled() else array

    def optional(self, name: str, value: Any) -> Any:
        return None if value is None else self.array(name, value)

    def concrete(self, name: str, value: Any) -> Any:
        """A NumPy array of values that are known while tracing."""
        for leaf in jax.tree.leaves(value):
            if isinstance(leaf, jax.core.Tracer):
                self.fail(TypeError, name, "be static", *_describe_dynamic(leaf))
        return self._from_host(name, value)

    def _from_host(self, name: str, value: Any, narrow: Callable[[Any], Any] | None = None) -> Any:
        try:
            array = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            return jnp.asarray(self._beside_tracers(name, value, narrow or partial(self._unwrapped, name)))
        except (TypeError, ValueError, RuntimeError) as error:
            hint = "If its items differ in length, pad them to the longest, or join levels with jnp.concatenate."
            hint *= isinstance(value, list | tuple)
            self.fail(TypeError, name, "be an array", f"a {type(value).__name__} that is not one ({error})", hint)
        if array.dtype.char in _USUAL_DTYPES and array.dtype.isnative:
            return array
        if array.dtype == object and (huge := [x for x in array.flat if isinstance(x, int) and abs(x) >= 2**63]):
            self.fail(ValueError, name, "fit in 64 bits", huge[0], "Write it as a float.")
        if array.dtype.type in (np.longdouble, np.clongdouble):
            self.fail(TypeError, name, "have a dtype that JAX has", array.dtype, "Convert it to 64 bits first.")
        if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != bool:
            self.fail(TypeError, name, "be an array of numbers", type(value).__name__)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def _beside_tracers(self, name: str, value: Any, narrow: Callable[[Any], Any]) -> Any:
        """Nested lists that hold a traced value, with each wide integer in them made safe."""
        if isinstance(value, list | tuple):
            return [self._beside_tracers(name, x, narrow) for x in value]
        if isinstance(value, jax.Array | float | complex) or (isinstance(value, int) and abs(value) < 2**31):
            return value
        return self._for_jax(name, value, narrow)

    def integers(self, name: str, value: Any) -> Any:
        """As `exact`, for integers only."""
        if isinstance(value, jax.Array) and getattr(value.dtype, "kind", "") == "i":
            return value
        array = self.exact(name, value)
        if isinstance(array, np.ndarray) and array.size == 0 and isinstance(value, list | tuple):
            return array.astype(np.int32)
        dtype = getattr(array, "dtype", np.dtype(float))
        if not jnp.issubdtype(dtype, jnp.integer):
            self.fail(TypeError, name, "have an integer dtype", dtype, "Convert it with .astype(jnp.int32).")
        return array

    def optional_integers(self, name: str, value: Any) -> Any:
        return None if value is None else self.integers(name, value)

    def operand(self, name: str, value: Any) -> Any:
        """As `exact`, but a Python number keeps promoting weakly."""
        if is_number(value) and compat.is_eager():
            return on_device(value, weak=True)
        if type(value) in (bool, int, float, complex):
            if type(value) is int and abs(value) >= 2**31:
                self._unwrapped(name, self._from_host(name, value))
            return jnp.asarray(value) if compat.jit_is_disabled() else value
        return self.exact(name, value)

    def _unwrapped(self, name: str, array: Any) -> Any:
        """Refuses 64-bit integers that would wrap on their way into JAX."""
        if _would_wrap(array):
            kept, span = jax.dtypes.canonicalize_dtype(array.dtype), f"values from {array.min()} to {array.max()}"
            self.fail(ValueError, name, f"fit in {kept} while jax_enable_x64 is off", span)
        return array

    def converted(self, name: str, value: Any, dtype: np.dtype[Any]) -> Any:
        """As `array`, for numbers on their way to an integer `dtype`. Integers that are too large for it are refused.

        A negative one may still stand for the unsigned integer with the same bits.
        """
        bits = 8 * dtype.itemsize

        def narrow(array: Any) -> Any:
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu":
                return array
            for number in array.ravel().tolist():
                if not -(2 ** (bits - 1)) <= number < 2 ** (bits - (dtype.kind == "i")):
                    self.fail(ValueError, name, f"fit in {dtype}", number)
            return array.astype(dtype)

        return value if isinstance(value, jax.Array) else self._for_jax(name, value, narrow)

    def float_dtype(self, **arrays: Array) -> np.dtype[Any]:
        """The type of box arithmetic: float64 if one of these real arrays is, else float32."""
        for name, x in arrays.items():
            if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
                self.fail(TypeError, name, "have a floating or integer dtype", x.dtype)
        return np.dtype(np.float64 if any(x.dtype == np.float64 for x in arrays.values()) else np.float32)

    def rank(self, name: str, x: Array, *core: str, hint: str = "") -> None:
        """`core` names the last axes. One that is given as a number must have that size."""
        fixed = [(int(size), own) for size, own in zip(core[::-1], x.shape[::-1], strict=False) if size.isdigit()]
        if x.ndim < len(core) or any(size != own for size, own in fixed):
            self.fail(ValueError, name, f"have shape [..., {', '.join(core)}]", x.shape, hint)

    def shape(self, name: str, x: Array, expected: tuple[int, ...], reason: str) -> None:
        if x.shape != expected:
            self.fail(ValueError, name, f"have shape {expected} to match {reason}", x.shape)

    def key_words(self, name: str, key: Array) -> Array:
        """Typed or raw JAX keys, as uint32 with each key's words on the last axis."""
        words = jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key
        if words.dtype != np.uint32 or words.shape[-1:] not in ((1,), (2,), (4,)):
            self.fail(TypeError, name, "be a JAX key", f"{key.dtype}{list(key.shape)}", "Make one with jax.random.key.")
        return words

    def count(self, name: str, *sizes: int, limit: float = MAX_COUNT) -> None:
        """A limit on a product of sizes. Symbolic sizes pass."""
        total = math.prod(sizes)
        if isinstance(total, int) and total > limit:
            self.fail(ValueError, name, f"be at most {limit:,}", f"{total:,}")

    def integer(self, name: str, value: Any, *, minimum: int | None = None, limit: float = MAX_COUNT) -> int:
        """A static integer."""
        if type(value) is int and value <= limit and (minimum is None or value >= minimum):
            return value
        if jax.export.is_symbolic_dim(value):
            return cast(int, value)
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            self.fail(TypeError, name, "be an integer", repr(value))
        try:
            number = operator.index(value)
        except TypeError:
            self.fail(TypeError, name, "be a static integer", *_describe_dynamic(value))
        if minimum is not None and number < minimum:
            self.fail(ValueError, name, f"be at least {minimum}", number)
        self.count(name, number, limit=limit)
        return number

    def limit(self, name: str, value: Any) -> int | None:
        """A static count of any size, or None for no limit."""
        if value is None:
            return None
        if isinstance(value, int) and value < 0:
            self.fail(ValueError, name, "be at least 0", value, "Pass None for no limit.")
        return self.static(self.integer(name, value, minimum=0, limit=math.inf))

    def integer_tuple(self, name: str, values: Any, *, minimum: int | None = None) -> tuple[int, ...]:
        """Static integers of any size. One alone stands for a tuple of one."""
        if type(values) is tuple and all(type(x) is int and (minimum is None or x >= minimum) for x in values):
            return values
        several = is_several(values)
        if several and isinstance(values, jax.Array):  # under `jit`, indexing it would give traced values
            values = self.concrete(name, values)
        entries = values if several else [values]
        return tuple(self.integer(f"each entry of {name}", x, minimum=minimum, limit=math.inf) for x in entries)

    def static(self, size: Any) -> int:
        """A size that a layout depends on."""
        if jax.export.is_symbolic_dim(size):
            self.fail(ValueError, "a size that is not on a batch axis", "be static, not symbolic", size)
        return operator.index(size)

    def axis(self, name: str, value: Any, rank: int) -> int:
        """An axis, counted from 0."""
        axis = self.integer(name, value)
        if not -rank <= axis < rank:
            self.fail(ValueError, name, f"name one of {rank} axes", axis)
        return axis % rank

    def mapped_axes(self, name: str, value: Any) -> tuple[Hashable, ...]:
        """The name of an axis that an enclosing transformation maps over, or several."""
        axes = tuple(value) if isinstance(value, tuple | list) else (value,)
        bound = compat.mapped_axes()
        if not axes or any(axis not in bound or axes.count(axis) > 1 for axis in axes):
            hint = f"The axes here are {', '.join(map(repr, bound))}." if bound else "Call it inside jax.shard_map."
            self.fail(ValueError, name, "name distinct axes that are being mapped over", repr(value), hint)
        return axes

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool | np.bool_):
            self.fail(TypeError, name, "be True or False", *_describe_dynamic(value))
        return bool(value)

    def choice(self, name: str, value: Any, options: Collection[str]) -> str:
        if not isinstance(value, str) or value not in options:
            self.fail(ValueError, name, f"be one of {', '.join(map(repr, options))}", repr(value))
        return value


def is_several(value: Any) -> bool:
    """Whether an argument is a sequence or an array, and not one number."""
    if value is None or type(value) is int:
        return False
    return isinstance(value, tuple | list | Sequence) or getattr(value, "ndim", 0) > 0


def _would_wrap(array: Any) -> bool:
    """Whether these are integers on the host, of which JAX would wrap one as it narrows them."""
    if not (isinstance(array, np.ndarray) and array.itemsize == 8 and array.dtype.kind in "iu"):
        return False
    # One cheap pass settles the usual case.
    if 0 <= (array.item() if array.size == 1 else np.bitwise_or.reduce(array, None)) < 2**31:
        return False
    kept = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    return bool(array.min() < kept.min or array.max() > kept.max)


def _floats_if_wide(array: Any) -> Any:
    return array.astype(np.float64) if _would_wrap(array) else array


def as_int32(x: Array) -> Array:
    """Integers as kernels take them. One that does not fit is clamped, since it might wrap into a valid range."""
    if not np.can_cast(x.dtype, np.int32):
        x = jnp.clip(x, max(np.iinfo(x.dtype).min, -(2**31)), 2**31 - 1)
    return x.astype(np.int32)


def _describe_dynamic(value: Any) -> tuple[str, str]:
    if isinstance(value, jax.core.Tracer):
        return "a traced value", "Under jax.jit, close over it or list it in static_argnames."
    return repr(value), ""
