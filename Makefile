PYTHON ?= python3
NOTEBOOKS ?= $(sort $(wildcard nbs/*.ipynb nbs/*/*.ipynb nbs/*/*/*.ipynb))
FLAGS ?=
MINUTES ?= 8
BIN := .venv/bin
# With .venv and Quarto on the PATH.
TOOL := bash tools/with_tools.sh
ONE_THREAD := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
# Few of PyTorch's modules are ever imported, so Python compiles them on first use.
INSTALL := $(BIN)/python -m pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

PRETEND := $(BIN)/python tools/pretend_gpu.py
LIVE_RUN := tests/site/test_book.py::test_the_live_chapter_runs_without_its_data

.PHONY: demo gpu pretend-gpu first-gpu-run test pytest notebooks check-exports lint export outputs docs browse quarto lab

demo: .venv/installed
	$(BIN)/ocar demo --out runs/demo

# GPU_PYTHON names an interpreter that already has PyTorch and our requirements.
gpu: $(if $(GPU_PYTHON),,.venv/installed-dev)
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(GPU_PYTHON),$(BIN)/python) tools/gpu.py --minutes $(MINUTES)

# Every test and notebook, on a CUDA device that is only pretended.
pretend-gpu: .venv/installed-dev
	$(PRETEND) $(MAKE) --no-print-directory --keep-going pytest notebooks

# The part of that which a first use of a GPU meets. With PRETEND_NEEDED set, it may not be skipped.
first-gpu-run: .venv/installed-dev
	$(ONE_THREAD) $(PRETEND) $(if $(PRETEND_NEEDED),,--if-possible) \
		$(BIN)/pytest -q tests/gpu/test_cuda.py $(LIVE_RUN)

# The stages that use one core go first, so that those that use every core can fill the end.
test: quarto
	$(MAKE) --no-print-directory --keep-going --jobs 2 $(if $(filter output-sync,$(.FEATURES)),--output-sync) \
		--assume-old=quarto docs first-gpu-run lint check-exports pytest notebooks

pytest: .venv/installed-dev
	$(ONE_THREAD) $(BIN)/pytest -q --numprocesses logical --maxprocesses 8 --dist worksteal --durations 5

notebooks: .venv/installed-dev
	@$(BIN)/python tools/run_notebooks.py --flags "$(FLAGS)" $(NOTEBOOKS)

check-exports: quarto
	$(TOOL) bash tools/check_exports.sh

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy ocar_repro

export: quarto
	$(BIN)/ruff format .
	$(TOOL) bash tools/export.sh

outputs: .venv/installed-dev
	@$(BIN)/python tools/run_notebooks.py --store --flags "$(FLAGS)" $(NOTEBOOKS)

docs: quarto
	$(TOOL) python tools/build_site.py
	$(BIN)/python tools/check_site.py _docs

# Needs Chromium on the PATH. STILLS=--stills renews the pictures of the live figures.
browse: docs
	$(INSTALL) playwright
	$(BIN)/python tools/browse.py $(STILLS)

# A step of its own, so that two stages never install it at once.
quarto: .venv/installed-dev
	@$(TOOL) true

lab: .venv/installed-dev
	$(BIN)/jupyter lab nbs

# Given an interpreter, and what to do if it is too old.
require_python = @$(1) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("$(1) is Python %d.%d, and 3.11 or later is needed: $(2)" % sys.version_info[:2])'

$(BIN)/python:
	$(call require_python,$(PYTHON),add PYTHON=python3.11 to the command)
	$(PYTHON) -m venv .venv

.venv/installed: settings.ini setup.py | $(BIN)/python
	$(call require_python,$(BIN)/python,delete .venv)
	$(INSTALL) -e .
	touch $@

.venv/installed-dev: settings.ini setup.py | $(BIN)/python
	$(call require_python,$(BIN)/python,delete .venv)
	$(INSTALL) -e '.[dev]'
	touch $@ .venv/installed
