"""Every row of the benchmark, collected from the files in the folders below this one that declare a `BENCHMARK`."""

from collections import Counter
from importlib import import_module
from pathlib import Path

from benchmarks.rows import Benchmark, Row

_GROUP_NAMES = (
    *("targets", "uses", "hostile"),
    *("detection-variants", "head-variants", "training-variants", "streaming-variants", "layer-variants"),
    *("others", "tenfold"),
)


def _discover() -> dict[str, Benchmark]:
    """Gives each file's declaration by its module's name, in order of place and then of path."""
    folder = Path(__file__).parent
    names = [".".join(path.relative_to(folder).with_suffix("").parts) for path in sorted(folder.glob("*/**/*.py"))]
    modules = {name: import_module(f"benchmarks.{name}") for name in names}
    found = {name: module.BENCHMARK for name, module in modules.items() if hasattr(module, "BENCHMARK")}
    return dict(sorted(found.items(), key=lambda item: item[1].place))


def by_group(benchmarks: dict[str, Benchmark]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {name: [] for name in _GROUP_NAMES}
    for module, benchmark in benchmarks.items():
        for group, rows in benchmark.rows.items():
            if group not in groups:
                raise ValueError(f"benchmarks.{module}: no group is named {group!r}. Choose from: {', '.join(groups)}")
            groups[group] += rows
    counts = Counter(row.name for rows in groups.values() for row in rows)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"several rows are named {', '.join(repeated)}")
    return groups


BENCHMARKS = _discover()
GROUPS = by_group(BENCHMARKS)
ROWS = {row.name: row for group in GROUPS.values() for row in group}
PUBLISHED = [row for row in ROWS.values() if row.title]
