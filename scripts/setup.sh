#!/usr/bin/env bash
# Makes .venv, with statebridge and all that its demo, notebooks and tests need. Does nothing if that is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."
cmp -s pyproject.toml .venv/installed.toml && exit
"${PYTHON:-python3}" -m venv .venv
.venv/bin/pip install --quiet "torch==${TORCH:-2.13.0}"
.venv/bin/pip install --quiet --editable ".[dev]"
.venv/bin/python -m compileall -q bridge  # as pip does for an install that is not editable
cp pyproject.toml .venv/installed.toml
