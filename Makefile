PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv
	$(BIN)/python examples/demo.py

test: .venv
	$(BIN)/pytest

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Dated back while installing, so that an install which fails is tried again.
.venv: pyproject.toml
	$(PYTHON) -m venv .venv
	@touch -t 200001010000 .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch .venv
