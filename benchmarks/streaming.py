"""What the benchmarks of the elementwise and strided ops share. Their results are compared on a sample."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks import workloads
from benchmarks.contest import Call, Contest, dimensions, has_torch, jax_call, on_gpu, torch, torch_call

_SAMPLE = 1 << 20  # elements of a result that are compared


wide_noise = partial(workloads.noise, scale=30)  # wide enough for integers


def _sampled(x: Any) -> np.ndarray:
    """Results are too large to compare whole on the host."""
    flat = x.reshape(-1)
    return np.asarray(flat[:: flat.shape[0] // _SAMPLE + 1]).astype(np.complex128)


def _distance(got: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def sampled_jax(function: Callable[..., Any], *args: Any, tolerance: float = 1e-5, unaligned: bool = False) -> Call:
    answer = lambda result: _sampled(jax.tree.leaves(result)[-1])  # noqa: E731
    return jax_call(function, *args, tolerance=tolerance, unaligned=unaligned, answer=answer)


def sampled_torch(run: Callable[[], Any], tolerance: float = 1e-5) -> Call:
    def answer(result: Any) -> np.ndarray:
        flat = (result[-1] if isinstance(result, tuple) else result).detach().reshape(-1)
        return flat[:: len(flat) // _SAMPLE + 1].to(torch.complex128).cpu().numpy()

    return torch_call(run, answer, tolerance)


def streaming_contest(
    peers: bool, x: jax.Array, ours: Call, *forms: Callable[[], Call], in_torch: Callable[[], Call] | None = None
) -> Contest:
    """The contest is described by the shape of `x`. Each of `forms` makes a call in plain JAX."""
    calls = {"jax": [form() for form in forms]} if peers else {}
    if peers and in_torch and has_torch():
        calls["torch"] = [in_torch()]
    return Contest(ours, calls, _distance, f"{dimensions(*x.shape)} {x.dtype}")


def copy_to_torch(x: jax.Array) -> Any:
    return torch.from_dlpack(x).clone()


def side_of(side: int) -> int:
    """On the CPU, a matrix has a quarter of the side, which stays odd if it was odd."""
    return side if on_gpu() else (side + 1) // 4 - side % 2
