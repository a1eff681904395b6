# Shared by run and full. Everything that they make goes under build/ci.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
work=$PWD/build/ci

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

# Installs whichever of these Debian packages are missing.
need() {
  local missing=() sudo=""
  for package; do dpkg -s "$package" >/dev/null 2>&1 || missing+=("$package"); done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=sudo
  $sudo apt-get update -qq
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" >/dev/null
}

# make_env PYTHON NAME PACKAGE...
make_env() {
  "$1" -m venv "$work/$2"
  "$work/$2/bin/python" -m pip install -q --upgrade pip
  "$work/$2/bin/python" -m pip install -q "${@:3}"
}

# Without a system nvcc, takes the one that `run` installed from wheels.
find_nvcc() {
  CUDACXX=$(command -v nvcc) && export CUDACXX && return
  CUDACXX=$(echo "$work"/main/lib/*/site-packages/nvidia/cu13/bin/nvcc)
  export CUDACXX LIBRARY_PATH=${CUDACXX%/bin/nvcc}/lib
}

# Builds with warnings as errors and with the host double, and installs into the main environment.
# Without isolation, the headers that clang-tidy needs are still there afterwards.
install_for_testing() {
  JAX_GEMM_CUDA=1 python -m pip install -q --no-build-isolation \
    -Ccmake.define.JAX_GEMM_TESTING=ON -Ccmake.define.JAX_GEMM_WERROR=ON "$@"
}
