# Each target but test-gpu sets up what it needs in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-gpu lint bench test-bench

# One thread: at this size a second gains little, and on a busy machine it costs a lot.
demo: .venv/recipes.stamp
	$(BIN)/gradtight audit examples/leaking_gan.py; test $$? -eq 1
	OMP_NUM_THREADS=1 $(BIN)/gradtight train dcgan --data examples/fashion-mnist --out runs/demo \
		--width 16 --batch-size 32 --learning-rate 1e-3 --steps 2250 --resume

test: .venv/dev.stamp
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# In the Python at hand, whose torch was built for the GPU: it installs nothing.
test-gpu:
	PYTHONPATH=src PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTHON) -m pytest -q -rs tests/gpu tests/training/engine/capture

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks $(ARGS)

test-bench: .venv/dev.stamp
	$(BIN)/pytest -q -n auto --maxprocesses 8 benchmarks/tests

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/recipes.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q "$(TORCH)" -e ".[recipes]"
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q "$(TORCH)" -e ".[recipes,tensorboard,dev]"
	touch $@ .venv/recipes.stamp
