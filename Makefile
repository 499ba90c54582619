# Each target does its own set-up, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
RUN := PATH="$(BIN):$$PATH" $(BIN)/python -m
INSTALL := $(RUN) pip install --quiet $(TORCH)
NATIVE := $(shell find csrc cmake -type f) CMakeLists.txt setup.py
FORMATTED := $(shell find csrc tests torch_tiled -name '*.cpp' -o -name '*.h' -o -name '*.mm')

.PHONY: demo test test-native test-slow benchmarks lint lint-workflows clean
.PRECIOUS: $(VENV)/with-%

demo: $(VENV)/built
	$(RUN) torch_tiled demo

# One thread a worker: the tests' tensors are small, and tests of threading set their own count.
test: $(VENV)/with-test
	OMP_NUM_THREADS=1 $(RUN) pytest -q -n auto --maxprocesses 4 --dist loadfile

test-native: $(VENV)/with-test $(VENV)/with-toolchain
	OMP_NUM_THREADS=1 $(RUN) pytest -q -n 2 --dist loadfile -m toolchain

test-slow: $(VENV)/with-test $(VENV)/with-examples
	$(RUN) pytest -q -m slow

benchmarks: $(VENV)/with-benchmarks
	$(RUN) benchmarks

lint: $(VENV)/with-lint
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED) $(wildcard csrc/gpu/*.metal)

lint-workflows:
	tools/actionlint .github/workflows/*.yml

clean:
	rm -rf $(VENV) build dist *.egg-info torch_tiled/*.so

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# NumPy, or torch warns at every import.
$(VENV)/built: $(VENV)/pyvenv.cfg pyproject.toml $(NATIVE)
	$(INSTALL) numpy --editable .
	touch $@

# Installs an extra's packages by name, since `pip install .[extra]` would compile everything again.
$(VENV)/with-%: $(VENV)/built
	$(BIN)/python tools/requirements.py $* > $@.txt
	$(INSTALL) --requirement $@.txt
	touch $@
