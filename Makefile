# Each target sets up what it needs in $(VENV). It takes Python 3.11 or newer and a C++20 compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := pyproject.toml CMakeLists.txt $(shell find cpp -type f)

.PHONY: demo test test-card lint bench

demo: $(VENV)/.examples
	$(BIN)/python examples/train_gpt_flax.py $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -q $(ARGS)

test-card: $(VENV)/.test $(VENV)/.plan
	$(BIN)/python -m simulator -m pytest -n auto --maxprocesses 4 --dist worksteal -q $(ARGS)

lint: $(VENV)/.test
	$(BIN)/pip install -q "pip>=25.1" && $(BIN)/pip install -q --group lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $$(find cpp benchmarks simulator -name '*.cc' -o -name '*.h')

bench: $(VENV)/.deepspeed
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks.speed $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples $(VENV)/.test $(VENV)/.plan $(VENV)/.bench: $(VENV)/.%: $(NATIVE) | $(BIN)/pip
	@echo "Installing packages and compiling the C++ kernel. That takes a few minutes, once."
	$(BIN)/pip install -e ".[$*]" $(PINS)
	touch $@

# DeepSpeed builds against the PyTorch that is already there.
$(VENV)/.deepspeed: $(VENV)/.bench
	DS_ACCELERATOR=cpu $(BIN)/pip install -q --no-build-isolation deepspeed
	touch $@
