# This workflow has been checked with actionlint, and has not yet run.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    name: Linters, types and tests
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  tests:
    name: Tests on ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
        exclude:
          - { os: ubuntu-latest, python: "3.11" } # the checks job covers it
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os != 'Windows'
        run: scripts/test
      # The scripts are for Unix. On Windows the project is installed with pip.
      - if: runner.os == 'Windows'
        run: python -m pip install --prefer-binary --editable ".[media,test,reference]"
      - if: runner.os == 'Windows'
        run: python -m pytest --numprocesses auto --dist loadfile
