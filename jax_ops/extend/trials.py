"""A trial for each rule for every op, but for the values of its derivatives. One fails by raising.

`check_op` runs these on outside ops, and tests/test_contract.py on the package's own.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_ops.core.implementation import NoPlainFormError
from jax_ops.core.options import options
from jax_ops.core.primitive import floating
from jax_ops.extend.subject import Function, NotApplicableError, Subject
from jax_ops.programs.export import export_program

_COLLECTIVE = re.compile(r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)[-a-z]*\(")

_WILD_FLOATS = np.array([3e38, -3e38, 1e9, 2.0**20, -(2.0**20), 1e-40, 0.0, -0.0])


def collectives(compiled: Any) -> list[str]:
    """Leaves out the flag by which, in a program with no kernel, the devices agree whether a loop is to go on."""
    text = compiled.as_text() or ""
    allowed = ("pred[]", "all-reduce") if 'custom_call_target="jax_ops_' not in text else None
    return [found[1] for found in _COLLECTIVE.findall(text) if found != allowed]


def _looped(function: Function, batch: Sequence[Any]) -> Any:
    items = [function(*item) for item in zip(*batch, strict=True)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *items)


def repeatable(s: Subject) -> None:
    def bits(results: Any) -> list[bytes]:
        return [np.asarray(x).tobytes() for x in jax.tree.leaves(results)]

    for _ in range(5):
        again = s.op(*map(jnp.asarray, s.args))
        s.compare(again, s.results, "in another run", exactly=True)
        if bits(again) != bits(s.results):
            raise AssertionError("A zero or a NaN has other bits in another run.")


def reference(s: Subject) -> None:
    if s.reference is None:
        raise NotApplicableError("none was given.")
    expected = s.reference(*map(jnp.asarray, s.args))
    s.compare(s.results, expected, "from the reference")
    for i, (a, b) in enumerate(zip(s.results, expected, strict=True)):
        if isinstance(b, Array) and a.dtype != b.dtype:
            raise AssertionError(f"Result {i} is {a.dtype}, against {b.dtype} from the reference.")


def jit(s: Subject) -> None:
    s.compare(jax.jit(s.op)(*s.args), s.results, "from an eager call")


def nested_vmap(s: Subject, *others: Function, wrap: Callable[[Function], Function] = jax.jit) -> None:
    """`others` are further forms of the op and its gradients that take two batch axes."""
    batch, item = s.batch(2, 3), s.whole(0)
    expected = _looped(lambda *row: _looped(wrap(item), row), batch)
    for mapped in (jax.vmap(jax.vmap(item)), *others):
        s.compare(wrap(mapped)(*batch), expected, "from a loop")


def partial_maps(op: Function, count: int) -> Iterator[Function]:
    """For each of several operands, an outer vmap that takes it and an inner one that takes the rest."""
    for chosen in range(count if count > 1 else 0):
        outer = tuple(0 if i == chosen else None for i in range(count))
        inner = tuple(None if i == chosen else 0 for i in range(count))
        yield jax.vmap(jax.vmap(op, inner), outer)


def partly_mapped(s: Subject, size: int = 2) -> None:
    batch, places = s.batch(size), np.indices((size, size))
    for chosen, mapped in enumerate(partial_maps(s.op, len(batch))):

        def copied(*batch: Array, chosen: int = chosen) -> Any:
            return s.batched(2)(*(x[places[int(i != chosen)]] for i, x in enumerate(batch)))

        got, expected = (jax.jit(s.with_gradients(function))(*batch) for function in (mapped, copied))
        s.compare(got, expected, f"from copies of the operands, when an outer vmap takes only operand {chosen}")


def vmap(s: Subject) -> None:
    nested_vmap(s, s.whole(2))  # only a gradient around the vmaps shows the rules a batch
    partly_mapped(s)


def large_batch(s: Subject) -> None:
    """Small work stays on one thread, where a race cannot show."""
    batch = s.batch(6)
    copies = max(min(2**13, 2**21 // max(sum(x.size for x in (*s.args, *s.results)), 1)), 1)
    expected, mapped = _looped(jax.jit(s.op), batch), jax.jit(s.batched())
    many, expected = ([np.concatenate([x] * copies) for x in arrays] for arrays in (batch, expected))
    for _ in range(3):
        s.compare(mapped(*many), expected, "from a loop")


def control_flow(s: Subject) -> None:
    def scanned(*batch: Array) -> Any:
        return jax.lax.scan(lambda _, item: (None, jax.checkpoint(s.op)(*item)), None, batch)[1]

    batch = s.batch(3)
    s.compare(jax.jit(s.with_gradients(scanned))(*batch), s.in_one_call(batch), "outside scan and checkpoint")


def _on_shards(s: Subject, function: Function, sharding: NamedSharding, batch: Sequence[Any], expected: Any) -> Any:
    placed = jax.device_put(batch, sharding)
    run = jax.jit(function).lower(*placed).compile()
    if found := collectives(run):
        raise AssertionError(f"With a sharded batch, the program has an {found[0]}.")
    results = run(*placed)
    s.compare(results, expected, "on one device")
    return results


def sharded_under_jit(s: Subject, sharding: NamedSharding, *shape: int) -> Any:
    """Returns the sharded results, for a batch of this shape."""
    batch = s.batch(*shape)
    return _on_shards(s, s.whole(len(shape)), sharding, batch, s.in_one_call(batch))


def sharded_in_shard_map(
    s: Subject, sharding: NamedSharding, *shape: int, specs: PartitionSpec, **settings: Any
) -> None:
    batch = s.batch(*shape)
    mapped = jax.shard_map(s.batched(len(shape)), mesh=sharding.mesh, in_specs=specs, out_specs=specs, **settings)
    _on_shards(s, s.with_gradients(mapped), sharding, batch, s.in_one_call(batch))


def sharding(s: Subject) -> None:
    devices = jax.local_devices(backend=s.platform)
    if len(devices) < 2:
        advice = " Set JAX_NUM_CPU_DEVICES=4 before JAX starts." if s.platform == "cpu" else ""
        raise NotApplicableError(f"there is one device.{advice}")
    split = NamedSharding(Mesh(devices, "batch"), PartitionSpec("batch"))
    sharded_under_jit(s, split, 2 * len(devices))
    sharded_in_shard_map(s, split, 2 * len(devices), specs=split.spec, check_vma=False)


def unaligned(s: Subject) -> None:
    batch, whole = s.batch(3), s.whole()

    def sliced(*padded: Array) -> Any:
        return whole(*(x[1:].reshape(like.shape) for x, like in zip(padded, batch, strict=True)))

    padded = [np.concatenate([np.zeros(1, x.dtype), x.ravel()]) for x in batch]
    s.compare(jax.jit(sliced)(*padded), s.in_one_call(batch), "from aligned operands")


def empty_batch(s: Subject, shape: tuple[int, ...] = (0,)) -> None:
    expected = jax.tree.map(lambda x: np.zeros(shape + x.shape, x.dtype), jax.eval_shape(s.whole(0), *s.args))
    s.compare(jax.jit(s.whole(len(shape)))(*s.batch(*shape)), expected, "expected")


def _spoiled(rng: np.random.Generator, x: Any, share: float) -> Any:
    """A share of the values become NaN, infinities, extremes or wild numbers."""
    if x.dtype == bool:
        return x
    if floating([x]):
        top = float(jnp.finfo(x.dtype).max)
        wild = np.array([np.nan, np.inf, -np.inf, top, -top, *_WILD_FLOATS.clip(-top, top)]).astype(x.dtype)
    else:
        limits = np.iinfo(x.dtype)
        wild = np.array([limits.min, limits.max, *(n for n in (0, -1, 1000) if limits.min <= n <= limits.max)], x.dtype)
    return np.where(rng.random(x.shape) < share, rng.choice(wild, x.shape), x)


def hostile_values(s: Subject) -> None:
    rng = np.random.default_rng(0)
    for share in [0.15] * 10 + [1] * 5:
        batch = s.batch(3)
        spoiled = [np.stack([x[0], _spoiled(rng, np.asarray(x[1]), share), x[2]]) for x in batch]
        got, expected = (jax.tree.map(lambda x: np.asarray(x)[::2], s.in_one_call(xs)) for xs in (spoiled, batch))
        s.compare(got, expected, "before a neighbouring item got NaN and extreme values", exactly=True)


def export(s: Subject) -> None:
    (size,) = jax.export.symbolic_shape("b")
    shapes, batch, whole = [jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in s.args], s.batch(3), s.whole()
    program = export_program(lambda *batch: jax.tree.leaves(whole(*batch)), *shapes, order=0)
    s.compare(program(*batch), jax.tree.leaves(s.in_one_call(batch)), "without exporting")


def plain_form(s: Subject) -> None:
    batch = s.batch(3)
    with options(implementation="auto"):
        expected = s.in_one_call(batch)
    try:
        with options(implementation="xla"):
            got = s.in_one_call(batch)
    except NoPlainFormError as error:
        raise NotApplicableError(str(error)) from None
    s.compare(got, expected, "from the kernel")


def platforms_agree(s: Subject) -> None:
    if len(s.platforms) < 2:
        raise NotApplicableError("it runs on only one platform here.")
    batch = s.batch(3)
    on_cpu, on_gpu = (s.in_one_call(jax.device_put(batch, jax.local_devices(backend=p)[0])) for p in s.platforms)
    s.compare(on_gpu, on_cpu, "on the CPU")
