"""Times jax_ops beside torchvision and plain JAX on JAX's default device, and writes a table and a chart."""

import argparse
import os
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs room on the same GPU

from benchmarks import harness, report
from benchmarks.rows import GROUPS


def main() -> None:
    rows = {row.name: row for group in GROUPS.values() for row in group}
    choices = {"all": list(rows.values())} | GROUPS | {name: [row] for name, row in rows.items()}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", default=["targets"], help=f"any of: {', '.join(choices)}")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"), help="the folder to write to")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in choices]:
        parser.error(f"no row or group is named {', '.join(unknown)}. Choose from: {', '.join(choices)}")

    print(report.setting())
    if not harness.has_torch():
        print("torch is not installed for this device, so it is left out. `make peers` installs it.")
    measurements: dict[str, harness.Measurement] = {}
    asked = [row for name in args.rows for row in choices[name]]
    if not harness.on_gpu() and (left_out := [row.name for row in asked if row.gpu_only]):
        print(f"Left out, as they are for a GPU: {', '.join(left_out)}")
        asked = [row for row in asked if not row.gpu_only]
    print(f"\n{report.HEADER}")
    folder = args.out / "partial"  # a run that stops early must not replace a whole table
    try:
        for name in (name for row in asked for name in (row.like, row.name)):
            if name is not None and name not in measurements:
                measurements[name] = harness.measure(rows[name])
                print(report.line(measurements[name], measurements), flush=True)
        folder = args.out
    finally:
        if measurements:
            print("\nWrote", *report.write(folder, measurements))


if __name__ == "__main__":
    main()
