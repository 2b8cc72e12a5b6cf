#!/usr/bin/env bash
# The property, damage and kill -9 tests, many times over, and with new random trees and rules at each run.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
STATEBRIDGE_LONG=1 .venv/bin/pytest --quiet --numprocesses 2 --timeout 0 "$@" \
  tests/core/test_{boxes,engines}.py tests/formats/test_{damage,side_files}.py tests/trainers/test_damaged_folders.py \
  tests/pipeline/test_{convert,overwrite,staging,in_place,resume}.py tests/rules/test_layouts.py tests/cli/test_batch.py
