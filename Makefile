VERSION := $(shell cat .python-version)
BIN := .venv/bin
# A machine without uv gets one inside .venv.
UV := $(firstword $(shell command -v uv) $(BIN)/uv)
NO_PYTHON := tssl needs Python $(VERSION). Install it, or install uv (pipx install uv), which fetches it; then run make again.

.PHONY: demo test lint cuda upgrade

demo: .venv/installed
	$(BIN)/tssl demo

test: .venv/installed lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/installed node_modules/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	npm run --silent lint

cuda: .venv/installed
	$(BIN)/python benchmarks/gpu.py

upgrade: .venv/python-$(VERSION)
	$(UV) pip compile --quiet --upgrade --universal --all-extras --no-header --no-annotate pyproject.toml --output-file constraints.txt
	npm install --no-audit --no-fund --save-dev $$(node --print 'Object.keys(require("./package.json").devDependencies).map((name) => name + "@latest").join(" ")')

# An environment of another Python is replaced.
.venv/python-$(VERSION):
	@if command -v uv >/dev/null; then \
		uv venv --quiet --clear --python $(VERSION) .venv; \
	elif python$(VERSION) --version >/dev/null 2>&1; then \
		python$(VERSION) -m venv --clear .venv && $(BIN)/pip install --quiet --constraint constraints.txt uv; \
	else \
		echo "$(NO_PYTHON)" >&2; exit 1; \
	fi
	@touch $@

.venv/installed: .venv/python-$(VERSION) pyproject.toml constraints.txt
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraints constraints.txt --editable ".[dev]"
	@touch $@

node_modules/installed: package.json package-lock.json
	@command -v npm >/dev/null || { echo "Checking the web page needs Node.js 26. Install it; then run make again." >&2; exit 1; }
	npm ci --silent --no-audit --no-fund
	@touch $@
