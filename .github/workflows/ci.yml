name: CI

on:
  push:
    branches: [main]
  pull_request:
  # The release workflow runs all of this first.
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.target }} on Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", target: test-oldest }
          - { python: "3.11", target: test-celery-5.5 }
          - { python: "3.12", target: test-celery-5.6 }
          - { python: "3.13", target: test ARGS=--cov }
          - { python: "3.14", target: test-newest } # With the newest protobuf.
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The upgrade tests run an earlier commit.
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.target }}

  container:
    name: test on KubeMQ's community image
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make test ARGS=--kubemq=container

  guarantee:
    name: each fault at each step
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make test JOBS=2 ARGS="-m slow tests/guarantee"

  airflow:
    name: a DAG on Airflow
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make airflow

  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint docs
      - run: docker compose -f examples/deploy/compose.yaml --profile send config --quiet
      - run: pipx run kubernetes-validate --strict examples/deploy/kubernetes/{worker,upkeep}.yaml

  package:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # Pants runs on the first and tests on the second.
          python-version: |
            3.9
            3.11
      - run: make pants-all installs
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error
