"""Write your own op: build its kernels, make them a JAX operation, and check it."""

from jax_ops.extend.check import check_op
from jax_ops.extend.define import define_op
from jax_ops.extend.libraries import build, cmake_dir, include_dir, load
from jax_ops.extend.rules import Linear

__all__ = ["Linear", "build", "check_op", "cmake_dir", "define_op", "include_dir", "load"]
