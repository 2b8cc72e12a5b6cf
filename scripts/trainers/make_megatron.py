"""Has megatron-core write what tests/data/runs/megatron holds. Each release writes the folders of its own layout."""

import contextlib
import json
import shutil
from importlib.metadata import version
from pathlib import Path

import megatron_job
import tiny

STORED = Path(__file__).resolve().parents[2] / "tests/data/runs/megatron"
# By release: each folder's ranks and job.
FOLDERS = {
    "0.16": {"masters": (3, {"bf16": True})},
    "0.21": {"distributed": (2, {"bf16": True, "sharding": "fully_reshardable"})},
}

if __name__ == "__main__":
    script = Path(megatron_job.__file__).resolve()
    release = version("megatron-core").rpartition(".")[0]
    STORED.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(STORED):  # the folder's name is recorded as it is given
        for name, (ranks, job) in FOLDERS[release].items():
            shutil.rmtree(name, ignore_errors=True)
            tiny.torchrun(ranks, script, json.dumps([{**job, "save": name, "until": tiny.HANDED_OVER}]))
