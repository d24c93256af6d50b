PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench soak bytecode

demo: bytecode
	$(BIN)/shm-daemon demo

# Three workers keep two cores busy, since many tests wait for a server.
test: $(VENV)/.tools bytecode
	$(BIN)/pytest -n 3 --dist worksteal

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Name some to run only those: make bench BENCH="welch daemon"
BENCH ?= welch commands daemon startup scaling formats brokers retention cycles delivery detection damage mistuning modes sensors web
bench: $(VENV)/.bench bytecode
	for topic in $(BENCH); do OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.$$topic || exit; done

soak: $(VENV)/.tools bytecode
	$(BIN)/python -m benchmarks.soak

# As installing a wheel does. Under PYTHONDONTWRITEBYTECODE, each start would take 0.3 s longer.
bytecode: $(VENV)/.product
	$(BIN)/python -m compileall -q shm_daemon plugins

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.tools: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[test,lint]'
	touch $@ $(VENV)/.product

$(VENV)/.bench: $(VENV)/.tools
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[bench]'
	touch $@
