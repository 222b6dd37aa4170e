# Each target first builds what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint test-slow test-gpu test-windows test-slurm bench-setup

train: .venv/.has-core
	$(BIN)/python train.py env=pendulum vec=subproc vec.num_envs=4 $(ARGS)

test: .venv/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-slow: .venv/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m slow $(ARGS)

test-gpu: .venv/.has-test
	$(BIN)/python -m pytest -m gpu $(ARGS)

test-windows: .venv/.has-test
	$(BIN)/python -m pytest -m windows tests/platforms/test_windows.py $(ARGS)

test-slurm: .venv/.has-test
	$(BIN)/python -m pytest -m slurm tests/platforms/test_slurm.py $(ARGS)

lint: .venv/.has-test .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-setup: .venv/.has-bench .venv-peers/.has-peers

.venv-peers/.has-peers: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet -r $<
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.$(if $(filter core,$*),,[$*])'
	@touch $@
