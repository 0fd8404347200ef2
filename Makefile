BIN := .venv/bin
PYTHON ?= $(or $(wildcard $(BIN)/python),python3)
INSTALLED := .venv/.installed
TWO_AT_A_TIME := --numprocesses 2 --dist loadfile --no-loadscope-reorder
FAULTS := tests/checkpoints/test_interrupted_saves.py tests/distributed/test_signals.py tests/commands/test_launcher.py

.PHONY: install demo test test-exhaustive test-faults test-torchao architectures test-oldest install-check lint compile-check gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/flashpipe train

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest $(TWO_AT_A_TIME) $(ARGS)

test-exhaustive: install
	OMP_NUM_THREADS=1 $(BIN)/pytest $(TWO_AT_A_TIME) -m exhaustive $(addprefix --ignore=,$(FAULTS)) $(ARGS)

test-faults: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m '' -rP --show-capture=stdout $(FAULTS) $(ARGS)

# Apart from the rest: transformers imports torchao wherever it finds it, which is slow and noisy without CUDA.
test-torchao: install
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target .venv/torchao torchao
	PYTHONPATH=.venv/torchao OMP_NUM_THREADS=1 $(BIN)/pytest tests/runtime/layers/test_fp8.py tests/checkpoints/test_optimizers.py \
		-k 'fp8 or adamw_torch_' $(ARGS)

architectures: install
	OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 $(BIN)/python -m tests.models.exactness.sweep $(ARGS)

test-oldest: .venv-oldest/.installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest $(TWO_AT_A_TIME) $(ARGS)

.venv-oldest/.installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint constraints-oldest.txt --editable '.[dev]'
	touch $@

install-check:
	scripts/check_install.sh $(ARGS)

compile-check: install
	$(BIN)/pytest -m '' tests/kernels/test_compilation.py

# Installs nothing, as a GPU machine may be offline.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
