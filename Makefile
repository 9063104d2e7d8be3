PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-cluster simulate chaos soak gpu lint generate

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Headway needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/headway run examples/sums/run.yaml

test: install
	$(BIN)/pytest

test-cluster: install
	scripts/test-cluster.sh

simulate: install
	$(BIN)/python -m tests.simulation

chaos: install
	$(BIN)/python -m tests.chaos

soak: install
	$(BIN)/python -m tests.chaos.soak

gpu: install
	PYTHON=$(BIN)/python scripts/gpu.sh $(GSM8K)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate.py --check

generate: install
	$(BIN)/python scripts/generate.py
