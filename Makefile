PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check
PYTEST := "$(BIN)/python" -m pytest -q -n 2 --dist loadfile
COURSE := course

.PHONY: demo lab lint test test-slow gpu-check gpu-bench bench notebooks

# The demo is the user's own copy of the course. It runs in that folder, as it does in JupyterLab, so both find its results.
demo: $(VENV)/.installed
	@"$(BIN)/workbench" init $(COURSE) --source docstrings
	@cd $(COURSE) && "$(BIN)/workbench" run quickstart.ipynb /dev/null
	@echo "To browse and mark the neighbors, run 'make lab', then Run > Run All Cells."

lab: $(VENV)/.installed
	@test -f $(COURSE)/quickstart.ipynb || $(MAKE) demo
	"$(BIN)/jupyter" lab --allow-root --ServerApp.root_dir=. $(COURSE)/quickstart.ipynb

lint: $(VENV)/.installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

test: lint
	data=$$(mktemp -d) && trap 'rm -rf "$$data"' EXIT && \
	WORKBENCH_DATA="$$data" WORKBENCH_PROGRESS=0 $(PYTEST) -m "not slow" --nbval tests notebooks

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow tests

# These use the Python that is active, because a GPU node brings its own torch and may have no network.
gpu-check:
	$(PYTHON) -m pytest -q tests/gpu

gpu-bench:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) benchmarks/gpu $(OPTIONS)

bench: $(VENV)/.installed-dev
	test -d $(VENV)/rivals || $(PIP) --no-deps --target $(VENV)/rivals retro-pytorch==0.3.9 einops
	test -d $(VENV)/rivals/tokengrams || $(PIP) --no-deps --target $(VENV)/rivals tokengrams==0.3.3
	@status=0; for script in benchmarks/[a-z]*.py; do \
	    echo "== $$script"; PYTHONPATH=$(VENV)/rivals "$(BIN)/python" $$script || status=1; \
	done; exit $$status

notebooks: $(VENV)/.installed-dev
	"$(BIN)/python" tests/notebooks/refresh.py notebooks/*.ipynb

# torch goes first and alone: with the exact version in place, nothing else pulls in another build of it.
$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; pass PYTHON=...")'
	test -x "$(BIN)/python" || $(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	$(PIP) -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) -c constraints.txt -e ".[dev]"
	touch $@
