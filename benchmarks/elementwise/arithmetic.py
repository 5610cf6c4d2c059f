"""`multiply`, `divide` and `add`: their contests and their rows. The peer in plain JAX is `jax.numpy` itself."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops as jo
from benchmarks.contest import (
    Call,
    Contest,
    torch,
    torch_call,
)
from benchmarks.rows import Benchmark, Row, Small, job, streaming_target, tenfold, variant
from benchmarks.streaming import copy_to_torch, sampled_jax, sampled_torch, side_of, streaming_contest, wide_noise


def contest(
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
    side = side_of(side)
    rows, columns = (side, side) if columns is None else (side * side // columns, columns)
    shape = {"same": (rows, columns), "row": (columns,), "column": (rows, 1), "scalar": ()}[other]
    x, y = wide_noise((rows, columns), dtype), wide_noise(shape, other_dtype or dtype, 1)
    args = (x, y, wide_noise(x.shape, dtype, 2)) if gradient else (x, y)

    def work(op: Callable[..., Any]) -> Callable[..., Any]:
        return (lambda x, y, g: jax.vjp(op, x, y)[1](g)) if gradient else op

    def ours(x: Any, y: Any) -> Any:
        return getattr(jo, name)(jo.view(x).T if transposed else x, y)

    def in_torch() -> Call:
        op = {"multiply": operator.mul, "divide": operator.truediv}[name]
        a, b = (copy_to_torch(z).requires_grad_(gradient) for z in (x, y))
        if not gradient:
            return sampled_torch(lambda: op(a, b))
        # torch's complex gradients are the conjugates of JAX's.
        z, g = op(a, b), copy_to_torch(args[2].conj())
        call = sampled_torch(lambda: torch.autograd.grad(z, (a, b), g, retain_graph=True))
        return torch_call(call.run, lambda result: call.answer(result).conj(), call.tolerance)

    call = sampled_jax(work(ours), *args, unaligned=unaligned)
    return streaming_contest(peers, x, call, lambda: sampled_jax(work(getattr(jnp, name)), *args), in_torch=in_torch)


def chain_contest(peers: bool, implementation: str, *, side: int = 8192) -> Contest:
    """Three steps. XLA fuses their plain forms into one pass, while each kernel is a pass of its own."""
    a, b = (wide_noise((side_of(side),) * 2, jnp.float32, seed) for seed in (0, 1))

    def ours(a: Any, b: Any) -> Any:
        with jo.options(implementation=implementation):
            return jo.add(jo.multiply(a, b), jo.divide(a, b))

    return streaming_contest(peers, a, sampled_jax(ours, a, b), lambda: sampled_jax(lambda a, b: a * b + a / b, a, b))


_CHAIN = "`multiply`, `divide`, then `add`"
_ROW_GRADIENT = {"other": "row", "gradient": True}
_LARGE = {"side": 25_904}


def _product(name: str, work: str, dtype: str = "complex64", **options: Any) -> Row:
    return variant("complex-multiply", f"multiply-{name}", work, contest, "multiply", dtype, **options)


def _gradient(name: str, work: str, dtype: str = "complex64", op: str = "multiply", **options: Any) -> Row:
    return variant("complex-grad", f"grad-{name}", work, contest, op, dtype, **_ROW_GRADIENT | options)


BENCHMARK = Benchmark(
    place=130,
    rows={
        "targets": [
            streaming_target("complex-multiply", "`multiply`", "", job(contest, "multiply"), 0.97, aim=533),
            streaming_target("complex-divide", "`divide`", "", job(contest, "divide"), 0.97, aim=532),
            streaming_target(
                "complex-grad",
                "`multiply`, gradients",
                "times a row",
                job(contest, "multiply", **_ROW_GRADIENT),
                0.95,
                aim=540,
            ),
        ],
        "uses": [
            streaming_target("chain", f'{_CHAIN}, with `"xla"`', "`a * b + a / b`", job(chain_contest, "xla"), 0.95),
            Row("chain-kernels", "`a * b + a / b`", job(chain_contest, "kernel"), title=_CHAIN),
        ],
        "streaming-variants": [
            _product("odd", "8,191 x 8,191", side=8191),
            _product("unaligned", "a slice at an odd address", unaligned=True),
            _product("32", "float32", "float32"),
            _product("real", "complex64 times float32", other_dtype="float32"),
            _product("transposed", "a View's `T` times a matrix", transposed=True),
            _product("8", "int8", "int8", side=16_384),
            _product("16-row", "bfloat16 times a row, 16,383 wide", "bfloat16", side=16_383, other="row"),
            _product("16-scalar", "bfloat16 times a scalar", "bfloat16", side=16_384, other="scalar"),
            _product("rgb", "float32 pixels times 3 gains", "float32", columns=3, other="row"),
            variant("complex-divide", "divide-16", "float16", contest, "divide", "float16", side=16_384),
            variant("complex-divide", "divide-128", "complex128", contest, "divide", "complex128"),
            _gradient("odd", "8,191 x 8,191", side=8191),
            _gradient("unaligned", "a slice at an odd address", unaligned=True),
            _gradient("divide", "matrix over row", op="divide"),
            _gradient("same", "matrix times matrix", other="same"),
            _gradient("column", "matrix times column", other="column"),
            _gradient("scalar", "matrix times scalar", other="scalar"),
            _gradient("16", "bfloat16", "bfloat16", side=16_384),
            _gradient("32-odd", "float32, 8,191 x 8,191", "float32", side=8191),
            _gradient("rgb", "float32 pixels times 3 gains", "float32", columns=3),
            _gradient("128", "complex128", "complex128"),
        ],
        "tenfold": [
            tenfold("complex-multiply", "25,904 x 25,904", contest, "multiply", **_LARGE),
            tenfold("complex-divide", "the same", contest, "divide", **_LARGE),
            tenfold("complex-grad", "the same", contest, "multiply", **_ROW_GRADIENT, **_LARGE),
        ],
    },
    checks=[Small(chain_contest, implementation=name, side=64) for name in ("xla", "kernel")],
)
