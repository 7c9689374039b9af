PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-lowest lint install

## Train nupa-quick from scratch in a new folder under runs/, and score it on unseen prompts.
demo: install
	$(BIN)/numvalue train $(ARGS)

## With glibc's default, each large tensor is mapped anew, and the tests on real models spend their time in page faults.
test: export MALLOC_MMAP_MAX_ = 0
test: export MALLOC_TRIM_THRESHOLD_ = 4000000000
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

## The tests on the lowest versions that pyproject.toml declares.
test-lowest: UV = $(VENV)-lowest/bin/uv pip install --quiet --python $(VENV)-lowest/bin/python
test-lowest:
	$(PYTHON) -m venv --clear $(VENV)-lowest
	$(VENV)-lowest/bin/python -m pip install --quiet uv
	$(UV) --resolution lowest-direct --editable '.[peft,trl,lm-eval,tables,datasets,serve]'
	$(UV) bitsandbytes hypothesis ntloss openpyxl pytest pytest-xdist tenacity
	touch $(VENV)-lowest/.installed
	$(MAKE) test VENV=$(VENV)-lowest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "numvalue needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
