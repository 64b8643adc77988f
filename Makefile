# Every target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: demo install quick test lint benchmarks gpu-check table examples notebooks

demo: .venv/.installed
	$(BIN)/attnres-lens demo $(ARGS)

install: .venv/.installed

quick: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow" tests $(ARGS)

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/.installed-dev
	$(BIN)/python benchmarks/schemes.py $(ARGS)
	$(BIN)/python benchmarks/recording.py $(ARGS)
	$(BIN)/python benchmarks/prefill.py
	$(BIN)/python benchmarks/store.py
	$(BIN)/python benchmarks/depth.py
	$(BIN)/python benchmarks/discovery.py
	$(BIN)/python benchmarks/ranks.py
	$(BIN)/python benchmarks/corpus.py $(ARGS)
	$(BIN)/python benchmarks/spikes.py $(ARGS)
	$(BIN)/python benchmarks/spike_faults.py
	$(BIN)/python benchmarks/data.py
	$(BIN)/python benchmarks/dashboard.py

# A training image has its own build of torch. If PYTHON already has this package and transformers, nothing is installed.
HAS_BOTH := import sys, importlib.util as u; sys.exit(not (u.find_spec("attnres_lens") and u.find_spec("transformers")))
gpu-check:
	@python=$(PYTHON); \
	if ! $$python -P -c '$(HAS_BOTH)'; then $(MAKE) .venv/.installed-dev || exit; python=$(BIN)/python; fi; \
	$$python benchmarks/gpu_check.py --device $(DEVICE) $(ARGS)

table: .venv/.installed-dev
	cd tests && ../$(BIN)/python -m zoo.table ../docs/models-tried.md

examples: .venv/.installed
	$(BIN)/python examples/example_runs.py

notebooks: .venv/.installed-dev
	PATH=$(CURDIR)/$(BIN):$$PATH python notebooks/refresh.py notebooks/*.ipynb

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	@# A test records NeMo's Kimi K3, which needs none of its dependencies. They would change our transformers.
	$(BIN)/python -m pip install --constraint constraints.txt --no-deps nemo-automodel
	touch $@ .venv/.installed
