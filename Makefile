# Each target installs what it needs, under .venv*. ARGS goes to the command that it runs.

PYTHON ?= python3
VENV ?= .venv
# The worker tests mostly wait, so more processes than cores pays.
JOBS ?= 6
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
# The Pants on PyPI runs on nothing newer.
PANTS_PYTHON ?= python3.9

# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
PACKAGES := $(wildcard packages/*)
PROTOBUF_TESTS := packages/common packages/pytest-kubemq/tests/test_celery.py
PANTS_VERSION := $(shell sed -n 's/^pants_version = "\(.*\)"/\1/p' pants.toml)

.PHONY: demo test lint bench chaos docs test-oldest test-newest test-protobuf
.PHONY: pants pants-all dist installs airflow upstream

demo: $(VENV)/.packages
	@$(BIN)/python examples/quickstart/demo.py $(if $(URL),'$(URL)')

test: $(VENV)/.installed
	$(BIN)/pytest -n $(JOBS) --dist worksteal $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks.run $(ARGS)

chaos: $(VENV)/.installed
	$(BIN)/python -m tests.chaos $(ARGS)

docs: $(VENV)/.with-docs
	$(BIN)/mkdocs build --strict $(ARGS)

# Other versions, each in an environment of its own.

test-oldest:
	$(MAKE) test VENV=.venv-oldest PYTHON=$(OLDEST_PYTHON) PINS="-c requirements/oldest.txt"

test-newest:
	$(MAKE) test VENV=.venv-newest PYTHON=$(NEWEST_PYTHON) UPGRADE=protobuf

test-celery-%:
	$(MAKE) test VENV=.venv-celery-$* PINS="celery~=$*.0 kombu~=$*.0"

# The kubemq package holds protobuf at 5. This tries the newest, on the code that touches it.
test-protobuf: $(VENV)/.installed
	$(INSTALL) --upgrade --no-warn-conflicts --target build/protobuf protobuf
	PYTHONPATH=$(abspath build/protobuf) $(MAKE) test ARGS="$(PROTOBUF_TESTS) $(ARGS)"

# Pants and the distributions.

pants: .venv-pants/pex
	tools/pants $(ARGS)

pants-all: .venv-pants/pex
	tools/pants tailor --check lint check test package ::

dist: .venv-pants/pex
	rm -rf dist
	tools/pants package ::

installs: dist $(VENV)/.installed
	$(BIN)/pytest -n $(JOBS) -m slow tests/distributions $(ARGS)

airflow: $(VENV)/.installed
	$(BIN)/pytest -m slow tests/test_airflow.py $(ARGS)

# Environments.

$(VENV)/.packages: $(PACKAGES:%=%/pyproject.toml) requirements/oldest.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(PINS) $(PACKAGES:%=-e %)
	@touch $@

upstream: $(VENV)/.installed
	$(BIN)/python -m tests.upstream.run $(ARGS)

$(VENV)/.installed: requirements-dev.txt $(VENV)/.packages
	$(INSTALL) $(PINS) -r $<
	$(if $(UPGRADE),$(INSTALL) --upgrade --no-warn-conflicts $(UPGRADE))
	@touch $@

$(VENV)/.with-%: requirements/%.txt $(VENV)/.installed
	$(INSTALL) -r $<
	@touch $@

.venv-pants/pex:
	$(PANTS_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet pantsbuild.pants==$(PANTS_VERSION) pex==2.1.137
	XDG_CONFIG_DIRS=$(abspath $(@D)) $(@D)/bin/pex pex==2.1.137 --script pex --output-file $@
