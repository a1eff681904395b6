#!/usr/bin/env bash
# Builds, tests and benchmarks on a GPU machine that has no network. Each step takes minutes.
#
#   scripts/gpu.sh fetch [3.12]   on a machine with a network; name the GPU machine's Python
#   scripts/gpu.sh build test bench   on the GPU machine, after copying build/offline to it
#
# The GPU machine needs nvcc, a C++ compiler, CMake, and a Python with JAX for CUDA and onnx.
# Without Flax and Orbax, the tests that need them are skipped.
# Nothing is installed into that Python. Reports go to $OUT, by default build/gpu.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
offline=$PWD/build/offline
site=$PWD/build/gpu/site
out=${OUT:-$PWD/build/gpu}
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
mkdir -p "$out"

fetch() {
  "$python" -m pip download -q --dest "$offline" --only-binary :all: ${1:+--python-version "$1"} \
    nanobind absl-py flatbuffers hypothesis pytest pytest-xdist
  du -sh "$offline"
}

build() {
  # A wheel is a zip file, so this needs no pip.
  for wheel in "$offline"/*.whl; do "$python" -m zipfile -e "$wheel" "$site"; done
  cmake -S . -B build/gpu/cmake -DJAX_GEMM_CUDA=1 \
    -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$site" \
    -DPython_EXECUTABLE="$("$python" -c 'import sys; print(sys.executable)')"
  cmake --build build/gpu/cmake --target install --parallel "$(nproc)"
  "$python" -m jax_gemm | tee "$out/machine.txt"
}

run_tests() {
  XLA_FLAGS="--xla_backend_optimization_level=3 ${XLA_FLAGS:-}" JAX_GEMM_TEST_REQUIRE=cuda \
    "$python" -m pytest -q -n 8 --tb=short | tee "$out/tests.txt"
}

(($#)) || { sed -n '2,9s/^# \?//p' "$0" && exit 2; }
[[ $1 == fetch ]] && { fetch "${2:-}"; exit; }
for step; do
  case $step in
    build) build ;;
    test) run_tests ;;
    bench) "$python" -m benchmarks --device cuda --out "$out" ;;
    bench-cpu) "$python" -m benchmarks --device cpu --rounds 10 --out "$out" ;;
    *) echo "Unknown step $step. Use fetch, build, test, bench or bench-cpu." >&2 && exit 2 ;;
  esac
done
