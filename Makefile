# Each target makes the environment that it needs.
PYTHON ?= python3

.PHONY: demo test quick lint bench

demo test:
	$(PYTHON) scripts/start.py $@

quick: .venv/ready
	.venv/bin/pytest -n auto -q -m 'not slow'

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/mypy --platform win32 --cache-dir .mypy_cache/windows
	.venv/bin/lint-imports

bench: .venv/ready .venv-peers/ready
	.venv/bin/python benchmarks/run.py --write

.venv-peers/ready: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --disable-pip-version-check -r benchmarks/peers.txt
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) scripts/start.py install
