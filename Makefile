# Each target sets up what it needs in .venv, at the versions in .ci/constraints.txt.

PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
ASV_CONFIG := --config asv_benchmarks/asv.conf.json
# Forking spares a fresh Python for each case, but neither CUDA nor macOS survives it. It also keeps
# our kernels off torch's threads, which slows short calls, so only the quick run forks.
LAUNCH = spawn
QUICK_LAUNCH := $(if $(or $(shell command -v nvidia-smi),$(filter Darwin,$(shell uname))),spawn,forkserver)
# A name to store the results under, in place of the host's.
MACHINE :=
AS_MACHINE = $(if $(MACHINE),--machine="$$MACHINE")
ASV_MACHINE = $(BIN)/asv machine $(ASV_CONFIG) --yes >/dev/null
ASV_RUN = $(ASV_MACHINE) && $(if $(MACHINE),$(ASV_MACHINE) $(AS_MACHINE) &&) \
	$(BIN)/asv run $(ASV_CONFIG) $(AS_MACHINE) --python=same --launch-method $(LAUNCH) --show-stderr
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
BUILD_INPUTS := pyproject.toml setup.py .ci/constraints.txt \
	$(wildcard backends/arrayattn_backends/cpu/src/* backends/arrayattn_backends/cpu/src/generated/*)

EXTRAS_demo := train,mlx
EXTRAS_test := test,bench
EXTRAS_bench := train,mlx,jax,nvrtc,bench,peers

.PHONY: demo test test-exhaustive clang lint bench bench-quick gpu-wheels test-gpu test-install sanitize test-neon fuzz kill-test

demo: $(VENV)/has-demo
	$(BIN)/arrayattn demo $(ARGS)

# One thread a worker: the tests are small, and spinning threads would only slow each other.
test: $(VENV)/has-test $(VENV)/timm clang
	$(ONE_THREAD) $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m "not exhaustive" $(ARGS)

test-exhaustive: $(VENV)/has-test
	$(ONE_THREAD) $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m exhaustive $(ARGS)

# The Metal checker needs a recent clang. Where there is none and no micromamba, its tests skip.
clang: | $(BIN)/python
	-@$(BIN)/python tests/metal/emulator/compiler.py || ! command -v micromamba >/dev/null || \
		micromamba create --quiet --yes --prefix $(CURDIR)/$(VENV)/clang --channel conda-forge clang=19

lint: $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-bench
	$(ASV_RUN) --set-commit-hash $$(git rev-parse HEAD) $(ARGS)

bench-quick: export ARRAYATTN_BENCH_QUICK := 1
bench-quick: LAUNCH = $(QUICK_LAUNCH)
bench-quick: $(VENV)/has-test
	$(ASV_RUN) --quick --dry-run $(ARGS)

# For a machine that has CuPy and torch with CUDA already. It installs nothing and needs no network:
# the pure-Python packages that it lacks come from WHEELS, which gpu-wheels fills beforehand.
WHEELS ?= build/wheels

gpu-wheels:
	$(PYTHON) -m pip download --quiet --constraint .ci/constraints.txt --only-binary :all: \
		--dest "$(WHEELS)" array-api-compat pytest

# A Mac has a network, and so gets the usual environment.
ON_A_MAC := $(filter Darwin,$(shell uname))

test-gpu: $(if $(ON_A_MAC),$(VENV)/has-test)
	$(if $(ON_A_MAC),$(BIN)/python,$(PYTHON)) -m asv_benchmarks.gpu_report --wheels "$(WHEELS)" $(ARGS)

test-install: $(VENV)/has-test
	$(BIN)/python -m tests.stress.installs $(ARGS)

fuzz: $(VENV)/has-test
	$(ONE_THREAD) $(BIN)/python -m tests.stress.fuzz_training $(ARGS)

kill-test: $(VENV)/has-test
	$(ONE_THREAD) $(BIN)/python -m tests.stress.kill_training $(ARGS)

# These build the kernels under build/. They keep any install, since a new one rebuilds in place.
KERNEL_TESTS := $(ONE_THREAD) $(BIN)/python -m tests.stress.kernels
ANY_INSTALL := $(filter-out $(wildcard $(VENV)/has-test),$(VENV)/has-test)

sanitize: $(ANY_INSTALL)
	$(KERNEL_TESTS) address $(ARGS)
	$(KERNEL_TESTS) thread $(ARGS)

test-neon: $(ANY_INSTALL)
	$(KERNEL_TESTS) neon $(ARGS)

# A Mac's own python3 is 3.9, and a .venv made from it would stay and fail every later install.
$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("arrayattn needs Python 3.11 \
or newer, and $(PYTHON) is " + sys.version.split()[0] + ". Name another: make PYTHON=python3.12")'
	@$(PYTHON) -c 'import platform, sys; mac = platform.mac_ver()[0]; mac and int(mac.split(".")[0]) \
< 14 and sys.exit("The versions in .ci/constraints.txt need macOS 14 or newer, and this is " + mac)'
	$(PYTHON) -m venv $(VENV)

# Apart and without its dependencies: tests/layers/test_timm.py says why.
$(VENV)/timm: .ci/constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt --no-deps --upgrade \
		--target $@ timm
	touch $@

$(VENV)/has-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt --editable ".[$(EXTRAS_$*)]"
	touch $@
