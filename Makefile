# Every target sets up what it needs in $(VENV). Choose another torch with, for one, `make test TORCH=torch==2.11.0`.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(abspath $(VENV))/bin
# pip would make its bytecode on one core, and for the packages' own tests too. A few of their files do not
# compile on this Python, which is harmless.
PIP := $(BIN)/pip install -q --no-compile
COMPILE := $(BIN)/python -m compileall -qq -j0 -x '/tests?/' $(VENV)/lib || true
# The tests start many Pythons, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE
# The tests that need no second process, and the main ones of those that do.
QUICK := tests/test_architecture.py tests/compat/test_internals.py tests/comm/test_ops.py tests/comm/test_transports.py \
	tests/tensor/test_cut.py tests/tensor/test_redistribute.py tests/tensor/test_rules.py tests/tensor/test_layerwise.py \
	tests/params/test_layout.py tests/plan/test_planner.py tests/plan/test_plan_file.py \
	tests/run/test_config.py tests/run/test_engine.py tests/run/test_planning.py

SEEDS ?= 0-99

.PHONY: demo test quick generated kernels lint bench

demo: $(VENV)/.installed
	$(BIN)/lightning-mp $(ARGS)

# mypy uses one core, so it runs beside the tests.
test: $(VENV)/.installed-dev
	$(MAKE) lint & $(BIN)/pytest -q -n 2 $(ARGS); tests=$$?; wait $$! && exit $$tests

quick: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 $(QUICK) $(ARGS)

generated: $(VENV)/.installed-dev
	SEEDS=$(SEEDS) $(BIN)/pytest -q -n 2 --tb=short --show-capture=stdout --disable-warnings tests/generated/test_generated.py $(ARGS)

# These packages stay out of $(VENV)'s path: Triton is large, and transformers would import torchao in every test.
kernels: $(VENV)/.installed-dev
	$(PIP) --no-deps --upgrade --target $(VENV)/kernels "triton==3.9.*" liger-kernel==0.6.2 "torchao==0.18.*"
	TRITON_INTERPRET=1 PYTHONPATH=$(abspath $(VENV))/kernels $(BIN)/pytest -q -k "liger or torchao" tests/tensor/test_declared_kernels.py $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/speed.py $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)"
	$(PIP) -e .
	$(COMPILE)
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) -e ".[dev]"
	$(COMPILE)
	touch $@
