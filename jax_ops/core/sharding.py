"""Keeps batch axes sharded. Each device runs the kernel on its own batch items, with whole core axes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Summed = tuple[tuple[int, ...], ...]  # for each result, the batch axes that it is summed over; empty for none at all


def for_each_result(summed: Summed) -> Iterable[tuple[int, ...]]:
    return summed or repeat(())


@dataclass(frozen=True)
class Shard:
    """One device's share of a call."""

    platform: str
    mesh_axes: tuple[tuple[str, ...], ...] = ()  # those that split each batch axis; empty if the call is whole

    def counts(self) -> list[int]:
        """Into how many equal parts each batch axis is split."""
        return [jax.lax.axis_size(names) if names else 1 for names in self.mesh_axes]

    def number(self) -> jax.Array:
        """Which part this is, counting in row-major order."""
        return jax.lax.axis_index(sum(self.mesh_axes, ()))


def explicit_spec(op: str, avals: Sequence[Any], batch_rank: int) -> list[Any]:
    """The sharding of the batch axes, where sharding is part of an array's type."""
    specs = [tuple(x.sharding.spec) for x in avals]
    for x, spec in zip(avals, specs, strict=True):
        if any(spec[batch_rank:]):
            raise ValueError(f"{op}: only batch axes may be sharded, got {x}. Gather it with jax.sharding.reshard.")
    result = []
    for axis in range(batch_rank):
        names = {spec[axis] for spec in specs} - {None}
        if len(names) > 1:
            raise ValueError(f"{op}: operands must shard batch axis {axis} alike, got {', '.join(map(str, avals))}.")
        result.append(names.pop() if names else None)
    return result


def over_batch_axes(
    run: Callable[..., Any],
    shard: Shard,
    operands: Sequence[Any],
    results: Sequence[Any],
    batch_rank: int,
    summed: Summed,
) -> Callable[..., Any]:
    """Wraps `run(shard, *operands)` so that XLA's partitioner calls it on shards.

    XLA's own batch partitioner needs no callback, but it would also split a shared operand's axis of size 1.
    """

    def partition(mesh: Any, arguments: Sequence[Any], outputs: Sequence[Any]) -> tuple[Any, ...]:
        names = _mesh_axes([*outputs, *arguments], batch_rank)
        sums = zip(results, for_each_result(summed), strict=False)
        reduced = [tuple(name for axis in axes for name in names[axis]) for _, axes in sums]

        def place(x: Any) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*(n if x.shape[a] != 1 else None for a, n in enumerate(names))))

        def run_on_shards(*shards: Any) -> Any:
            # The compiler calls this with the user's mesh still set, but a shard belongs to no mesh.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                parts = run(replace(shard, mesh_axes=tuple(names)), *shards)
                return [jax.lax.psum(x, over) if over else x for x, over in zip(parts, reduced, strict=True)]

        return mesh, run_on_shards, [place(x) for x in outputs], tuple(place(x) for x in arguments)

    # Batch axes share a factor. Every other axis has one of its own, which must stay whole.
    whole: list[str] = []

    def factors(x: Any) -> str:
        axes = []
        for axis, size in enumerate(x.shape):
            if axis >= batch_rank or size == 1:
                whole.append(f"c{len(whole)}")
            axes.append(f"b{axis}" if axis < batch_rank and size != 1 else whole[-1])
        return " ".join(axes)

    rule = " -> ".join(", ".join(map(factors, side)) for side in (operands, results))
    partitioned = custom_partitioning(lambda *arrays: run(shard, *arrays))
    partitioned.def_partition(partition, sharding_rule=rule, need_replication_factors=tuple(whole))
    return partitioned


def _mesh_axes(arrays: Sequence[Any], batch_rank: int) -> list[tuple[str, ...]]:
    """For each batch axis, the mesh axes of the first array that splits it evenly over axes not yet taken."""
    chosen: list[tuple[str, ...]] = [()] * batch_rank
    for x in arrays:
        if not isinstance(x.sharding, NamedSharding):
            continue
        for axis, entry in enumerate(tuple(x.sharding.spec)[:batch_rank]):
            names = (entry,) if isinstance(entry, str) else tuple(entry or ())
            free = not chosen[axis] and not any(name in taken for name in names for taken in chosen)
            if free and x.shape[axis] % math.prod(x.sharding.mesh.shape[name] for name in names) == 0:
                chosen[axis] = names
    return chosen
