PYTHON ?= python3
BIN := .venv/bin
# The package accepts torch 2.11 and up. This is the version that it is developed against.
TORCH := torch==2.13.0
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest

ENVIRONMENT := .venv/installed
NODE_MODULES := labextension/node_modules/installed
BUNDLES := labextension/dist/package.json
EXTENSION := .venv/share/jupyter/labextensions/jupyter-torch-explorer

.PHONY: lab test lint sweep binder build

lab: build  ## Open the tour in JupyterLab
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) $(LAB_OPTIONS) notebooks/tour.ipynb

test: lint  ## Every check and test
	$(BIN)/python tests/browser/chromium.py
	npm --prefix labextension test
	$(PYTEST) -m sweep
	$(PYTEST) -m "not sweep" --numprocesses 2 --dist loadfile

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm --prefix labextension run check

sweep: build  ## The long sweeps in full; `make test` covers a tenth of each
	EXPLORER_SWEEP=all $(PYTEST) -m sweep

binder: build  ## Build binder/ without Docker and try it in a browser; needs micromamba
	$(BIN)/python tests/browser/chromium.py
	$(PYTEST) tests/browser/binder/rehearsal.py

build: $(ENVIRONMENT) $(BUNDLES)

$(NODE_MODULES): labextension/package-lock.json
	npm --prefix labextension ci --ignore-scripts --no-audit --no-fund
	touch $@

# Installing the package copies the extension. A link in its place lets a rebuild show after a page reload.
$(ENVIRONMENT): pyproject.toml | $(NODE_MODULES)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet $(TORCH)
	rm -rf $(EXTENSION)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".[lab,onnx]" --group dev
	rm -rf $(EXTENSION)
	ln -s ../../../../labextension/dist $(EXTENSION)
	touch $@

$(BUNDLES): $(NODE_MODULES) labextension/build.mjs $(shell find labextension/src labextension/schema -type f)
	npm --prefix labextension run build
