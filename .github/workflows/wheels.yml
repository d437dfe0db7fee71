# Builds and tests what a release is made of. The settings are under [tool.cibuildwheel] in
# pyproject.toml. It publishes nothing: the files are the run's artifacts.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - run: pipx run --spec "cibuildwheel>=3" cibuildwheel --output-dir wheelhouse
      - run: pipx run abi3audit --strict wheelhouse/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: wheelhouse/*.whl

  # Built on Debian 12, with the compiler whose wheel tests/test_windows.py runs under Wine.
  windows-wheel:
    runs-on: ubuntu-24.04
    container: debian:12
    steps:
      - run: >-
          apt-get update && apt-get install -y --no-install-recommends
          bzip2 ca-certificates g++-mingw-w64-x86-64-posix make python3-venv
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/windows wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-windows
          path: wheelhouse/*.whl

  windows-test:
    needs: windows-wheel
    runs-on: windows-2025
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v4
        with:
          name: wheel-windows
          path: wheelhouse
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pipx run abi3audit --strict wheelhouse/*.whl
      - run: pip install wheelhouse/*.whl gfloat hypothesis pytest
      - run: >-
          CI='' pytest -k "not qemu" tests/core/test_{exact_casts,exact_scaling,fp4,runtime}.py
          tests/matmul --ignore=tests/matmul/test_arguments.py tests/dtypes/test_rounding.py
      - run: |
          fp8kit quantize HuggingFaceTB/SmolLM2-135M-Instruct out
          fp8kit quantize HuggingFaceTB/SmolLM2-135M-Instruct out --scheme nvfp4 --overwrite
          fp8kit check out

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      # This also builds a wheel from the sdist, which shows that no file is missing from it.
      - run: pipx run build
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz
