PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# The tests start hundreds of processes, each of which would else compile the source again.
unexport PYTHONDONTWRITEBYTECODE
# Many tests mostly wait for a server, so more run at once than there are cores.
PYTEST := $(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder

.PHONY: help demo setup setup-all setup-boots test test-boots test-all lint bench soak

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 12

demo: ## Run the broker on an emulated fleet
	@$(PYTHON) scripts/setup_venv.py
	@$(BIN)/broker demo

setup: ## Install what the tests need; once done, this needs no network
	@$(PYTHON) scripts/setup_venv.py dev
	@PYTHONPATH=. $(BIN)/python scripts/setup_tools.py

setup-all: setup ## The same, and gcloud
	@PYTHONPATH=. $(BIN)/python scripts/setup_tools.py --all

setup-boots: setup-all ## The same, and a system to boot; needs root
	@PYTHONPATH=. $(BIN)/python scripts/setup_tools.py --boots

test: setup ## Run the tests, but for the slow ones and the boots
	$(PYTEST) -m "not slow"

test-boots: setup-boots ## Boot VMs under real systemd; needs root
	$(PYTEST) tests/boots

test-all: setup-all ## Run every test that needs no root
	$(PYTEST)

lint: setup ## Check the style, the types, the layers and the migrations
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && \
	export BROKER_DATABASE="sqlite:///$$scratch/broker.db" && \
	$(BIN)/alembic upgrade head && $(BIN)/alembic check

bench: setup-all ## Measure the figures of docs/performance.md
	$(BIN)/python -m benchmarks

soak: setup ## Run a churning fleet under faults, and check that nothing is lost
	$(BIN)/python -m soak
