PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test test-services lint bench

demo: $(VENV)/.has-base
	$(VENV)/bin/distglm demo --overwrite

test: $(VENV)/.has-test
	$(VENV)/bin/pytest -n 2 --dist loadfile --ignore tests/services

# SLURM's tests need root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-services: $(VENV)/.has-services
	$(VENV)/bin/pytest -n 2 --dist loadfile tests/services

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.has-bench
	$(VENV)/bin/python -m benchmarks

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-base: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable ".[$*]"
	touch $@
