# Each target sets up what it needs in .venv, at the versions in .ci/constraints.txt.

PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
ASV := $(BIN)/asv --config asv_benchmarks/asv.conf.json
BUILD_INPUTS := pyproject.toml setup.py .ci/constraints.txt \
	$(wildcard backends/arrayattn_backends/cpu/src/* backends/arrayattn_backends/include/*)

EXTRAS_demo := train,mlx
EXTRAS_test := test,bench
EXTRAS_bench := train,mlx,bench

.PHONY: demo test lint bench bench-quick test-gpu

demo: $(VENV)/has-demo
	$(BIN)/arrayattn demo $(ARGS)

# One thread a worker: the tests are small, and spinning threads would only slow each other.
test: $(VENV)/has-test
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 \
		--dist worksteal $(ARGS)

lint: $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt --editable ".[$(EXTRAS_$*)]"
	touch $@
