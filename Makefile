# Every target makes its own virtual environment. Set EXTRA to choose the GPU extra yourself.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The newest CUDA that NVIDIA's driver supports, if there is one.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')
ifneq ($(CUDA),)
EXTRA ?= $(shell [ $(CUDA) -ge 13 ] && echo cuda13 || echo cuda12)
else ifneq ($(wildcard /dev/kfd),)
EXTRA ?= $(if $(shell command -v rocminfo),rocm)
endif

# Packages are installed without bytecode, and each of many test processes would compile them anew.
unexport PYTHONDONTWRITEBYTECODE

COMMA := ,
SUFFIX := $(if $(EXTRA),$(COMMA)$(EXTRA))
CXX_FILES := $(wildcard ffi/*.cc ffi/*.h tests/support/native/*)
# TESTS takes more of pytest's options, such as TESTS="tests/ops/scan --exhaustive".
PYTEST = $(BIN)/pytest -q --dist worksteal $(TESTS)
ON_CPU = JAX_PLATFORMS=cpu $(PYTEST) -n auto
WITH_SHARE = XLA_PYTHON_CLIENT_PREALLOCATE=true XLA_PYTHON_CLIENT_MEM_FRACTION=

.PHONY: demo test test-integration test-targets test-gpu test-gpu-small test-gpu-large \
	test-llama test-install test-releases fuzz benchmark docs lint

demo: $(VENV)/has-examples$(SUFFIX)
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test$(SUFFIX)
	$(ON_CPU) -m "not (gpu or integration or targets or checkpoint)"

test-integration: $(VENV)/has-test$(SUFFIX)
	$(ON_CPU) -m "integration and not (gpu or checkpoint)"

test-targets: $(VENV)/has-test$(SUFFIX)
	$(ON_CPU) -m "targets and not gpu"

# Each process takes a fixed share of the card, and a fifth is left for their CUDA contexts.
# compute-sanitizer 13.0 crashes at times beside other test processes, so its tests run alone.
test-gpu: $(VENV)/has-test$(SUFFIX)
	$(BIN)/python -c "import jax; assert jax.default_backend() == 'gpu', 'JAX finds no GPU.'"
	$(MAKE) --jobs 2 --keep-going test-gpu-small test-gpu-large
	$(PYTEST) -m memcheck

# The large tests run in turn, so these leave them a whole core.
test-gpu-small: $(VENV)/has-test$(SUFFIX)
	$(WITH_SHARE)0.026 nice $(PYTEST) -n auto --maxprocesses 15 \
		-m "gpu and not (large or memcheck or checkpoint)"

test-gpu-large: $(VENV)/has-test$(SUFFIX)
	$(WITH_SHARE)0.4 $(PYTEST) -m "gpu and large"

# Random calls of every op. FUZZ takes its options, such as FUZZ="--seed 1 --cases 600" or --help.
fuzz: $(VENV)/has-test$(SUFFIX)
	PYTHONPATH=tests/support $(BIN)/python -m fuzz $(if $(EXTRA),,--implementation interpret) $(FUZZ)

test-llama: $(VENV)/has-test$(COMMA)transformers$(SUFFIX) $(VENV)/packers
	$(PYTEST) -n 2 -m checkpoint

test-install:
	PYTHON=$(PYTHON) tests/install.sh

test-releases:
	PYTHON=$(PYTHON) tests/releases.sh

# ONLY takes filters and options, such as ONLY="peers/attention" or ONLY=--help.
benchmark: $(VENV)/has-benchmarks$(SUFFIX)
	$(BIN)/python benchmarks/run.py $(ONLY)

docs: $(VENV)/has-docs$(SUFFIX)
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

lint: $(VENV)/has-lint$(SUFFIX)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/cmake -S ffi -B build/lint -DPython_EXECUTABLE=$(abspath $(BIN))/python \
		-DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS=-Werror
	$(BIN)/cmake --build build/lint --parallel 2

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Neither imports beside today's transformers, so the tests take single modules from them.
$(VENV)/packers: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $@ autoawq==0.2.9
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $@ \
		--python-version 3.11 --only-binary :all: auto-gptq==0.7.1

# The file's name lists the extras. The handler is rebuilt when its source changes.
$(VENV)/has-%: pyproject.toml $(wildcard ffi/*) | $(BIN)/python
	@echo "Installing jax_fused[$*] into $(VENV)"
	$(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]"
	@touch $@
