"""Every op's spec, found by its file name: `spec_OP.py` in a family's folder defines `SPEC`, an `OpSpec`."""

import importlib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def _load(path):
    spec = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)).SPEC
    assert path.stem == f"spec_{spec.op}", f"{path} holds the spec of {spec.op}"
    return spec


SPECS = {spec.op: spec for spec in map(_load, sorted(ROOT.glob("tests/**/spec_*.py")))}
CASES = [case for spec in SPECS.values() for case in spec.cases]
