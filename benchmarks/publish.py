"""Renders a run's saved figures as the manual's page and chart, and a GPU's also as the README's table."""

import argparse
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.catalogue import PUBLISHED, ROWS
from benchmarks.harness import Measurement
from benchmarks.record import Record
from benchmarks.rows import Row

_PEERS = {"torch": ("torch", "#e69f00"), "jax": ("plain JAX", "#0072b2")}
_IN_README = (
    *("retinanet", "multiclass", "nms-1k", "nms-100k", "rpn-targets", "task-aligned", "assign-900", "rotated-nms"),
    *("roi", "roi-grad", "attn-enc", "attn-enc-grad", "paste", "row-conv", "resnet-unit", "q-mxfp8", "cast"),
)
_README_TABLE = re.compile(r"^\| Op \| Work \| jax_ops.*\n(?:\|.*\n)*", re.M)


def _factors(measured: Measurement) -> dict[str, float]:
    return {peer: time / measured.ours for peer, time in measured.fastest.items()}


def _table(rows: list[Row], record: Record, *, on_device: bool = False) -> str:
    lines = [report.table_head(["Op", "Work"], ["jax_ops", "torch", "Plain JAX", *["On the device"] * on_device])]
    for row in rows:
        measured = record.rows[row.name]
        (ours, *times), factors = report.times(measured), _factors(measured)
        peers = [
            time and f"{time} (**{report.factor(factors[peer])}**)" for peer, time in zip(_PEERS, times, strict=True)
        ]
        alone = [report.whole(measured.on_device)] * on_device
        lines.append(report.table_line([row.title, report.work(row, measured), ours, *peers, *alone]))
    return "\n".join(lines) + "\n"


def _chart(rows: list[Row], record: Record) -> Figure:
    figure = Figure(figsize=(9, 1.5 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    factors = [_factors(record.rows[row.name]) for row in rows]
    for offset, (peer, (label, colour)) in zip((-0.2, 0.2), _PEERS.items(), strict=True):
        ends = {i + offset: found[peer] for i, found in enumerate(factors) if peer in found}
        if ends:
            axes.barh(list(ends), [end - 1 for end in ends.values()], 0.38, 1, label=f"against {label}", color=colour)
        for place, end in ends.items():
            where = {"xytext": (3, 0), "textcoords": "offset points", "va": "center"}
            axes.annotate(report.factor(end), (max(end, 1), place), fontsize=8, **where)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row.title.replace("`", "") for row in rows])
    axes.set(xscale="log", xlabel="How many times as fast jax_ops is (left of the line, it is slower)")
    every = [1, *(factor for found in factors for factor in found.values())]
    axes.set(xlim=(0.7 * min(every), 2 * max(every)), ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(record.setting, fontsize=8)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def write_page(record: Record, folder: Path) -> list[Path]:
    """Writes the page and the chart of the published rows that were timed beside a peer, if there are any."""
    rows = [row for row in PUBLISHED if row.name in record.rows and record.rows[row.name].peers]
    if not rows:
        return []
    page, picture = folder / f"{record.device}.md", folder / f"{record.device}.png"
    _chart(rows, record).savefig(picture, dpi=110)
    parts = [
        f"# Speed on the {record.device.upper()}",
        f"{record.setting}. [Speed](../speed.md) gives the method, and says when to use `jax.numpy` instead.",
        f"![How many times as fast each op is as torch and as plain JAX]({picture.name})",
        "Times are in microseconds a call. Beside a peer's time is how many times as fast jax_ops is, so under 1 the\n"
        "peer is faster. A gradient is for the features unless the row says otherwise, and is timed without the\n"
        "forward pass. An empty cell has no such peer."
        + " The last column is our time without the host's share."
        * (record.device == "gpu"),
        _table(rows, record, on_device=record.device == "gpu"),
    ]
    page.write_text("\n\n".join(parts))
    return [page, picture]


def publish(record: Record, root: Path, without: Collection[str] = ()) -> list[Path]:
    """Stores the published rows' figures beside their page, from where they can be rendered again."""
    names = [row.name for row in PUBLISHED if row.name not in without]
    if missing := [name for name in names if name not in record.rows]:
        raise SystemExit(f"The run lacks {', '.join(missing)}. Finish it with `python -m benchmarks --resume`.")
    record = replace(record, rows={name: record.rows[name] for name in names})
    folder, readme = root / "docs" / "speed", root / "README.md"
    written = [record.save(folder), *write_page(record, folder)]
    if record.device == "gpu":
        table = _table([ROWS[name] for name in _IN_README if name in names], record)
        text, count = _README_TABLE.subn(lambda _: table, readme.read_text())
        if count != 1:
            raise SystemExit(f"{readme} must have one table that begins `| Op | Work | jax_ops`, and has {count}.")
        readme.write_text(text)
        written.append(readme)
    return written


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("figures", type=Path, nargs="+", help="a run's gpu.json or cpu.json")
    parser.add_argument(
        "--without",
        nargs="+",
        default=(),
        choices=[row.name for row in PUBLISHED],
        metavar="ROW",
        help="rows to leave out, because other work disturbed their timing",
    )
    args = parser.parse_args()
    for path in args.figures:
        if not path.is_file():
            parser.error(f"{path} is not a file")
        print("Wrote", *publish(Record.load(path), Path(__file__).parents[1], args.without))


if __name__ == "__main__":
    main()
