PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraints constraints.txt

# Only the make command line sets these: URL or MODEL in the environment belongs to something else.
CONFIG := overview
SERVER :=
MODEL :=
URL :=
PACKAGE :=
OUT :=
ONLY :=
quote = '$(subst ','\'',$(value $(1)))'
option = $(if $(value $(2)),$(1)$(call quote,$(2)))
OPTIONS = $(call option,--server=,SERVER) $(call option,--model=,MODEL) $(call option,--url=,URL) \
	$(call option,--set=server.package=,PACKAGE) $(call option,--out=,OUT)

.PHONY: setup bench smoke test lint test-engines test-agents verify figures perf constraints

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	@echo "Setting up .venv" >&2
	@$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	@$(INSTALL) --compile-bytecode --editable .
	@touch $@

.venv/dev: .venv/installed
	@$(INSTALL) --editable '.[dev]'
	@touch $@

bench: setup
	@$(BIN)/prefixbench run $(call quote,CONFIG) $(OPTIONS)

smoke: setup
	@$(BIN)/prefixbench run smoke $(OPTIONS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: .venv/dev
	$(BIN)/pytest -q -n 2 --dist loadfile

test-engines: .venv/dev
	PREFIXBENCH_VLLM_PACKAGE=$(call quote,PACKAGE) $(BIN)/pytest -m engines -rs $(call option,-k ,SERVER)

test-agents: .venv/dev
	$(BIN)/pytest -m agents -rs $(call option,-k ,ONLY)

verify: .venv/dev
	$(INSTALL) $(if $(PIP_FIND_LINKS),--find-links $(call quote,PIP_FIND_LINKS),--torch-backend cpu) --editable '.[verify]'
	$(BIN)/pytest -m verify

figures: .venv/dev
	$(BIN)/python notebooks/execute.py

perf: setup
	@$(BIN)/python perf/run.py $(ONLY)

constraints: setup
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra dev pyproject.toml --output-file constraints.txt
