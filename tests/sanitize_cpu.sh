#!/usr/bin/env bash
# Builds the CPU library with AddressSanitizer and UBSan in build/sanitized, and runs tests/every_kernel_path.py on it.
# Usage: tests/sanitize_cpu.sh PYTHON JAXLIB_DIR [names to narrow the run to]
set -euo pipefail

python=$(command -v "$1")
python=$(cd "$(dirname "$python")" && pwd)/$(basename "$python")
jaxlib=$(cd "$2" && pwd)
shift 2
cd "$(dirname "$0")/.."
export PATH="$(dirname "$python"):$PATH"
compiler=${CXX:-g++}

flags="-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
cmake -S . -B build/sanitized -G Ninja -DCMAKE_BUILD_TYPE=Sanitized -DCMAKE_CXX_COMPILER="$compiler" \
  -DCMAKE_CXX_FLAGS="$flags" -DJAX_OPS_CUDA=OFF -DJAX_OPS_JAXLIB_DIR="$jaxlib"
cmake --build build/sanitized

# The library takes the place of the installed one in this process only. ASan must load first, and libstdc++ with it,
# or it cannot intercept exceptions. Python frees little at exit, so leaks are left to tests/trust/test_leaks.py.
LD_PRELOAD="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 JAX_PLATFORMS=cpu "$python" - "$@" <<'PYTHON'
import importlib.util, runpy, sys

spec = importlib.util.find_spec("jax_ops")
spec.submodule_search_locations.insert(0, "build/sanitized")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
assert sys.modules["jax_ops.core.library"].path_of("cpu").parent.name == "sanitized"
runpy.run_module("tests.every_kernel_path", run_name="__main__")
PYTHON
echo "AddressSanitizer and UBSan: no reports"
