PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, and each would compile the whole source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-lowest frameworks lint bench reference

demo: .venv/installed
	$(BIN)/spanwatch demo

# Most tests wait on other processes, so five at a time suit even two cores.
SIDE_BY_SIDE := -n 5 --dist loadfile --no-loadscope-reorder

test: .venv/installed-dev
	$(BIN)/pytest -q $(SIDE_BY_SIDE)

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -m slow --ignore tests/frameworks

# The default tests, on the oldest version of each dependency that pyproject.toml allows.
test-lowest: .venv/installed-dev
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip compile --quiet --resolution lowest-direct --extra apprise --extra msk pyproject.toml -o .venv-lowest/pins
	$(BIN)/uv pip install --quiet --python .venv-lowest --constraints .venv-lowest/pins --editable ".[dev]"
	.venv-lowest/bin/pytest -q $(SIDE_BY_SIDE)

frameworks: .venv/installed-dev
	$(BIN)/pytest -q -m slow tests/frameworks

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks

reference: .venv/installed-dev
	$(BIN)/python -m docs.reference.generate

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/installed
