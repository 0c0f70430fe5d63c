PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8
TABLE := tests/kernels/test_table.py tests/kernels/test_second_derivatives.py
CHIPS := tests/kernels/test_chips.py tests/kernels/test_products.py
SEED := $(shell date +%s)

.PHONY: train test test-full test-tritons gpu-report docs lint format

train: $(READY)
	$(BIN)/python -m tilegrad train $(ARGS)

test: $(READY)
	$(PYTEST) --dist worksteal $(ARGS)

# What `make test` leaves out. Each part is also a target, such as test-full-table.
FULL_table := $(TABLE) -m full
FULL_chips := $(CHIPS) -m full --sample 0.4
FULL_drawn := -m "grows and not full"
FULL_huge := -m xdist_group
FULL_rest := $(addprefix --ignore=,$(TABLE) $(CHIPS)) -m "full and not xdist_group"

test-full: $(addprefix test-full-,table chips drawn rest huge)

test-full-%: $(READY)
	$(PYTEST) --dist loadgroup --full --seed $(SEED) $(or $(FULL_$*),$(error no part is named $*)) $(ARGS)

# Triton's private API moves, so the device tests also run at both ends of the supported range.
test-tritons: $(VENV)/triton-3.6 $(VENV)/triton-3.9
	for triton in $^; do \
		PYTHONPATH=$$(realpath $$triton) $(MAKE) test ARGS="tests/engine/device $(ARGS)" || exit; \
	done

# It installs nothing, so that it also works with no network.
gpu-report:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m bench report $(ARGS)

docs: $(READY)
	$(BIN)/python docs/reference.py build/api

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
