PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-extras test-lowest test-newest lint notebooks

demo: $(VENV)/.core
	@run=runs/demo-$$(date +%Y%m%d-%H%M%S) && \
	$(BIN)/gtrxl train gtrxl/RepeatAfterMe-v0 --total-timesteps 120000 --run-dir $$run && \
	$(BIN)/gtrxl evaluate $$run && \
	printf 'The learning curve: ' && $(BIN)/gtrxl plot $$run

test: $(VENV)/.dev
	$(PYTEST) --ignore tests/extras

# What needs an optional package, the notebooks and the manual's examples.
test-extras: $(VENV)/.dev-extras
	$(INSTALL) $(BIN)/python --no-deps 'popgym-arcade>=0.0.7'
	$(PYTEST) tests/extras

# A short use of each command, by the gtrxl that is installed in $$dir/venv.
define TRY
cp tests/formats/study_v1/study.toml $$dir; cd $$dir; unset PYTHONPATH; \
gtrxl="venv/bin/gtrxl --no-compile-cache"; \
$$gtrxl train CartPole-v1 --preset paper --total-timesteps 2048 --eval.every 1 --run-dir plain; \
$$gtrxl train popgym-RepeatPreviousEasy-v0 --total-timesteps 5120 --run-dir general; \
$$gtrxl resume general --total-timesteps 10240; \
$$gtrxl evaluate general --num-episodes 4; \
$$gtrxl plot plain general; \
venv/bin/python -c 'import gtrxl; agent = gtrxl.load("general").agent; print(agent.predict(1)[0]); \
gtrxl.viz.plot_attention_by_lag(agent.trace(agent.config.env.id)).savefig("attention.png")'; \
$$gtrxl sweep study.toml --out study --workers 1; \
$$gtrxl report study
endef

# With the oldest release of each dependency that pyproject.toml allows.
test-lowest: $(BIN)/uv
	@set -e; dir=$$(mktemp -d); trap 'rm -rf "$$dir"' EXIT; set -x; \
	$(BIN)/uv venv --quiet --python $(BIN)/python $$dir/venv; \
	$(INSTALL) $$dir/venv --resolution lowest-direct -r pyproject.toml --extra popgym; \
	$(INSTALL) $$dir/venv --no-deps .; \
	$(TRY)

# The wheel, with the newest dependencies, on the newest Python that is on the PATH or in pyenv.
NEWEST ?= $(shell for python in $$(seq -f python3.%g 11 20) $(HOME)/.pyenv/versions/3.*/bin/python; do \
	$$python -c 'import sys; print(sys.hexversion, sys.executable)' 2>/dev/null; \
	done | sort -n | tail -1 | cut -d' ' -f2-)
test-newest: $(BIN)/uv
	@set -e; dir=$$(mktemp -d); trap 'rm -rf "$$dir"' EXIT; set -x; \
	$(BIN)/uv build --quiet --python $(BIN)/python --wheel --out-dir $$dir; \
	$(BIN)/uv venv --quiet --python "$(NEWEST)" $$dir/venv; \
	$(INSTALL) $$dir/venv "$$(echo $$dir/*.whl)[popgym,export]"; \
	$(TRY); \
	$$gtrxl export plain; \
	$$gtrxl export general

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
