PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TESTS ?= not slow and not extended
PROMPT ?= Explain in a few sentences how a rainbow forms.

.PHONY: demo test lint bench

demo: $(VENV)/.installed
	@echo "Starting the model. The first run downloads and compiles it."
	$(BIN)/gorgon chat -p "$(PROMPT)" $(FLAGS)

# The workers fill the cores, so further threads in torch and numpy would only spin.
test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "$(TESTS)" $(FLAGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet cmake matplotlib
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks.tables $(FLAGS)

$(VENV)/.installed: pyproject.toml
	@echo "Installing Gorgon into $(VENV). This happens once."
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
