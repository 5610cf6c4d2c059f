"""What the benchmarks of a whole training step share: the options, the scenes and the table."""

import argparse
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks import workloads
from examples.training.scenes import Scenes

MAX_OBJECTS = 100
SCHEDULE = 90_000  # steps; it only sets the learning rate


def parse(name: str, description: str, **defaults: int) -> argparse.Namespace:
    """`defaults` has the batch size, and any other counts that the benchmark takes."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    add = partial(parser.add_argument, help="default: %(default)s")
    counts = {**defaults, "width": 256, "repeats": 20}
    for option, default in counts.items():
        add(f"--{option}", type=int, default=default)
    add("--size", type=int, nargs=2, default=workloads.IMAGE_SIZE, metavar=("HEIGHT", "WIDTH"))
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    args = parser.parse_args()
    for option in counts:
        if getattr(args, option) < 1:
            parser.error(f"--{option} must be at least 1")
    if args.width % 8 or min(args.size) < 128:
        parser.error("--width must be a multiple of 8, and --size at least 128 128")
    return args


def coco_scenes(batch: int, size: Sequence[int]) -> Scenes:
    """Images of noise, each with 1 to `MAX_OBJECTS` objects."""
    rng = np.random.default_rng(0)
    images = rng.random((batch, *size, 3), np.float32)
    valid = np.arange(MAX_OBJECTS) <= rng.integers(MAX_OBJECTS, size=(batch, 1))
    boxes = np.stack([workloads.objects(rng, MAX_OBJECTS) for _ in range(batch)]) * valid[..., None]
    boxes *= np.tile(np.divide(size, workloads.IMAGE_SIZE)[::-1], 2)
    labels = np.where(valid, rng.integers(workloads.CLASSES, size=valid.shape, dtype=np.int32), -1)
    return jax.device_put(Scenes(images, boxes, labels))


def describe(args: argparse.Namespace) -> None:
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}. The median of {args.repeats} steps.")
    print(f"{args.batch} images of {args.size[0]} x {args.size[1]}, {args.width} channels of {args.dtype}.", flush=True)


def compiled(lowered: Sequence[jax.stages.Lowered]) -> list[jax.stages.Compiled]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda function: function.compile(), lowered))


def median_seconds(function: jax.stages.Compiled, inputs: Sequence[Any], repeats: int) -> float:
    """Of the calls after the first."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(function(*inputs))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def compare(ours: jax.stages.Lowered, plain: jax.stages.Lowered, inputs: Sequence[Any], repeats: int) -> None:
    """Prints a row for each version of a step that returns a state and its losses."""
    print("\n| Ops | Step, ms | Scratch, GB | Losses |\n| --- | ---: | ---: | --- |", flush=True)
    for name, step in zip(("jax_ops", "plain JAX"), compiled([ours, plain]), strict=True):
        losses = ", ".join(f"{loss:.3f}" for loss in np.asarray(step(*inputs)[1]))
        seconds, scratch = median_seconds(step, inputs, repeats), step.memory_analysis().temp_size_in_bytes
        print(f"| {name} | {seconds * 1e3:.1f} | {scratch / 1e9:.2f} | {losses} |", flush=True)
