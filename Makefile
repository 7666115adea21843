# Every target does its own set-up. To use an environment that you already have: make VENV=<its folder> ...
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))

CXX_FILES = $(shell find $(wildcard op_* sim python examples tests benchmarks) -name _native -prune -o \
                         \( -name '*.cpp' -o -name '*.h' \) -print)

.PHONY: run test lint mutation slow sanitize install-check format build installer clean

run: build  ## forward and backward at Flux's size, on the simulator and the CPU
	$(BIN)/python examples/flux_forward_backward.py

test: lint
	$(BIN)/python -m pytest -n 2 --dist loadfile -q

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@echo clang-format && $(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python cmake/tidy.py
	$(BIN)/python sim/lint/device_language.py op_kernel examples/own_kernel/op_kernel

mutation: build  ## drop each sync of the kernels in turn; the simulator must notice
	$(BIN)/python tests/sim/mutate_syncs.py

slow: build  ## inputs of many gigabytes, and the wide random sweeps; needs 24 GiB
	$(BIN)/python -m pytest -m slow -q --ignore tests/stress/test_install.py

install-check: build  ## a wheel, an sdist and a git URL, each into a new environment; needs PyPI
	$(BIN)/python -m pytest -m slow -q tests/stress/test_install.py

sanitize: $(VENV)/.installed  ## the native code under AddressSanitizer and UBSan
	tests/stress/sanitize.sh

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

build: $(VENV)/.installed
	$(BIN)/python setup.py --quiet build_ext --inplace

installer:  ## the .run package for C and GE users; needs a CANN toolkit
	$(PYTHON) cmake/op_package.py

clean:
	rm -rf build dist python/normkit/_native

$(VENV)/.installed: requirements-dev.txt cmake/no_npu_autoload.pth
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	cp cmake/no_npu_autoload.pth "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')"
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements-dev.txt
	touch $@
