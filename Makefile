PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint install

demo: $(INSTALLED)
	$(BIN)/python -m raysearch.run

test: $(INSTALLED) .venv/wheels
	$(BIN)/python -m pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

# Only read, by the tests of our calls to it: installed without CANN it would break `import torch`.
.venv/wheels: | $(INSTALLED)
	-$(BIN)/python -m pip download --quiet --no-deps --dest $@ torch-npu==2.13.0

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
