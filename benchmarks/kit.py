"""Times the feed-forward example against XLA, and the shared cuBLAS handle against one made in each call.

It needs a GPU, and the example installed: pip install --no-build-isolation ./examples/feed_forward
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from feed_forward import feed_forward, reference

from benchmarks import harness, record
from benchmarks.contest import jax_call, on_gpu, relative_error
from jax_ops import extend

TOKENS, WIDTH, INNER = 8192, 1024, 4096


def contest(work: str, first: Callable[..., Any], second: Callable[..., Any], *args: Any) -> None:
    calls = [jax_call(function, *args) for function in (first, second)]
    error = relative_error(*(call.answer(call.run()) for call in calls))
    if not error < 1e-2:
        raise SystemExit(f"{work}: the two differ by {error:.3g}")
    ours, other = harness.microseconds(calls)
    print(f"| {work} | {ours:,.0f} | {other:,.0f} | {ours / other:.2f} |", flush=True)


def with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(cotangent: jax.Array, *args: jax.Array) -> Any:
        y, pull = jax.vjp(function, *args)
        return pull(cotangent), y

    return run


def main() -> None:
    if not on_gpu():
        raise SystemExit("This benchmark needs a GPU.")
    print(f"{record.setting()}\n\n| Work | With the kit, µs | The other, µs | Ratio |\n|---|--:|--:|--:|")
    shapes = (TOKENS, WIDTH), (WIDTH, INNER), (INNER,), (INNER, WIDTH), (WIDTH,)
    scales = 1, WIDTH**-0.5, 1, INNER**-0.5, 1
    args = [jax.random.normal(jax.random.key(i), shapes[i], jnp.bfloat16) * scales[i] for i in range(5)]
    contest("Feed-forward, against XLA", feed_forward, reference, *args)
    contest("With its gradients", with_gradients(feed_forward), with_gradients(reference), args[0], *args)

    kernels = extend.build(cuda=[Path(__file__).with_name("handles.cu")], folder="build/handles")
    shared, own = (extend.define_op(k, kernels[k], core_ranks=(2,), out_shapes=lambda x: x) for k in ("shared", "own"))
    contest("A 256 x 256 product, against a handle made in each call", shared, own, args[0][:256, :256])


if __name__ == "__main__":
    main()
