PYTHON ?= python3
BIN := .venv/bin
PIP := PYTHONWARNINGS=ignore $(BIN)/pip install --quiet --constraint constraints.txt
# The editable install links files one by one, so it is renewed whenever the list of files changes.
LINKED := .venv/linked-$(firstword $(shell find src/ratchet flows tasks recipes -type f -not -name '*.pyc' | sort | cksum))

.PHONY: quickstart test test-slow test-gpu lint docs install

quickstart: install
	$(BIN)/ratchet run quickstart

test: install
	$(BIN)/pytest -m "not slow and not gpu"

test-slow: install .tools/bin/weed
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest -m "slow and not gpu"

test-gpu: install
	$(BIN)/pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m ratchet.recipe.reference docs

install: $(LINKED)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PIP) --editable '.[dev]'
	touch $@

# Strict mode is the one that mypy and import-linter can follow into flows/ and tasks/.
$(LINKED): .venv/installed
	$(PIP) --no-deps --editable . --config-settings editable_mode=strict
	rm -f .venv/linked-*
	touch $@

.tools/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge seaweedfs=4.18
