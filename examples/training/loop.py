"""The training loop, which reports progress, scores on held-out scenes and writes the pictures."""

import argparse
import importlib.util
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from examples.training.pictures import draw_detections, draw_losses
from examples.training.scenes import Scenes, compose, load_albums
from examples.training.score import average_precision, mask_average_precision
from examples.training.update import State

REPORTS = 20  # lines of progress
REPORTS_A_SCORE = 5


class Recipe(NamedTuple):
    """All that the loop knows of a detector."""

    losses: tuple[str, ...]  # the names of the losses that `step` returns
    initial_state: Callable[[Array], State]  # from a key
    step: Callable[[State, Scenes], tuple[State, Array]]
    detect: Callable[[Any, Array], Any]  # from the variables and a batch of images, to `Detections`
    rotated: bool = False  # whether the digits and their boxes are
    masks: bool = False  # whether scenes have them; `detect` then also returns a mask that spans each box


def run(recipe: Recipe, args: argparse.Namespace) -> None:
    """Trains, as a command does. `args` come from `options.parse`."""
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"Cannot make the folder {args.out}: {error.strerror}") from None
    print(f"Device: {jax.devices()[0].device_kind}", flush=True)
    train(recipe, args)


def train(recipe: Recipe, args: argparse.Namespace) -> np.ndarray:
    """Prints progress and writes the pictures. It returns a row of losses for each step."""
    start = time.perf_counter()
    scenes_of = partial(compose, batch=args.batch, size=args.size, rotated=recipe.rotated, masks=recipe.masks)
    for_state, for_scenes = jax.random.split(jax.random.key(args.seed))
    album, held_out_album = load_albums()
    held_out = [scenes_of(held_out_album, jax.random.key(0), i) for i in range(-(-args.held_out // args.batch))]
    truth: Scenes = _joined(held_out, args.held_out)
    state = recipe.initial_state(for_state)
    can_score = importlib.util.find_spec("pycocotools") is not None
    if not can_score:
        print("pycocotools is not installed, so nothing will be scored.")

    print(f"Compiling, then {args.steps:,} steps of {args.batch} scenes, {args.size} x {args.size} pixels each.")
    print(
        "  step  seconds   total  " + "  ".join(recipe.losses) + "   AP50     AP" + "  mask AP50" * recipe.masks,
        flush=True,
    )
    history: list[np.ndarray] = []
    for report in range(REPORTS + 1):
        pending = []  # read only at a report, so that the host runs ahead of the device
        for number in range(len(history), max(args.steps * report // REPORTS, 1)):
            state, parts = recipe.step(state, scenes_of(album, for_scenes, number))
            pending.append(parts)
        if not pending:
            continue
        history += jax.device_get(pending)
        means = np.mean(history[-len(pending) :], 0)
        line = f"{len(history):6}  {time.perf_counter() - start:7.1f}  {means.sum():6.3f}"
        line += "".join(f"  {mean:{len(name)}.3f}" for name, mean in zip(recipe.losses, means, strict=True))
        if len(history) == args.steps or (report > 0 and report % REPORTS_A_SCORE == 0):
            found = _joined([recipe.detect(state.variables, scenes.images) for scenes in held_out], args.held_out)
            found, masks = found if recipe.masks else (found, None)
            if can_score:
                ap50, ap = average_precision(truth, found)
                line, summary = f"{line}  {ap50:.3f}  {ap:.3f}", f"AP50 {ap50:.3f}"
            if can_score and recipe.masks:
                ap50, _ = mask_average_precision(truth, found, masks)
                line, summary = f"{line}  {ap50:9.3f}", f"{summary} and mask AP50 {ap50:.3f}"
        print(line, flush=True)

    if can_score:
        seconds = time.perf_counter() - start
        print(f"{summary} on {args.held_out} held-out scenes, after {seconds:.0f} s with compilation.")
    paths = args.out / "loss.png", args.out / "detections.png"
    draw_losses(np.stack(history), recipe.losses, paths[0])
    draw_detections(truth.images, found, masks, paths[1])
    print("Wrote {} and {}".format(*paths))
    return np.stack(history)


def _joined(batches: list[Any], count: int) -> Any:
    """The first `count` items of the batches, on the host."""
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *batches)
