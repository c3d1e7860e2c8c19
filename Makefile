# Each target sets up what it needs in $(VENV). For Colab's stack:
#   make test VENV=.venv-colab PYTHON=python3.13 PIP_FLAGS="-c constraints/colab.txt"
PYTHON ?= python3
VENV ?= .venv
PIP_FLAGS ?=
NOTEBOOKS ?= $(sort $(wildcard notebooks/*.ipynb))
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --editable

.PHONY: demo test lint bench notebooks

demo: $(VENV)/.base
	$(BIN)/python -m jaxaccum.demo $(ARGS)

test: $(VENV)/.with-test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.base
	$(BIN)/python -m benchmarks $(ARGS)

# Runs the notebooks and rewrites their outputs.
notebooks: $(VENV)/.with-notebooks
	$(BIN)/jupyter-execute --inplace --timeout=300 $(NOTEBOOKS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	@touch $@

$(VENV)/.with-%: $(VENV)/.base
	$(INSTALL) ".[$*]"
	@touch $@
