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

COMMA := ,
SUFFIX := $(if $(EXTRA),$(COMMA)$(EXTRA))
# All test processes share one GPU, and some tests need 30 GiB of it.
WORKERS ?= $(if $(EXTRA),4,auto)
CXX_FILES := $(wildcard ffi/*.cc ffi/*.h tests/native/*)

.PHONY: demo test fuzz test-targets test-llama test-install test-releases benchmark lint

demo: $(VENV)/has-examples$(SUFFIX)
	$(BIN)/python examples/demo.py

# compute-sanitizer 13.0 crashes at times beside other test processes, so its tests run alone.
test: $(VENV)/has-test$(SUFFIX)
	$(BIN)/pytest -q tests/test_memcheck.py
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal -m "not checkpoint and not matrix" \
		--ignore tests/test_memcheck.py

# Random calls of every op. FUZZ takes its options, such as FUZZ="--seed 1 --cases 600" or --help.
fuzz: $(VENV)/has-test$(SUFFIX)
	PYTHONPATH=tests $(BIN)/python -m fuzz $(if $(EXTRA),,--implementation interpret) $(FUZZ)

test-targets: $(VENV)/has-test$(SUFFIX)
	$(BIN)/pytest -q -n auto --dist worksteal -m matrix

test-llama: $(VENV)/has-test$(COMMA)transformers$(SUFFIX)
	$(BIN)/pytest -q -m checkpoint

test-install:
	PYTHON=$(PYTHON) tests/install.sh

test-releases:
	PYTHON=$(PYTHON) tests/releases.sh

benchmark: $(VENV)/has-benchmarks$(SUFFIX)
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/adapters.py
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/chart.py
	$(BIN)/python benchmarks/elementwise.py
	$(BIN)/python benchmarks/attention_accuracy.py
	$(BIN)/python benchmarks/attention_memory.py
	$(BIN)/python benchmarks/sharded_time.py
	$(BIN)/python benchmarks/scan_scaling.py
	$(BIN)/python benchmarks/scan_steps.py
	$(BIN)/python benchmarks/lowering.py
	$(BIN)/python benchmarks/launch_cost.py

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

# The file's name lists the extras. The handler is rebuilt when its source changes.
$(VENV)/has-%: pyproject.toml $(wildcard ffi/*) | $(BIN)/python
	@echo "Installing jax_fused[$*] into $(VENV)"
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
