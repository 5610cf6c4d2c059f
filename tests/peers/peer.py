"""What a comparison is, and how each library is asked for its side of one."""

import importlib
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from tests.peers import paddle_worker


@dataclass(frozen=True)
class Case:
    """A call that jax_ops and a peer should answer alike. A result is one array or a tuple of them."""

    make: Callable  # (rng, n) -> arrays
    ours: Callable  # (*arrays) -> result
    theirs: Callable  # (peer, *arrays) -> result, where the peer is a library's module or a `Paddle`
    differentiated: int = 0  # how many leading arrays; only the peers in torch are asked for gradients


def _parts(result):
    return list(result) if isinstance(result, tuple) else [result]


def _weights(shape):
    return np.cos(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


def run_ours(case, arrays):
    """The parts of the result, then the gradients of a weighted sum of its floats."""
    moving, fixed = arrays[: case.differentiated], arrays[case.differentiated :]

    def total(*moving):
        parts = _parts(case.ours(*moving, *fixed))
        return sum(jnp.sum(x * _weights(x.shape)) for x in parts if x.dtype.kind == "f"), parts

    if not moving:
        return [np.asarray(x) for x in _parts(case.ours(*arrays))]
    gradients, parts = jax.grad(total, range(len(moving)), has_aux=True)(*moving)
    return [np.asarray(x) for x in (*parts, *gradients)]


class InTorch:
    """torch or a library that is written in it, in this process."""

    def __init__(self, name):
        self._module = importlib.import_module(name)
        self.version = f"{name} {self._module.__version__}"

    def answer(self, case, arrays):
        import torch

        tensors = [torch.tensor(x, requires_grad=i < case.differentiated) for i, x in enumerate(arrays)]
        parts = _parts(case.theirs(self._module, *tensors))
        if case.differentiated:
            total = sum((x * torch.tensor(_weights(x.shape))).sum() for x in parts if x.is_floating_point())
            parts += torch.autograd.grad(total, tensors[: case.differentiated], materialize_grads=True)
        return [x.detach().numpy() for x in parts]

    def close(self):
        pass


class OpenCV:
    """OpenCV, in this process."""

    def __init__(self):
        import cv2

        self._module = cv2
        self.version = f"OpenCV {cv2.__version__}"

    def answer(self, case, arrays):
        return _parts(case.theirs(self._module, *arrays))

    def close(self):
        pass


class Paddle:
    """PaddlePaddle, in a process of the given interpreter."""

    def __init__(self, python: Path):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([python, "-I", paddle_worker.__file__], text=True, **pipes)
        self.version = f"PaddlePaddle {self._reply()}"

    def __call__(self, op, inputs, outputs, **attributes):
        """Runs an operator, and returns an array for each of the space-separated `outputs`.

        `inputs` maps a slot to an array, a list of them, or `ragged(...)`. All names are the operator's own.
        """
        request = {"op": op, "inputs": inputs, "outputs": outputs.split(), "attributes": attributes}
        paddle_worker.send(self._process.stdin, request)
        return self._reply()

    def answer(self, case, arrays):
        return [np.asarray(x) for x in _parts(case.theirs(self, *arrays))]

    def close(self):
        self._process.communicate()

    def _reply(self):
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"Paddle's process ended with status {self._process.wait()}; see its stderr")
        reply = paddle_worker.receive(line)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["result"]


def ragged(images):
    """Each image's rows, to reach Paddle as one LoD tensor."""
    return {"ragged": list(images)}
