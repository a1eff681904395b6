# Linux wheels, with and without the CUDA library. Each is installed and checked, without a GPU.
name: wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: cpu-x86_64, runner: ubuntu-24.04, cuda: 0 }
          - { name: cpu-aarch64, runner: ubuntu-24.04-arm, cuda: 0 }
          - name: cuda13-x86_64
            runner: ubuntu-24.04
            cuda: 1
            toolkit: >-
              /opt/python/cp312-cp312/bin/pip install --target /opt/cuda
              "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
            paths: CUDACXX=/opt/cuda/nvidia/cu13/bin/nvcc LIBRARY_PATH=/opt/cuda/nvidia/cu13/lib
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run "cibuildwheel==4.*"
        env:
          CIBW_BEFORE_ALL: ${{ matrix.toolkit }}
          CIBW_ENVIRONMENT: JAX_GEMM_CUDA=${{ matrix.cuda }} ${{ matrix.paths }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: wheelhouse/*.whl
