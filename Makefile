# `make test VENV=.venv-3.6 TRITON=3.6.0 FLYDSL=0.3.1` tests other releases of the compilers.
# `make test PYTEST_ARGS='-m slow'` runs the tests that a plain `make test` leaves out.
PYTHON ?= python3
VENV ?= .venv
TRITON ?=
FLYDSL ?=
PYTEST_ARGS ?=
PIP = $(VENV)/bin/python -m pip install --quiet $(if $(TRITON),triton==$(TRITON)) $(if $(FLYDSL),flydsl==$(FLYDSL))

.PHONY: build test lint bench

build: $(VENV)/.build
	$(VENV)/bin/build-farm build manifests

test: $(VENV)/.test
	$(VENV)/bin/pytest -n auto --dist loadfile -m 'not slow' $(PYTEST_ARGS)

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict
	$(VENV)/bin/lint-imports

bench: $(VENV)/.test
	set -e; for name in build footprint churn trace scale fetch review cpp; do $(VENV)/bin/python -m benchmarks.$$name; done
	if nvidia-smi -L 2>/dev/null; then \
	  $(VENV)/bin/build-farm build benchmarks && $(VENV)/bin/python -m benchmarks.launch; \
	else echo "launch: skipped, since it needs an sm_90 GPU"; fi

$(VENV)/.build: pyproject.toml build_farm/runtime/plans/c_executor.c
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(PIP) -e .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.build
	$(PIP) -e '.[$*]'
	touch $@
