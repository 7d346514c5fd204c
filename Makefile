PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: install demo test lint benchmark constraints

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs OCTAVO_CORPUS. The other tools get an environment of their own, since they pin older libraries.
benchmark: $(READY) build/peers/.ready
	$(BIN)/python benchmarks/run.py --peer-python build/peers/bin/python

build/peers/.ready: benchmarks/requirements.txt
	$(PYTHON) -m venv build/peers
	build/peers/bin/python -m pip install --quiet --requirement $<
	touch $@

# Pins what the environment holds now.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude octavo --exclude pip --exclude setuptools > constraints.txt
