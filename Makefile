# Every target does its own set-up. To use an environment that you already have: make VENV=<its folder> ...
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))
# The builds and tests below run make themselves, and count their own jobs.
unexport MAKEFLAGS
MAKE_ALL_OF = $(MAKE) --no-print-directory --keep-going
PIP_INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Idle OpenMP threads would spin on the cores that the other worker needs.
PYTEST = OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q
WORKERS = -n 2 --dist loadfile --no-loadscope-reorder

CXX_FILES = $(shell find $(wildcard op_* sim python examples tests benchmarks) -name _native -prune -o \
                         \( -name '*.cpp' -o -name '*.h' \) -print)

.PHONY: run test pytest lint nightly mutation slow fresh-draws sanitize install-check other-versions format \
        build for-tests libraries installer toolkit-check clean

run: libraries $(VENV)/.installed  ## forward and backward at Flux's size, on the simulator and the CPU
	$(BIN)/python examples/flux_forward_backward.py

test:  ## what CI runs
	@$(MAKE_ALL_OF) --jobs=3 lint pytest

pytest: for-tests
	$(PYTEST) $(WORKERS) -m 'not slow and not long' --durations=10

lint: libraries $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@echo clang-format && $(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python cmake/tidy.py
	$(BIN)/python sim/lint/device_language.py op_kernel examples/own_kernel/op_kernel

nightly:  ## what is slow and seldom fails
	@$(MAKE_ALL_OF) slow fresh-draws mutation sanitize install-check other-versions

mutation: for-tests  ## drop each sync of the kernels in turn; the simulator must notice
	$(BIN)/python tests/sim/mutate_syncs.py

slow: for-tests  ## inputs of many gigabytes, the wide random sweeps and the long shell samples; needs 24 GiB
	DS_BUILD_OPS=0 $(PIP_INSTALL) --constraint requirements-dev.txt deepspeed==0.20.4
	$(PYTEST) -m 'slow or long' --ignore tests/stress/test_install.py

fresh-draws: for-tests  ## the property tests, with more examples and new seeds
	$(PYTEST) $(WORKERS) -m 'hypothesis and not slow' --hypothesis-profile nightly

install-check: libraries $(VENV)/.installed  ## a wheel, an sdist and a git URL, each into a new environment; needs PyPI
	$(PYTEST) -m slow tests/stress/test_install.py

other-versions: libraries $(VENV)/.installed  ## the operator and patching tests on older torch and torch_npu; needs PyPI
	tests/install/other_versions.sh

sanitize: $(VENV)/.installed  ## the native code under AddressSanitizer and UBSan
	tests/stress/sanitize.sh

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

build: libraries $(VENV)/.installed
	$(BIN)/python -m normkit build

# The same for the virtual NPU, and into the tests' own cache.
for-tests: libraries $(VENV)/.installed
	NORMKIT_CACHE_DIR=$${NORMKIT_CACHE_DIR:-build/launcher} $(BIN)/python -m normkit run -m normkit build

libraries: $(VENV)/.build-tools  ## what `pip install` compiles; it needs no torch
	MAKEFLAGS=--no-print-directory $(BIN)/python setup.py --quiet build_ext --inplace

installer:  ## the .run package for C and GE users; needs a CANN toolkit
	$(PYTHON) cmake/op_package.py

toolkit-check:  ## build with CANN's compiler, and run on its own simulator; needs a CANN toolkit and no chip
	$(PYTHON) cmake/toolkit_check.py

clean:
	rm -rf build dist python/normkit/_native

$(VENV)/.build-tools: requirements-dev.txt cmake/no_npu_autoload.pth
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	cp cmake/no_npu_autoload.pth "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')"
	$(PIP_INSTALL) --constraint requirements-dev.txt cmake setuptools
	touch $@

$(VENV)/.installed: $(VENV)/.build-tools
	$(PIP_INSTALL) -r requirements-dev.txt
	touch $@
