# `make demo` and `make test` set up everything they need, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-seqio lint install

demo: install
	$(BIN)/specjax generate --target google-t5/t5-large --draft google-t5/t5-small --trace \
		"translate English to German: The committee postponed its decision until spring."
	$(BIN)/specjax bench --target google-t5/t5-large --draft google-t5/t5-small

test: install
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

test-slow: $(VENV)/.experiments
	$(BIN)/pytest -q -m slow

# TensorFlow looks for a cloud metadata server, so where the system allows it gets no network.
test-seqio: $(VENV)/.seqio
	$$(unshare -rn true 2>/dev/null && echo unshare -rn) $(BIN)/pytest -q -m seqio

lint: $(VENV)/.experiments
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/.installed

$(VENV)/.experiments $(VENV)/.seqio: $(VENV)/.%: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	@touch $@

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("specjax needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	@touch $@
