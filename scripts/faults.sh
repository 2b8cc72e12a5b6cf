#!/usr/bin/env bash
# The property, damage and kill -9 tests, many times over, and with new random trees and rules at each run.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
STATEBRIDGE_LONG=1 .venv/bin/pytest --quiet --numprocesses 2 --timeout 0 "$@" \
  tests/core/test_boxes.py tests/formats/test_{any_to_any,damage,staging}.py tests/mapping/test_layouts.py tests/cli/test_batch.py
