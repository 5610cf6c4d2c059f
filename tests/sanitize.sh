#!/usr/bin/env bash
# Runs the op tests on the GPU under compute-sanitizer. Usage: tests/sanitize.sh [python [tool ...]]
set -euo pipefail
cd "$(dirname "$0")/.."

python=${1:-python3}
tools=("${@:2}")
[ ${#tools[@]} -gt 0 ] || tools=(memcheck racecheck)

# Each array gets an allocation of its own. In JAX's usual pool, an overrun would land in a neighbour unseen.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform

# A sanitizer for each shard of the tests: a single one crashes when it follows many processes.
shards=$(nproc)
for tool in "${tools[@]}"; do
  seq 0 $((shards - 1)) | xargs -P "$shards" -I{} \
    compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
    "$python" -m pytest -q -p no:cacheprovider --shard "{}/$shards" tests/detection \
    -k "gpu and not test_take and not test_boxes and not 2_to_the_31"
done
