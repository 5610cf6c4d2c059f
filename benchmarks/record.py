"""The raw figures of a run, and their JSON file."""

import json
import os
import platform
from dataclasses import asdict, dataclass, field
from pathlib import Path

import jax

import jax_ops as jo
from benchmarks.contest import has_torch, on_gpu, torch, torchvision
from benchmarks.harness import Measurement


@dataclass(frozen=True)
class Record:
    device: str  # "gpu" or "cpu"
    setting: str
    rows: dict[str, Measurement] = field(default_factory=dict)

    def save(self, folder: Path) -> Path:
        """Replaces the file in one step, so that a run that is killed leaves a whole one."""
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{self.device}.json.part"
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        return draft.replace(draft.with_suffix(""))

    @classmethod
    def load(cls, path: Path) -> "Record":
        saved = json.loads(path.read_text())
        return cls(saved["device"], saved["setting"], {name: Measurement(**x) for name, x in saved["rows"].items()})


def _processor() -> str:
    """Adds the widest vector instructions to the name, since a virtual machine gives several generations one name."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    names = [line.partition(":")[2].strip() for line in text.splitlines() if "model name" in line]
    vectors = " with AVX-512" if "avx512f" in text else " with AVX2" if "avx2" in text else ""
    return (names[0] if names else platform.machine()) + vectors


def setting() -> str:
    """The hardware and versions."""
    hardware = jax.devices()[0].device_kind if on_gpu() else f"{_processor()}, {os.cpu_count()} threads"
    peers = f"torch {torch.__version__}, torchvision {torchvision.__version__}" if has_torch() else "no torch"
    return f"{hardware}; jax_ops {jo.__version__}, JAX {jax.__version__}, {peers}"
