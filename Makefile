# `make demo` and `make test` set up everything they need, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint install

demo: install
	$(BIN)/specjax generate --target google-t5/t5-large --draft google-t5/t5-small --trace \
		"translate English to German: The committee postponed its decision until spring."
	$(BIN)/specjax bench --target google-t5/t5-large --draft google-t5/t5-small

test: install
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 8

test-slow: install
	$(BIN)/pytest -q -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("specjax needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	@touch $@
