#!/usr/bin/env bash
# The checks and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH=$PWD/.venv/bin:$PATH
ruff check .
ruff format --check .
mypy
lint-imports
pytest --quiet --numprocesses 2 --dist loadfile "$@"
