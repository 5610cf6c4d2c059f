"""Casts, arithmetic and strided ops set against their peers. On the CPU each has a smaller share of the work."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from benchmarks import peers_jax, workloads
from benchmarks.harness import Call, Contest, batch_of, has_torch, jax_call, on_gpu, torch, torch_call

_SAMPLE = 1 << 20  # elements of a result that are compared

_noise = partial(workloads.noise, scale=30)  # wide enough for integers


def _sampled(x: Any) -> np.ndarray:
    """Results are too large to compare whole on the host."""
    flat = x.reshape(-1)
    return np.asarray(flat[:: flat.shape[0] // _SAMPLE + 1]).astype(np.complex128)


def _distance(got: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def _jax(function: Callable[..., Any], *args: Any, tolerance: float = 1e-5, unaligned: bool = False) -> Call:
    answer = lambda result: _sampled(jax.tree.leaves(result)[-1])  # noqa: E731
    return jax_call(function, *args, tolerance=tolerance, unaligned=unaligned, answer=answer)


def _torch(run: Callable[[], Any], tolerance: float = 1e-5) -> Call:
    def answer(result: Any) -> np.ndarray:
        flat = (result[-1] if isinstance(result, tuple) else result).detach().reshape(-1)
        return flat[:: len(flat) // _SAMPLE + 1].to(torch.complex128).cpu().numpy()

    return torch_call(run, answer, tolerance)


def _contest(peers: bool, ours: Call, plain: Callable[[], Call], in_torch: Callable[[], Call] | None = None) -> Contest:
    calls = {"jax": [plain()]} if peers else {}
    if peers and in_torch and has_torch():
        calls["torch"] = [in_torch()]
    return Contest(ours, calls, _distance)


def _tensor(x: jax.Array) -> Any:
    return torch.from_dlpack(x).clone()


def _side(side: int) -> int:
    """A quarter on the CPU, and as odd as it was."""
    return side if on_gpu() else (side + 1) // 4 - side % 2


def cast(
    peers: bool,
    source: Any = jnp.float32,
    target: Any = jnp.bfloat16,
    *,
    side: int = 16_384,
    transposed: bool = False,
    unaligned: bool = False,
    keys: bool = False,
    **options: Any,
) -> Contest:
    """With `keys`, each row has a key of its own."""
    x = _noise((_side(side), _side(side)), source)
    random = options.get("rounding") == "stochastic"
    key = (jax.random.split(jax.random.key(0), len(x)) if keys else jax.random.key(0)) if random else None

    def ours(x: Any, key: Any) -> Any:
        return jo.cast(jo.view(x).T if transposed else x, target, key=key, **options)

    def plain(x: Any, key: Any) -> Any:
        if random:
            return peers_jax.stochastic_bfloat16(x, key)
        limit = float(jnp.finfo(target).max)
        return (x.T if transposed else jnp.clip(x, -limit, limit) if options else x).astype(target)

    def in_torch() -> Call:
        t, dtype = _tensor(x), getattr(torch, jnp.dtype(target).name)
        return _torch(lambda: (t.T if transposed else t).to(dtype, memory_format=torch.contiguous_format))

    return _contest(
        peers,
        _jax(ours, x, key, unaligned=unaligned),
        lambda: _jax(plain, x, key, tolerance=0.01 if random else 0),
        None if options else in_torch,
    )


def arithmetic(
    peers: bool,
    name: str,
    dtype: Any = jnp.complex64,
    *,
    side: int = 8192,
    columns: int | None = None,
    other: str = "same",
    other_dtype: Any = None,
    gradient: bool = False,
    transposed: bool = False,
    unaligned: bool = False,
) -> Contest:
    """`other` is the second operand's shape: "same", "row", "column" or "scalar"."""
    side = _side(side)
    rows, columns = (side, side) if columns is None else (side * side // columns, columns)
    shape = {"same": (rows, columns), "row": (columns,), "column": (rows, 1), "scalar": ()}[other]
    x, y = _noise((rows, columns), dtype), _noise(shape, other_dtype or dtype, 1)
    args = (x, y, _noise(x.shape, dtype, 2)) if gradient else (x, y)

    def work(op: Callable[..., Any]) -> Callable[..., Any]:
        return (lambda x, y, g: jax.vjp(op, x, y)[1](g)) if gradient else op

    def ours(x: Any, y: Any) -> Any:
        return getattr(jo, name)(jo.view(x).T if transposed else x, y)

    def in_torch() -> Call:
        op = {"multiply": operator.mul, "divide": operator.truediv}[name]
        a, b = (_tensor(z).requires_grad_(gradient) for z in (x, y))
        if not gradient:
            return _torch(lambda: op(a, b))
        # torch's complex gradients are the conjugates of JAX's.
        z, g = op(a, b), _tensor(args[2].conj())
        call = _torch(lambda: torch.autograd.grad(z, (a, b), g, retain_graph=True))
        return torch_call(call.run, lambda result: call.answer(result).conj(), call.tolerance)

    return _contest(
        peers, _jax(work(ours), *args, unaligned=unaligned), lambda: _jax(work(getattr(jnp, name)), *args), in_torch
    )


def windows(
    peers: bool,
    fold: bool = False,
    *,
    batch: int = 128,
    length: int = 480_000,
    size: int = 400,
    step: int = 160,
    channels: tuple[int, ...] = (),
    dtype: Any = jnp.float32,
    unaligned: bool = False,
) -> Contest:
    x = _noise((batch_of(batch), length, *channels), dtype)
    g = _noise((len(x), (length - size) // step + 1, *channels, size), dtype, 1) if fold else None

    def in_torch() -> Call:
        t = _tensor(x).requires_grad_(fold)
        unfold = lambda: t.unfold(1, size, step).contiguous()  # noqa: E731
        if not fold:
            return _torch(unfold)
        z, cotangent = unfold(), _tensor(g)
        return _torch(lambda: torch.autograd.grad(z, t, cotangent, retain_graph=True))

    plain = lambda x: peers_jax.unfold(x, size, step)  # noqa: E731
    if fold:
        ours = _jax(lambda g: jo.fold(g, length, step, axis=1), g, unaligned=unaligned)
        return _contest(peers, ours, lambda: _jax(jax.linear_transpose(plain, x), g), in_torch)
    ours = _jax(lambda x: jo.unfold(x, size, step, axis=1), x, unaligned=unaligned)
    return _contest(peers, ours, lambda: _jax(plain, x), in_torch)


def patches(peers: bool) -> Contest:
    """The gradient of 3 x 3 patches of a batch of maps."""
    x = _noise((batch_of(32), 112, 112, 64), jnp.float32)
    g = _noise((len(x), 110, 110, 3, 3, 64), jnp.float32, 1)

    def ours(x: Any) -> Any:
        return jo.view(x).unfold(3, axis=1).unfold(3, axis=2).transpose(0, 1, 2, 4, 5, 3).copy()

    def plain(x: Any) -> Any:
        return jnp.stack([jnp.stack([x[:, i : i + 110, j : j + 110] for j in range(3)], 3) for i in range(3)], 3)

    return _contest(peers, _jax(jax.linear_transpose(ours, x), g), lambda: _jax(jax.linear_transpose(plain, x), g))


def chain(peers: bool) -> Contest:
    """Three steps, which XLA fuses into one pass and custom calls cannot."""
    x, y = (_noise((_side(8192),) * 2, jnp.float32, seed) for seed in (0, 1))
    ours = _jax(lambda x, y: jo.cast(jo.add(jo.multiply(x, y), x), jnp.bfloat16), x, y)
    return _contest(peers, ours, lambda: _jax(lambda x, y: (x * y + x).astype(jnp.bfloat16), x, y, tolerance=1e-3))
