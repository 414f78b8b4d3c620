PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SERVERS := javac mvn redis-server
# Tests of servers mostly wait, so they get more workers than a small machine has cores.
WORKERS ?= 4
PARALLEL = --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder
# Without cached bytecode, each worker and child process compiles every module again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH)
OLDEST_TESTS := tests/scorer tests/producer tests/mapping tests/methods/test_pipelines.py tests/test_commands.py \
	tests/console/test_api.py tests/live/test_bank_formats.py

.PHONY: install programs demo test test-slow test-fast test-long test-oldest lint schemas release-schemas bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

programs: install
	scripts/install-programs $(SERVERS) initdb chromium nginx kcat kustomize promtool kafka

# Without the servers, the demo runs in process.
demo: install
	-scripts/install-programs $(SERVERS) kafka
	$(BIN)/fraudstream demo

test: programs
	$(BIN)/pytest $(PARALLEL) -m 'not slow and not long'

# Three brokers, Java clients, upgrades from the last release, installs, and most fault scenarios. CI runs them.
test-slow: programs
	$(BIN)/pytest $(PARALLEL) -m 'slow and not long'

test-fast: WORKERS = 2
test-fast: install
	$(BIN)/pytest $(PARALLEL) -m 'not servers and not training and not slow and not long'

# Soak tests, which CI does not run.
test-long: programs
	$(BIN)/pytest -m long

# A part of the tests, on the lowest version of each library that pyproject.toml allows.
test-oldest: programs
	$(PYTHON) -m venv .venv-oldest
	sed -nE 's/\[[a-z,]+\]>=/>=/; s/.*"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > .venv-oldest/constraints.txt
	.venv-oldest/bin/pip install --quiet --no-compile --constraint .venv-oldest/constraints.txt --editable '.[dev]'
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-oldest/numba .venv-oldest/bin/pytest $(PARALLEL) $(OLDEST_TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m fraudstream_schemas.contracts schemas --check

schemas: install
	$(BIN)/python -m fraudstream_schemas.contracts schemas

# What later changes must stay compatible with. The control topic is internal, and has a format version of its own.
release-schemas: schemas
	rm -rf schemas/released
	mkdir schemas/released
	cp -r schemas/json schemas/avro schemas/protobuf schemas/released
	rm schemas/released/json/control.schema.json

bench: install
	$(BIN)/python -m benchmarks
