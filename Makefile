# Each target sets up what it needs in .venv, at the versions in .ci/constraints.txt.

PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
ASV_CONFIG := --config asv_benchmarks/asv.conf.json
# A name to store the results under, in place of the host's.
MACHINE :=
AS_MACHINE = $(if $(MACHINE),--machine="$$MACHINE")
ASV_MACHINE = $(BIN)/asv machine $(ASV_CONFIG) --yes >/dev/null
# Not forked: neither CUDA nor macOS survives that, and it keeps our kernels off torch's threads.
ASV_RUN = $(ASV_MACHINE) && $(if $(MACHINE),$(ASV_MACHINE) $(AS_MACHINE) &&) \
	$(BIN)/asv run $(ASV_CONFIG) $(AS_MACHINE) --python=same --launch-method spawn --show-stderr
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
# One thread a worker: the tests are small, and spinning threads would only slow each other. Their
# subprocesses share bytecode, and pytest would rewrite every package that offers it a plugin.
PYTEST := $(ONE_THREAD) PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q --disable-plugin-autoload \
	-p xdist -p no:logging -n auto --maxprocesses 8 --dist worksteal
# JAX's tests mostly wait for machine code, which these flags make in a third of the time. XLA still
# rewrites the graph as it does for users, and test-exhaustive keeps all its defaults.
QUICK_XLA := XLA_FLAGS="--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false \
	--xla_cpu_parallel_codegen_split_count=1 --xla_llvm_disable_expensive_passes=true"
BUILD_INPUTS := pyproject.toml setup.py .ci/constraints.txt \
	$(wildcard backends/arrayattn_backends/cpu/src/* backends/arrayattn_backends/cpu/src/generated/*)

EXTRAS_demo := train,mlx
EXTRAS_test := test,mlx,jax,bench
EXTRAS_bench := train,mlx,jax,nvrtc,bench,peers
# Prints those of some extras that have wheels for this machine, and says why the others have none.
INSTALLABLE := $(BIN)/python tests/platforms.py

.PHONY: demo test test-exhaustive clang lint bench bench-quick gpu-wheels test-gpu test-install sanitize test-neon fuzz fuzz-readers fuzz-rules kill-test

demo: $(VENV)/has-demo
	@$(INSTALLABLE) mlx >/dev/null
	$(BIN)/arrayattn demo $(ARGS)

test: $(VENV)/has-test $(VENV)/timm clang
	@$(INSTALLABLE) mlx,jax >/dev/null
	$(QUICK_XLA) $(PYTEST) -m "not exhaustive" $(ARGS)

test-exhaustive: $(VENV)/has-test $(VENV)/timm clang
	$(PYTEST) -m exhaustive $(ARGS)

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

# One benchmark goes through asv, to show that its configuration holds and that it finds them.
bench-quick: $(VENV)/has-test
	$(ASV_RUN) --quick --dry-run --bench timeraw_import
	$(BIN)/python -m asv_benchmarks.quick $(ARGS)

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

fuzz: fuzz-readers fuzz-rules

fuzz-readers: $(VENV)/has-test
	$(ONE_THREAD) $(BIN)/python -m tests.stress.fuzz_training $(ARGS)

fuzz-rules: $(VENV)/has-test
	$(ONE_THREAD) $(BIN)/python -m tests.stress.fuzz_rules $(ARGS)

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

# Wheels, built on x86-64 Linux. conda-forge gives each platform's Python, and setup.py the rest.
PLATFORMS := manylinux_2_28_x86_64 manylinux_2_28_aarch64 macosx_11_0_arm64 macosx_11_0_x86_64 win_amd64
CONDA_manylinux_2_28_x86_64 := linux-64 gxx_impl_linux-64=12 sysroot_linux-64=2.28
CONDA_manylinux_2_28_aarch64 := linux-aarch64 sysroot_linux-aarch64=2.28
CONDA_macosx_11_0_arm64 := osx-arm64 --no-deps
CONDA_macosx_11_0_x86_64 := osx-64 --no-deps
CONDA_win_amd64 := win-64
TOOLS := build/tools
FOR_PLATFORM = ARRAYATTN_WHEEL=$(1) ARRAYATTN_WHEEL_PREFIX=build/$(1)/prefix
MINGW := clang++-19 --target=x86_64-w64-mingw32 -pthread
CHECK_WHEEL := $(TOOLS)/bin/python -m tests.stress.wheels
APT_GET := $(if $(filter 0,$(shell id -u)),,sudo) apt-get -qq --yes --no-install-recommends

.PHONY: wheels link-windows test-wheels test-windows
.PRECIOUS: build/%/prefix/made $(TOOLS)/has-%

wheels: $(PLATFORMS:%=wheel-%)

# setuptools would pack the files that an earlier build left in lib.
wheel-%: $(TOOLS)/has-builders build/%/prefix/made
	rm -rf build/$*/lib.* dist/*-$*.whl
	$(call FOR_PLATFORM,$*) $(TOOLS)/bin/python -m build --quiet --wheel --no-isolation

# Unoptimised, and with Debian's MinGW, since zig would first spend minutes on its own libraries.
link-windows: $(ANY_INSTALL) build/win_amd64/prefix/made
	{ command -v clang++-19 && command -v x86_64-w64-mingw32-g++-posix; } >/dev/null || \
		{ $(APT_GET) update && $(APT_GET) install clang-19 g++-mingw-w64-x86-64-posix; }
	$(call FOR_PLATFORM,win_amd64) ARRAYATTN_WHEEL_COMPILER="$(MINGW)" $(BIN)/python setup.py --quiet \
		build_ext --debug --build-temp build/win_amd64/debug --build-lib build/win_amd64/debug

test-wheels: wheels $(TOOLS)/has-checkers $(ANY_INSTALL)
	command -v qemu-aarch64 >/dev/null || { $(APT_GET) update && $(APT_GET) install qemu-user; }
	for platform in $(filter-out win_amd64,$(PLATFORMS)); do $(CHECK_WHEEL) $$platform || exit; done

test-windows: wheel-win_amd64 $(TOOLS)/has-checkers
	command -v wine >/dev/null || { $(APT_GET) update && $(APT_GET) install wine wine64; }
	$(CHECK_WHEEL) win_amd64 $(ARGS)

# With its specs, conda-forge's GCC would make the extension look for libraries in this folder.
build/%/prefix/made:
	@command -v micromamba >/dev/null || { echo "Wheels need micromamba on the PATH"; false; }
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --override-channels \
		--channel conda-forge --platform $(CONDA_$*) python=3.11
	rm -f $(@D)/lib/gcc/*/*/specs
	touch $@

TOOLS_builders := build "setuptools>=77" ziglang
TOOLS_checkers := abi3audit auditwheel lief uv

$(TOOLS)/bin/python:
	$(PYTHON) -m venv $(TOOLS)

$(TOOLS)/has-%: .ci/constraints.txt | $(TOOLS)/bin/python
	$(TOOLS)/bin/python -m pip install --quiet --no-compile --constraint $< $(TOOLS_$*)
	touch $@

# A Mac's own python3 is 3.9, and a .venv made from it would stay and fail every later install.
$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("arrayattn needs Python 3.11 \
or newer, and $(PYTHON) is " + sys.version.split()[0] + ". Name another: make PYTHON=python3.12")'
	@$(PYTHON) -c 'import platform, sys; mac = platform.mac_ver()[0]; mac and int(mac.split(".")[0]) \
< 14 and sys.exit("The versions in .ci/constraints.txt need macOS 14 or newer, and this is " + mac)'
ifeq ($(shell uname -sm),Darwin x86_64)
	@$(PYTHON) -c 'import torch' || { echo "PyPI has no recent torch for Intel Macs. Name a Python \
that has conda-forge's pytorch: make PYTHON=..."; false; }
	$(PYTHON) -m venv --system-site-packages $(VENV)
else
	$(PYTHON) -m venv $(VENV)
endif

# Apart and without its dependencies: tests/layers/test_timm.py says why.
$(VENV)/timm: .ci/constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt --no-deps --upgrade \
		--target $@ timm
	touch $@

$(VENV)/has-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt \
		--editable ".[$$($(INSTALLABLE) $(EXTRAS_$*) 2>/dev/null)]"
	touch $@
