PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# Tests and benchmarks start Python hundreds of times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-vm bench docs check clean

demo: .venv/installed
	$(BIN)/python deploy/demo/demo.py

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

# These boot a real guest under emulation, which needs a core to itself.
test-vm: .venv/installed-dev .vm/root.img .vm/wheels
	$(BIN)/pytest --timeout 3600 $(or $(ARGS),tests/vm)

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

docs: .venv/installed-dev
	$(BIN)/python -m tools.reference

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf --one-file-system .venv .vm

.vm/root.img: tests/vm/build-image.sh tests/vm/fill_registry.py tests/support/nvidia_hook.py
	tests/vm/build-image.sh .vm

# What the guest's own pip needs to follow docs/operators/service.md without a network.
.vm/wheels: pyproject.toml constraints.txt | .venv/installed
	rm -rf $@
	$(BIN)/python -m pip download --quiet --constraint constraints.txt --only-binary :all: \
		--python-version 3.11 --dest $@ . setuptools

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dispatcher needs Python 3.11 or newer; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) '.[dev]'
	touch $@

.venv/installed-bench: .venv/installed-dev
	$(BIN)/python -m pip install --quiet hyperqueue==0.27.0
	touch $@
