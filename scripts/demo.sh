#!/usr/bin/env bash
# Moves a training run from FSDP2 to Flax NNX and back, on the CPU. Its files go to build/demo.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
rm -rf build/demo
mkdir -p build/demo
PYTHONWARNINGS=ignore .venv/bin/python -m examples.migration build/demo
