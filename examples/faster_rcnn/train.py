"""Trains a small Faster R-CNN from scratch to find and outline digits on photographs, and scores it on unseen ones.

The defaults are meant for a GPU. On a CPU, try --steps 2000 --batch 4 --size 128 --width 32.
"""

import argparse
from functools import partial

from examples.faster_rcnn.model import Detector
from examples.faster_rcnn.step import LOSSES, detect, initial_state, train_step
from examples.training import loop, options


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    return options.parse("faster_rcnn", __doc__, arguments, steps=1500)


def recipe(model: Detector, steps: int) -> loop.Recipe:
    start, step = partial(initial_state, model, steps), partial(train_step, model, steps)
    return loop.Recipe(LOSSES, start, step, partial(detect, model), masks=True)


def main() -> None:
    args = parse()
    loop.run(recipe(Detector(width=args.width), args.steps), args)


if __name__ == "__main__":
    main()
