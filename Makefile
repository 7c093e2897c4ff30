# Each target makes the environment that it needs.
PYTHON ?= python3

.PHONY: demo test quick lint bench

demo: .venv-demo/ready
	.venv-demo/bin/evalckpt demo

test: .venv/ready
	.venv/bin/pytest -n auto

quick: .venv/ready
	.venv/bin/pytest -n auto -q -m 'not slow'

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/ready .venv-peers/ready
	.venv/bin/python benchmarks/run.py --write

.venv-peers/ready: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --disable-pip-version-check -r benchmarks/peers.txt
	touch $@

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
