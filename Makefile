PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-long lint schemas release-schemas bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/fraudstream demo

test: install
	$(BIN)/pytest

test-long: install
	$(BIN)/pytest -m long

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
