PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint stress bench

demo: .venv
	$(BIN)/python examples/demo.py

# Each process has a Ray cluster of its own, and a file's tests share their fixtures.
test: .venv
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

test-slow: .venv
	$(BIN)/pytest -m slow

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stress: .venv
	$(BIN)/python -m tests.stress

bench: .venv
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/placing.py
	$(BIN)/python benchmarks/hangs.py
	$(BIN)/python benchmarks/packing.py --seeds 10
	$(BIN)/python benchmarks/gangs.py

# Dated back while installing, so that an install which fails is tried again.
.venv: pyproject.toml
	$(PYTHON) -m venv .venv
	@touch -t 200001010000 .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch .venv
