"""Times jax_ops beside torchvision and plain JAX on JAX's default device, and judges each row against its target."""

import argparse
import ctypes
import os
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs room on the same GPU

# A large result in fresh pages takes up to five times as long on a CPU. So glibc is told, before any thread starts, to
# keep one heap and to reuse all that is freed. That holds for the peers too.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
for setting_and_value in (_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1):
    ctypes.CDLL(None).mallopt(*setting_and_value)

from benchmarks import harness, publish, report
from benchmarks.catalogue import GROUPS, PUBLISHED, ROWS
from benchmarks.contest import has_torch, on_gpu
from benchmarks.record import Record, setting


def _start(folder: Path, resume: bool) -> Record:
    fresh = Record("gpu" if on_gpu() else "cpu", setting())
    path = folder / f"{fresh.device}.json"
    if not (resume and path.exists()):
        return fresh
    earlier = Record.load(path)
    if earlier.setting != fresh.setting:
        raise SystemExit(f"Cannot resume {path}: it is from {earlier.setting}, and this is {fresh.setting}.")
    return earlier


def main() -> None:
    choices = {"published": PUBLISHED, "all": list(ROWS.values())} | GROUPS | {x: [row] for x, row in ROWS.items()}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", default=["published"], help=f"any of: {', '.join(choices)}")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"), help="the folder to write to")
    parser.add_argument("--resume", action="store_true", help="keep the rows that the folder has, and time the others")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in choices]:
        parser.error(f"no row or group is named {', '.join(unknown)}. Choose from: {', '.join(choices)}")

    record = _start(args.out, args.resume)
    print(record.setting)
    if not has_torch():
        print("torch is not installed for this device, so it is left out. `make peers` installs it.")
    asked = [row for name in args.rows for row in choices[name]]
    if not on_gpu() and (left_out := [row.name for row in asked if row.gpu_only]):
        print(f"Left out, as they are for a GPU: {', '.join(left_out)}")
        asked = [row for row in asked if not row.gpu_only]
    names = dict.fromkeys(name for row in asked for name in (row.like, row.name) if name is not None)

    print(f"Times are in microseconds a call.\n\n{report.HEADER}")
    for name in names:
        if name not in record.rows:
            record.rows[name] = harness.measure(ROWS[name])
            record.save(args.out)
        print(report.line(ROWS[name], record), flush=True)
    missed = [name for name in names if not report.judge(ROWS[name], record).holds]
    print(f"\nMissed: {', '.join(missed) or 'none'}")
    print("Wrote", record.save(args.out), *publish.write_page(record, args.out))


if __name__ == "__main__":
    main()
