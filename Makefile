# Each target sets up what it needs in $(VENV), with the versions in constraints/$(STACK).txt. The
# default is the newest stack for that Python. For Colab's:
#   make test VENV=.venv-colab PYTHON=python3.13 STACK=colab
PYTHON ?= python3
VENV ?= .venv
STACK ?= $(shell $(PYTHON) -c 'import sys; print("0.10" if sys.version_info < (3, 12) else "0.12")')
PIP_FLAGS ?= -c constraints/$(STACK).txt
NOTEBOOKS ?= $(sort $(wildcard notebooks/*.ipynb))
MARKS ?= not slow
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --editable

# The chips' compilers take 2 GB for each stack, so they get environments of their own.
CHIPS_VENV ?= .venv-chips
CHIPS_READY := $(foreach stack,colab 0.10 0.12,$(CHIPS_VENV)-$(stack)/.ready)
CHIPS_TEST := bin/python -m pytest -q -n 2 --dist worksteal chips $(ARGS)

.PHONY: demo test test-all test-loaders test-gpu test-oldest-orbax test-latest docs lint bench \
	bench-gpu notebooks chips test-chips test-tpu

demo: $(VENV)/.base
	$(BIN)/python -m jaxaccum.demo $(ARGS)

# The tests mostly wait for XLA, so its cache makes a second run faster.
test: export JAX_COMPILATION_CACHE_DIR ?= $(abspath $(VENV))/compiled
test: $(VENV)/.with-test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "$(MARKS)" $(ARGS)

# Runs the slow tests too.
test-all:
	$(MAKE) test MARKS=

# As `test`, with the tests that need PyTorch and Hugging Face's libraries.
test-loaders: $(VENV)/.with-test-loaders
	JAXACCUM_TEST_LOADERS=1 $(MAKE) test

# Runs all tests on one NVIDIA GPU, but for those that need several devices.
test-gpu: $(VENV)/.with-cuda
	JAX_PLATFORMS=cuda,cpu $(MAKE) test-all

# Runs the tests of checkpoints with the oldest Orbax that pyproject.toml admits.
test-oldest-orbax: $(VENV)/.with-test
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/oldest-orbax \
		orbax-checkpoint==0.11.26 nest-asyncio==1.6.0
	PYTHONPATH=$(abspath $(VENV))/oldest-orbax $(MAKE) test ARGS=tests/checkpoints

# Tries what a plain `pip install` gives today. Any release can break this, so CI leaves it out.
test-latest:
	rm -rf .venv-latest
	$(MAKE) demo test-all VENV=.venv-latest PYTHON=$$(.ci/recent-python) PIP_FLAGS=

docs: $(VENV)/.with-test
	$(BIN)/python docs/reference.py

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.base
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(VENV)/.with-cuda
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# Compiles for GPUs and TPUs that need not be there. This needs Linux on x86-64.
chips: $(CHIPS_READY) $(CHIPS_VENV)-colab/.tpu $(CHIPS_VENV)-0.12/.tpu
	$(CHIPS_VENV)-colab/bin/python -m chips T4 A100 v5e $(ARGS)
	$(CHIPS_VENV)-0.10/bin/python -m chips T4 $(ARGS)
	$(CHIPS_VENV)-0.12/bin/python -m chips T4 A100 v5e $(ARGS)

test-chips: $(CHIPS_READY)
	$(CHIPS_VENV)-colab/$(CHIPS_TEST) --chips T4
	$(CHIPS_VENV)-colab/$(CHIPS_TEST) --chips A100 -k test_fuse
	$(CHIPS_VENV)-0.10/$(CHIPS_TEST) --chips T4
	$(CHIPS_VENV)-0.12/$(CHIPS_TEST) --chips T4

test-tpu: $(CHIPS_VENV)-colab/.tpu
	$(CHIPS_VENV)-colab/$(CHIPS_TEST) --chips v5e

# Runs the notebooks and rewrites their outputs.
notebooks: $(VENV)/.with-notebooks
	$(BIN)/jupyter-execute --inplace --timeout=300 $(NOTEBOOKS)

$(VENV)/.base: pyproject.toml $(wildcard constraints/*.txt)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	@touch $@

$(VENV)/.with-%: $(VENV)/.base
	$(INSTALL) ".[$*]"
	@touch $@

# The GPU's compiler needs ptxas, but no other part of CUDA.
$(CHIPS_VENV)-%/.ready: pyproject.toml constraints/%.txt
	python=$$(.ci/recent-python) && $$python -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -c constraints/$*.txt --editable . \
		jax-cuda12-plugin nvidia-cuda-nvcc-cu12 pytest pytest-xdist
	@touch $@

$(CHIPS_VENV)-%/.tpu: $(CHIPS_VENV)-%/.ready
	$(@D)/bin/python -m pip install --quiet -c constraints/$*.txt "jax[tpu]"
	@touch $@
