name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # PyPI's torch for Linux is a CUDA build of several GB. pip prefers this index's +cpu build of the same version.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  pinned:
    name: Lint, tests and the wheel
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  lowest:
    name: Tests on the lowest declared versions
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-lowest
