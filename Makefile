PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNEL_TESTS ?= tests/search/test_kernels.py

.PHONY: demo test test-gpu test-integrations test-py312 test-arm test-avx512 lint bench bench-gpu

demo: $(VENV)/.base
	$(BIN)/nearkin evaluate examples/iris.csv

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist worksteal

test-gpu: .venv-gpu/.ready
	.venv-gpu/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal tests/gpu

test-integrations: .venv-integrations/.installed
	.venv-integrations/bin/pytest -q -m 'imblearn or onnxruntime' tests/learn tests/io/test_models.py

# GPU hosts often run Python 3.12, where the package runs from its source tree.
test-py312: .venv-py312/.ready
	PYTHONPATH=src .venv-py312/bin/python -c 'from nearkin import KNeighborsClassifier; \
		import nearkin.search.backends.gpu_kernels'

# Needs micromamba, and Debian's qemu-user, libc6-arm64-cross and libstdc++6-arm64-cross.
test-arm: .venv-arm/.ready
	NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES= NUMBA_CACHE_DIR=.venv-arm/kernels \
		PYTHONPATH=src:.venv-arm/packages qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu \
		.venv-arm/bin/python -m pytest -q $(KERNEL_TESTS)

# Runs the kernels for AVX-512 and VNNI on a CPU that has only AVX2.
test-avx512: $(VENV)/.test
	for target in 'AVX-512 VNNI' AVX-512 AVX-VNNI; do \
		NEARKIN_EMULATED_TARGET="$$target" NUMBA_CACHE_DIR="$(VENV)/kernels/$$target" \
		$(BIN)/pytest -q -p tests.simd.emulation $(KERNEL_TESTS) || exit; \
	done

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks.core

bench-gpu: .venv-gpu/.ready
	.venv-gpu/bin/pip install -q flashlib
	.venv-gpu/bin/python -m benchmarks.gpu

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(BIN)/pip install -q -e '.[test]'
	touch $@

# PyTorch takes gigabytes, so it stays out of the main environment.
.venv-gpu/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile -e '.[gpu]' pytest pytest-xdist
	touch $@

.venv-arm/.ready: pyproject.toml
	micromamba create -qy -p $(abspath $(@D)) --platform linux-aarch64 -c conda-forge python=3.15
	$(PYTHON) -m pip install -q --no-compile --target $(@D)/packages --python-version 3.15 \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --only-binary :all: \
		'numba==0.68.*' scikit-learn pytest
	touch $@

.venv-py312/.ready:
	python3.12 -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile numba scikit-learn 'triton==3.6.*'
	touch $@

# These extras get their own environments: they need Python 3.14 and an older scikit-learn.
.venv-%/.installed: pyproject.toml
	python3.14 -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile -e '.[$*]'
	touch $@
