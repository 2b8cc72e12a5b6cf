"""What a released version's batch finished stays finished."""

import json
import os
import shutil

import pytest

import bridge
from tests.support import DATA, stock


@pytest.fixture
def folder(tmp_path):
    """The stored batch, with the times that its sources had."""
    shutil.copytree(DATA / "format-1-batch", tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("runs/**/*"):
        os.utime(file, (1_700_000_000, 1_700_000_000))
    return tmp_path


def statuses(folder):
    return [job["status"] for job in json.loads(stock.command("batch", folder / "jobs.toml", "--json").stdout)["jobs"]]


def test_finished_jobs_are_skipped_until_their_source_changes(folder):
    assert statuses(folder) == ["skipped"] * 3
    os.utime(folder / "runs/step-3/model.safetensors")
    assert statuses(folder) == ["done"] * 3


def test_every_kind_of_stored_rule_still_leads_back(folder):
    source = stock.load(folder / "runs/step-3/model.safetensors", "safetensors")
    del source["extra"]
    stock.assert_same_tensors(bridge.to_torch(folder / "exports/orbax/3"), source)
