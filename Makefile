PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: train test test-full test-tritons gpu-report lint format

train: $(READY)
	$(BIN)/python -m tilegrad train $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-full: $(READY)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadgroup --full $(ARGS)

# Triton's private API moves, so the device tests also run at both ends of the supported range.
test-tritons: $(VENV)/triton-3.6 $(VENV)/triton-3.9
	for triton in $^; do \
		PYTHONPATH=$$(realpath $$triton) $(MAKE) test ARGS="tests/engine/device $(ARGS)" || exit; \
	done

# It installs nothing, so that it also works with no network.
gpu-report:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m bench report $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(VENV)/triton-%: | $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --target $@ "triton==$*.*"
