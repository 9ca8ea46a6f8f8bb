PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

# The first job does not fit, and `plan` says so with status 1.
demo: .venv
	$(BIN)/muster plan examples/too-wide.yaml --cluster examples/cluster.yaml || test $$? -eq 1
	@echo
	$(BIN)/muster run examples/job.yaml --local examples/cluster.yaml --working-dir examples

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
