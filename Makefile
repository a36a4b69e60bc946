PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install lint format test demo bench

install: $(INSTALLED)

# torch goes first, so that no other package chooses its version.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt torch
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

demo: install
	$(BIN)/hf-mcan demo

bench: install
	$(BIN)/python benchmarks/speed.py
