PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow frameworks lint bench

demo: .venv/installed
	$(BIN)/spanwatch demo

# Most tests wait on other processes, so three at a time suit even two cores.
test: .venv/installed-dev
	$(BIN)/pytest -q -n 3 --dist loadfile

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -m slow --ignore tests/frameworks

frameworks: .venv/installed-dev
	$(BIN)/pytest -q -m slow tests/frameworks

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/installed
