"""`python -m jax_ops` prints what this install has."""

import platform
from collections import Counter
from importlib.metadata import version

import jax

import jax_ops
from jax_ops.core import library


def _main() -> None:
    print(
        f"jax_ops {jax_ops.__version__}, jax {jax.__version__}, jaxlib {version('jaxlib')}, "
        f"Python {platform.python_version()}"
    )
    devices = Counter(device.device_kind for device in jax.devices())
    print("devices:", ", ".join(f"{count} x {kind}" for kind, count in devices.items()))
    for name in library.PLATFORMS:
        print(f"{name} kernels: {library.describe(name)}")
    print(f"\n{jax_ops.kernels()}")


if __name__ == "__main__":
    _main()
