"""`python -m jax_ops` prints what this install has."""

import platform
from collections import Counter
from importlib.metadata import version

import jax

import jax_ops
from jax_ops.core import library


def _main() -> None:
    versions = f"jax_ops {jax_ops.__version__}, jax {jax.__version__}, jaxlib {version('jaxlib')}"
    devices = Counter(device.device_kind for device in jax.devices())
    lines = [
        f"{versions}, Python {platform.python_version()}",
        "devices: " + ", ".join(f"{count} x {kind}" for kind, count in devices.items()),
        *(f"{name} kernels: {library.describe(name, jax.local_devices())}" for name in library.PLATFORMS),
        f"\n{jax_ops.kernels()}\n",
    ]
    print("\n".join(lines), end="")  # in one write, so that `| head` breaks no pipe


if __name__ == "__main__":
    _main()
