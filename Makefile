PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-extras test-lowest lint notebooks

demo: $(VENV)/.core
	@run=runs/demo-$$(date +%Y%m%d-%H%M%S) && \
	$(BIN)/gtrxl train gtrxl/RepeatAfterMe-v0 --preset general --total-timesteps 120000 --run-dir $$run && \
	$(BIN)/gtrxl evaluate $$run && \
	printf 'The learning curve: ' && $(BIN)/gtrxl plot $$run

test: $(VENV)/.dev
	$(PYTEST) --ignore tests/extras

# What needs an optional package.
test-extras: $(VENV)/.dev-extras
	$(INSTALL) $(BIN)/python --no-deps 'popgym-arcade>=0.0.7'
	$(PYTEST) tests/extras

# Train, sweep and report with the oldest release of each dependency that pyproject.toml allows.
test-lowest: $(BIN)/uv
	@set -e; dir=$$(mktemp -d); trap 'rm -rf "$$dir"' EXIT; set -x; \
	$(BIN)/uv venv --quiet --python $(BIN)/python $$dir/venv; \
	$(INSTALL) $$dir/venv --resolution lowest-direct -r pyproject.toml; \
	$(INSTALL) $$dir/venv --no-deps .; \
	gtrxl="$$dir/venv/bin/gtrxl --no-compile-cache"; \
	$$gtrxl train CartPole-v1 --total-timesteps 2048 --eval.every 1 --run-dir $$dir/run; \
	$$gtrxl evaluate $$dir/run; \
	$$gtrxl plot $$dir/run; \
	$$gtrxl sweep tests/formats/study_v1/study.toml --out $$dir/study --workers 1; \
	$$gtrxl report $$dir/study

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Run the notebooks again, and keep their pictures.
notebooks: $(VENV)/.dev-extras
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	@touch $@

$(VENV)/.dev $(VENV)/.dev-extras: $(VENV)/.%: pyproject.toml | $(BIN)/uv
	$(INSTALL) $(BIN)/python -e '.[$*]'
	@touch $@
