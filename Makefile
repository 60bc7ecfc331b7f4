# `make test VENV=.venv-3.6 TRITON=3.6.0 FLYDSL=0.3.1` tests other releases of the compilers.
# `make test PYTEST_ARGS='-m slow'` runs the tests that a plain `make test` leaves out.
PYTHON ?= python3
VENV ?= .venv
TRITON ?=
FLYDSL ?=
PYTEST_ARGS ?=
PIP = $(VENV)/bin/python -m pip install --quiet $(if $(TRITON),triton==$(TRITON)) $(if $(FLYDSL),flydsl==$(FLYDSL))

.PHONY: build test lint bench bench-cpu bench-gpu

build: $(VENV)/.build
	$(VENV)/bin/build-farm build manifests

test: $(VENV)/.test
	$(VENV)/bin/pytest -n auto --dist loadfile -m 'not slow' $(PYTEST_ARGS)

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict
	$(VENV)/bin/lint-imports

# One after the other, even with -j: a benchmark needs the machine to itself.
bench:
	$(MAKE) bench-cpu
	$(MAKE) bench-gpu

bench-cpu: $(VENV)/.bench
	set -e; for name in build footprint churn trace scale fetch review cpp record; do $(VENV)/bin/python -m benchmarks.$$name; done

bench-gpu: $(VENV)/.bench
	set -e; if nvidia-smi -L 2>/dev/null; then \
	  $(VENV)/bin/build-farm build benchmarks manifests/ops.yaml --target sm_90 --tag bench; \
	  for name in 'launch launch:bench' decode torch_compile; do $(VENV)/bin/python -m benchmarks.$$name; done; \
	else echo "launch, decode and torch_compile: skipped, since they need an sm_90 GPU"; fi

$(VENV)/.build: pyproject.toml build_farm/runtime/plans/c_executor.c
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(PIP) -e .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: $(VENV)/.build
	$(PIP) -e '.[$*]'
	touch $@
