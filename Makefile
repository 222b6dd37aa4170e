# Each target first builds what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
TORCH ?= 2.11.0 2.16.0  # The oldest and the newest that pyproject.toml allows.

.PHONY: train test lint test-slow test-torch test-simulators test-mjlab test-jax test-gpu test-windows test-slurm bench-setup

train: .venv/.has-core
	$(BIN)/python train.py env=pendulum vec=subproc vec.num_envs=4 $(ARGS)

test: .venv/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-slow: .venv/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m slow $(ARGS)

test-torch: $(TORCH:%=.venv-torch/%/.has-torch)
	for version in $(TORCH); do \
		.venv-torch/$$version/bin/python -m pytest -n auto --maxprocesses 4 tests/compile tests/accel $(ARGS) || exit; \
	done

test-simulators: test-mjlab test-jax

test-mjlab: .venv-simulators/mjlab/.has-mjlab
	$(<D)/bin/python -m pytest -m simulators tests/simulators/test_mjlab.py $(ARGS)

test-jax: .venv-simulators/jax/.has-jax
	$(<D)/bin/python -m pytest -m simulators tests/simulators --ignore tests/simulators/test_mjlab.py $(ARGS)

test-gpu: .venv/.has-test
	$(BIN)/python -m pytest tests/gpu -m gpu -n auto --maxprocesses 16 --dist worksteal --junitxml runs/gpu-tests.xml \
		-o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true $(ARGS)

test-windows: .venv/.has-test
	$(BIN)/python -m pytest -m windows tests/platforms/test_windows.py $(ARGS)

test-slurm: .venv/.has-test
	$(BIN)/python -m pytest -m slurm tests/platforms/test_slurm.py $(ARGS)

lint: .venv/.has-test .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-setup: .venv/.has-bench .venv-peers/.has-peers .venv-d3rlpy/.has-d3rlpy

.venv-peers/.has-peers: benchmarks/peers.txt
.venv-d3rlpy/.has-d3rlpy: benchmarks/d3rlpy.txt
.venv-peers/.has-peers .venv-d3rlpy/.has-d3rlpy:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $^
	@touch $@

.venv-torch/%/.has-torch: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -Ev '^(torch|setuptools)==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet -c $(@D)/constraints.txt -e . torch==$* hypothesis pytest-xdist
	@touch $@

# mjlab needs another MuJoCo than constraints.txt has, and its viewer needs older versions of the other three.
.venv-simulators/mjlab/.has-mjlab: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -Ev '^(mujoco|rich|trimesh|websockets)' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet -c $(@D)/constraints.txt -e '.[mjlab,export]' hypothesis pytest
	@touch $@

.venv-simulators/jax/.has-jax: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -c constraints.txt -e '.[playground,craftax,export]' hypothesis pytest
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.$(if $(filter core,$*),,[$*])'
	@touch $@
