# Each target builds the environment that it needs, from the pinned lists in requirements/.
PYTHON ?= python3.11
PYTEST_FLAGS ?= -q
# Tests run side by side, so each gets one thread.
TEST_ENV = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

.PHONY: demo test test-long lint test-legacy test-hosts bench

demo: .venv/.installed
	.venv/bin/optiframe parity ranger

test: .venv/.installed
	$(TEST_ENV) .venv/bin/pytest -n 2 --dist worksteal -m "not long" $(PYTEST_FLAGS)

test-long: .venv/.installed
	$(TEST_ENV) .venv/bin/pytest -n 2 --dist worksteal -m long $(PYTEST_FLAGS)

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-legacy: .venv-legacy/.installed
	OPTIFRAME_TEST_BACKENDS=numpy,keras .venv-legacy/bin/pytest tests/legacy tests/conformance/test_life.py $(PYTEST_FLAGS)

test-hosts: .venv-hosts/.installed .venv-legacy/.installed
	$(TEST_ENV) .venv-hosts/bin/pytest -n 2 --dist worksteal tests/hosts $(PYTEST_FLAGS)
	OPTIFRAME_TEST_BACKENDS=numpy,keras .venv-legacy/bin/pytest tests/legacy_hosts $(PYTEST_FLAGS)

bench: .venv-hosts/.installed
	.venv-hosts/bin/python benchmarks/run.py $(BENCH)

define install
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps $(addprefix -r ,$(filter %.txt,$^))
	$(@D)/bin/pip install --quiet --no-deps --editable .
	touch $@
endef

.venv/.installed: requirements/main.txt pyproject.toml
	$(install)

.venv-legacy/.installed: requirements/legacy.txt pyproject.toml
	$(install)

.venv-hosts/.installed: requirements/main.txt requirements/hosts.txt pyproject.toml
	$(install)
