# Ubuntu runs every check: lint, the manual and the tests. macOS and Windows run the tests alone.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PYTHON_VERSION: "3.11"

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ env.PYTHON_VERSION }}
          cache: pip
          cache-dependency-path: pyproject.toml
      # A cache is never updated, so its key changes with the files that name the models.
      - name: Cache the models from Hugging Face
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: huggingface-${{ runner.os }}-${{ hashFiles('tests/**/*.py', 'tutorials/**') }}
          restore-keys: huggingface-${{ runner.os }}-
      - run: bash .ci/run

  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      # Git on Windows would otherwise change the line endings of the files that the tests read.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ env.PYTHON_VERSION }}
          cache: pip
          cache-dependency-path: pyproject.toml
      - name: Cache the models from Hugging Face
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: huggingface-${{ runner.os }}-${{ hashFiles('tests/**/*.py') }}
          restore-keys: huggingface-${{ runner.os }}-
      - run: python3 dev.py test
