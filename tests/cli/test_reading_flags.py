"""`--whole`, `--dequantize` and `--adapter`, as flags and in job files."""

import json
import os
import shutil

import pytest
import torch

import bridge
from tests.support import DATA, stock

RUNS = DATA / "runs"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

JOBS = """
[[job]]
source = "base"
adapter = "adapter"
destination = "out/merged"
to = "safetensors"

[[job]]
source = "fp8"
dequantize = true
destination = "out/wide.safetensors"

[[job]]
source = "step-*"
whole = true
like = "{name}"
destination = "out/{name}"
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RUNS / "peft/bases/llama", "base")
    shutil.copytree(RUNS / "peft/plain", "adapter")
    shutil.copytree(RUNS / "quantized/block", "fp8")
    shutil.copytree(RUNS / "hugging_face/accelerate-ddp/checkpoint-3", "step-3")
    (tmp_path / "jobs.toml").write_text(JOBS)
    return tmp_path


def statuses():
    result = stock.command("batch", "jobs.toml", "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    return [job["status"] for job in json.loads(result.stdout)["jobs"]]


def test_jobs_take_them_and_are_done_again_only_if_they_change(folder):
    assert statuses() == ["done"] * 3
    assert bridge.verify(bridge.open("base", adapter="adapter"), "out/merged").ok
    assert not bridge.verify("base", "out/merged").ok
    assert bridge.verify(bridge.open("fp8", dequantize=True), "out/wide.safetensors").ok
    stock.assert_identical(torch.load("out/step-3/optimizer.bin"), torch.load("step-3/optimizer.bin"))
    assert statuses() == ["skipped"] * 3

    os.utime("adapter/adapter_config.json")
    os.utime("step-3/optimizer.bin")
    (folder / "jobs.toml").write_text(JOBS.replace("dequantize = true", ""))
    assert statuses() == ["done"] * 3
    assert not bridge.verify(bridge.open("fp8", dequantize=True), "out/wide.safetensors").ok


def test_inspect_and_verify_take_them(folder):
    def names(*flags):
        result = stock.command("inspect", *flags, "--json")
        return " ".join(entry["name"] for entry in json.loads(result.stdout)["entries"])

    assert "optim.state" in names("step-3", "--whole") and "optim.state" not in names("step-3")
    assert "scale" in names("fp8") and "scale" not in names("fp8", "--dequantize")
    assert stock.command("convert", "base", "merged.safetensors", "--adapter", "adapter").returncode == 0
    assert stock.command("verify", "base", "merged.safetensors", "--adapter", "adapter").returncode == 0
    assert stock.command("verify", "base", "merged.safetensors").returncode == 1
