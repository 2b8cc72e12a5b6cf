"""hf:// sources, against a stand-in for the Hub that applies huggingface_hub's own filter."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects

import bridge
from tests.support import DATA, stock
from tests.support.messages import refusal, with_warnings


@pytest.fixture
def publish(tmp_path, monkeypatch):
    remote, cache = tmp_path / "remote", tmp_path / "cache"

    def list_repo_files(repository, revision=None):
        assert repository == "org/name"
        if revision not in (None, "v1", "refs/pr/1"):
            raise OSError("no such revision")
        return [name for name, content in stock.snapshot(remote).items() if content]

    def snapshot_download(repository, revision=None, **patterns):
        cache.mkdir(exist_ok=True)
        for name in filter_repo_objects(list_repo_files(repository, revision), **patterns):
            (cache / name).parent.mkdir(exist_ok=True)
            shutil.copy(remote / name, cache / name)
        return str(cache)

    def publish(*names):
        for name in names:
            (remote / name).parent.mkdir(parents=True, exist_ok=True)
            stock.save({name: torch.ones(1)}, remote / name, "torch" if name.endswith(".bin") else "safetensors")
        return remote

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return publish


@pytest.mark.parametrize(
    "main, other", [("pytorch_model.bin", "adapter_model.safetensors"), ("model.safetensors", "model.fp16.safetensors")]
)
def test_other_weights_are_named_and_not_downloaded(main, other, publish, tmp_path):
    publish(main, other)
    state, warned = with_warnings(bridge.to_torch, "hf://org/name")
    assert list(state) == [main] and other in warned and not (tmp_path / "cache" / other).exists()


@pytest.mark.parametrize(
    "url, expected",
    [
        ("hf://org/name/model.fp16.safetensors", "model.fp16.safetensors"),
        ("hf://org/name/unet", "unet/diffusion_pytorch_model.safetensors"),
        ("hf://org/name/unet@v1", "unet/diffusion_pytorch_model.safetensors"),
        ("hf://org/name@refs/pr/1/unet/", "unet/diffusion_pytorch_model.safetensors"),
        ("hf://org/name@refs/pr/1", "model.safetensors"),
    ],
)
def test_a_variant_or_a_subfolder(url, expected, publish):
    publish("model.safetensors", "model.fp16.safetensors", "unet/diffusion_pytorch_model.safetensors")
    assert list(with_warnings(bridge.to_torch, url)[0]) == [expected]


def test_an_index_may_name_any_file(publish):
    names = ["model-1.safetensors", "mtp/extra.safetensors"]
    (publish(*names) / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {n: n for n in names}}))
    assert list(bridge.to_torch("hf://org/name")) == names


def test_a_repository_with_only_subfolders_says_which(publish):
    publish("unet/model.safetensors")
    assert "unet/model.safetensors" in refusal(bridge.inspect, "hf://org/name")


def test_whole_downloads_what_the_trainer_saved_and_no_other_step(publish, tmp_path):
    run = DATA / "runs/hugging_face/trainer-ddp/checkpoint-3"
    remote = publish("last/other/model.safetensors")
    shutil.copytree(run, remote / "last", dirs_exist_ok=True)
    with_warnings(bridge.open, "hf://org/name/last")
    assert not (tmp_path / "cache/last/optimizer.pt").exists()
    opened, warned = with_warnings(bridge.open, "hf://org/name/last", whole=True)
    assert bridge.verify(opened, bridge.open(run, whole=True)).ok and "optim" in opened
    assert "other/model.safetensors" in warned and not (tmp_path / "cache/last/other").exists()
