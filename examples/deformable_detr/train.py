"""Trains a small Deformable DETR from scratch to find handwritten digits on photographs, and scores it on unseen ones.

The defaults are meant for a GPU. On a CPU, try --steps 2000 --batch 8 --size 96.
"""

import argparse
from functools import partial

from examples.deformable_detr.model import Detector
from examples.deformable_detr.step import LOSSES, detect, initial_state, train_step
from examples.training import loop, options


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    return options.parse("deformable_detr", __doc__, arguments, steps=2000)


def recipe(model: Detector, steps: int) -> loop.Recipe:
    start, step = partial(initial_state, model, steps), partial(train_step, model, steps)
    return loop.Recipe(LOSSES, start, step, partial(detect, model))


def main() -> None:
    args = parse()
    loop.run(recipe(Detector(width=args.width), args.steps), args)


if __name__ == "__main__":
    main()
