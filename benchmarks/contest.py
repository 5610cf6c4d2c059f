"""What a contest is: an op and its peers, ready to run on the same inputs. The helpers here build one."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

try:
    import torch
    import torchvision
except ImportError:
    torch = torchvision = None

_compiler = ThreadPoolExecutor()  # a row's forms compile side by side, and all before any is timed


@dataclass(frozen=True)
class Call:
    """One way to do a row's work, on inputs that are already on the device."""

    run: Callable[[], Any]
    wait: Callable[[Any], Any]
    answer: Callable[[Any], np.ndarray]  # converts its result to the form of ours
    tolerance: float = 0.0  # the largest distance from our answer that passes
    compiled: Future[jax.stages.Compiled] | None = None  # only a jitted call has it, and the next two
    args: tuple[Any, ...] = ()
    function: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Contest:
    ours: Call
    peers: dict[str, Sequence[Call]]  # for "torch" and for "jax", each form (implementation) that is timed
    distance: Callable[[np.ndarray, np.ndarray], float]
    size: str  # the shapes of its inputs, in words
    unread_bytes: int = 0  # how much of the arguments the op need not read


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def has_torch() -> bool:
    return torch is not None and (torch.cuda.is_available() or not on_gpu())


def batch_of(size: int) -> int:
    """The CPU runs one image of a batch."""
    return size if on_gpu() else 1


def by_device(*, gpu: Any, cpu: Any) -> Any:
    return gpu if on_gpu() else cpu


def dimensions(*sides: int) -> str:
    return " x ".join(f"{side:,}" for side in sides)


def over_images(function: Callable[..., Any], mapped: int | None = None) -> Callable[..., Any]:
    """Maps the first `mapped` arguments, or all. A lone image skips `vmap`, which would slow loops and branches."""

    def batched(*args: Any) -> Any:
        images, shared = (args, ()) if mapped is None else (args[:mapped], args[mapped:])
        if len(jax.tree.leaves(images)[0]) > 1:
            return jax.vmap(lambda *image: function(*image, *shared))(*images)
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], images), *shared))

    return batched


def jax_call(
    function: Callable[..., Any],
    *args: Any,
    tolerance: float = 0.0,
    unaligned: bool = False,
    answer: Callable[[Any], np.ndarray] = lambda result: np.asarray(jax.tree.leaves(result)[0]),
) -> Call:
    """With `unaligned`, the first operand is a slice that starts one element into its buffer."""
    args, jitted = jax.tree.map(jnp.asarray, args), jax.jit(function)
    if unaligned:
        shape, args = args[0].shape, (jnp.pad(args[0].ravel(), (1, 0)), *args[1:])
        jitted = jax.jit(lambda x, *rest: function(x[1:].reshape(shape), *rest))
    compiled = _compiler.submit(jitted.lower(*args).compile)
    return Call(lambda: jitted(*args), jax.block_until_ready, answer, tolerance, compiled, args, jitted)


def tensor(array: Any, dtype: Any = None) -> Any:
    array = np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None)
    return torch.as_tensor(array, dtype=dtype, device="cuda" if on_gpu() else "cpu")


def torch_call(run: Callable[[], Any], answer: Callable[[Any], np.ndarray], tolerance: float) -> Call:
    return Call(run, lambda _: on_gpu() and torch.cuda.synchronize(), answer, tolerance)


def torch_forms(
    function: Callable[..., Any],
    *args: Any,
    answer: Callable[[Sequence[Any]], np.ndarray],
    tolerance: float,
    cotangent: Any = None,
    eager: bool = True,
    compiled: bool = True,
) -> list[Call]:
    """`function` as it is and under `torch.compile`, which compiles on its first run. `answer` gets a list of tensors.

    With a cotangent, a call is the backward pass alone, for every argument, on a graph that is built once and kept.
    """

    def call(form: Callable[..., Any]) -> Call:
        if cotangent is None:
            return torch_call(lambda: [form(*args)], answer, tolerance)
        inputs = [x.detach().requires_grad_() for x in args]
        result = cache(lambda: form(*inputs))
        return torch_call(
            lambda: torch.autograd.grad(result(), inputs, cotangent, retain_graph=True), answer, tolerance
        )

    forms = [function] * eager
    if compiled:
        from torch._functorch import config

        config.donated_buffer = False  # or a compiled graph could run backward only once
        forms.append(torch.compile(function, dynamic=False, fullgraph=True))
    return [*map(call, forms)]


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    got, expected = got.astype(np.float32), expected.astype(np.float32)
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
