VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
INSTALLED := .venv/installed-$(VERSION)

.PHONY: demo test lint wheel gpu

demo: $(INSTALLED)
	$(BIN)/cascadegan fit --config demo

test: $(INSTALLED)
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: $(INSTALLED)
	.ci/wheel

gpu: $(INSTALLED)
	$(BIN)/python benchmarks/gpu.py

# A .venv that is broken, or of another Python, is replaced.
$(INSTALLED): pyproject.toml
	@$(BIN)/python --version 2>/dev/null | grep -qF "Python $(VERSION)." || $(PYTHON) -m venv --clear .venv
	@echo "Installing into .venv, which takes a few minutes the first time"
	@$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@
