PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install lint format test test-timm demo bench bench-avx2 gpu-check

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

# Many tests start a new interpreter, which must not compile torch again each time.
test: lint
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# timm needs torchvision, whose wheels bring CUDA's libraries: several gigabytes, so it gets an environment of its own.
test-timm:
	$(PYTHON) -m venv .venv-timm
	.venv-timm/bin/pip install --quiet --no-compile --editable '.[dev,timm]'
	.venv-timm/bin/pytest tests/processing/test_pretrained.py -k timm

demo: install
	$(BIN)/hf-mcan demo

bench: install
	$(BIN)/python benchmarks/speed.py

# With PYTHON's own packages: it installs nothing, and needs no network.
gpu-check: export HF_HUB_OFFLINE = 1
gpu-check: export PYTHONPATH = $(CURDIR)
gpu-check:
	$(PYTHON) -m pytest --quiet tests/models/test_gpu.py
	$(PYTHON) benchmarks/gpu.py

# The same table, on a newer x86 processor that is made to use AVX2 alone.
bench-avx2: install
	$(CC) -O2 -shared -fPIC benchmarks/avx2_only.c -o .venv/avx2_only.so
	LD_PRELOAD=$(CURDIR)/.venv/avx2_only.so $(BIN)/python benchmarks/speed.py
