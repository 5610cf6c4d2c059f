"""The command line of a training example."""

import argparse
from pathlib import Path

from examples.training.backbone import GROUPS


def parse(example: str, description: str, arguments: list[str] | None, *, steps: int) -> argparse.Namespace:
    """`example` is the name of its package, and `steps` its default number of updates."""
    parser = argparse.ArgumentParser(description=description, prog=f"python -m examples.{example}.train")
    options = [  # the name, the default, the least, and the meaning
        ("steps", steps, 1, "updates"),
        ("batch", 32, 1, "scenes a step"),
        ("size", 256, 48, "the side of a scene, in pixels"),
        ("width", 64, GROUPS, f"channels, a multiple of {GROUPS}"),
        ("held-out", 512, 8, "scenes to score on"),
        ("seed", 0, 0, "of the weights and the training scenes"),
    ]
    for name, default, _, meaning in options:
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} (default: {default})")
    parser.add_argument("--out", type=Path, default=Path("out", example), help="a folder (default: %(default)s)")
    args = parser.parse_args(arguments)
    for name, _, least, _ in options:
        if getattr(args, name.replace("-", "_")) < least:
            parser.error(f"--{name} must be at least {least}")
    if args.width % GROUPS:
        parser.error(f"--width must be a multiple of {GROUPS}")
    return args
