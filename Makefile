PYTHON ?= python3
BIN := .venv/bin
# What only the slow tests need is installed uncompiled, since they import little of it. That part is compiled once.
unexport PYTHONDONTWRITEBYTECODE
PIP := PYTHONWARNINGS=ignore $(BIN)/pip install --quiet --constraint constraints.txt
# The editable install links files one by one, so it is renewed whenever the list of files changes.
LINKED := .venv/linked-$(firstword $(shell find src/ratchet flows tasks blocks recipes -type f -not -name '*.pyc' | sort | cksum))

PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --max-worker-restart 0
CPU_VLLM := $(CURDIR)/.venv-vllm/bin/vllm

.PHONY: quickstart test test-slow test-gpu lint docs surface install cpu-vllm services

quickstart: install
	$(BIN)/ratchet run quickstart

test: install
	$(PYTEST) -m "not slow and not gpu"

test-slow: install .venv/deepspeed .venv/extras services
	RATCHET_VLLM="$(CPU_VLLM)" PATH="$(CURDIR)/.tools/bin:$$PATH" $(PYTEST) -m "slow and not gpu"

test-gpu: install .venv/deepspeed
	RATCHET_VLLM="$${RATCHET_VLLM:-vllm}" $(BIN)/pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m ratchet.recipe.reference docs

surface: install
	$(BIN)/python -m tests.support.surface

install: $(LINKED)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv; the first time takes a few minutes."
	@$(PIP) --editable '.[dev]'
	@touch $@

.venv/deepspeed: .venv/installed
	$(PIP) --no-compile deepspeed
	@touch $@

# Flask is for MLflow's server.
.venv/extras: .venv/installed
	$(PIP) --no-compile ray mlflow-skinny tensorboard wandb flask flask-cors
	@touch $@

# Strict mode is the one that mypy and import-linter can follow into flows/ and tasks/.
$(LINKED): .venv/installed
	@$(PIP) --no-deps --editable . --config-settings editable_mode=strict
	@rm -f .venv/linked-*
	@touch $@

services: cpu-vllm .tools/bin/weed .tools/bin/shellcheck

cpu-vllm: .venv-vllm/installed
	@echo "RATCHET_VLLM=$(CPU_VLLM)"

# For tests only: vLLM's makers publish no CPU wheel on PyPI. Its program asks for the version of a distribution
# named vllm, so one is made up.
.venv-vllm/installed: infra/cpu-vllm.txt
	$(PYTHON) -m venv --clear .venv-vllm
	.venv-vllm/bin/pip install --quiet --no-compile --no-deps --requirement $<
	cd .venv-vllm/lib/python*/site-packages && mkdir vllm-0.32.0.dist-info && \
		printf 'Metadata-Version: 2.1\nName: vllm\nVersion: 0.32.0+cpu\n' > vllm-0.32.0.dist-info/METADATA
	touch $@

.tools/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge seaweedfs=4.18

.tools/bin/shellcheck: | .tools/bin/weed
	micromamba install --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge docker-compose shellcheck
