PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo demo-model test test-all lint test-long test-arm test-install peers bench

demo: $(VENV)/.runtime
	$(BIN)/python examples/demo.py

# Downloads Granite, which is 2.7 GB.
demo-model: $(VENV)/.dev
	$(BIN)/numbakern generate ibm-granite/granite-3.1-1b-a400m-instruct --prompt "What is a heron?"

# About three minutes on two cores, once the kernels are cached.
test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not long and not slow"

test-all: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not long"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-long: $(VENV)/.dev
	HYPOTHESIS_PROFILE=long $(BIN)/pytest -q -n 2 --dist worksteal -m "hypothesis or long"

test-arm: $(VENV)/.dev
	tests/emulation/run $(BIN)

test-install:
	PYTHON=$(PYTHON) tests/install

# llama.cpp is built from source, so that it uses all that this CPU has.
peers: $(VENV)/.dev
	$(BIN)/pip install -q -e '.[peers]'
	CMAKE_ARGS=-DGGML_NATIVE=ON $(BIN)/pip install -q --no-binary llama-cpp-python llama-cpp-python

bench: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m bench.run

# The pin keeps pip from the newest torch. For its CPU build, see the README.
$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0 -e .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
