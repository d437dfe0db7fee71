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
