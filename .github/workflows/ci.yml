name: CI

on:
  push:
    branches: [main]
  pull_request:

jobs:
  check:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.12", pymc: "" }
          - { python: "3.13", pymc: "" }
          - { python: "3.12", pymc: "==6.3.0" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: bash .ci/run
        env:
          UV_PYTHON: ${{ matrix.python }}
          PYMC_VERSION: ${{ matrix.pymc }}
