import json

import pytest
import safetensors.torch
import torch

import bridge
from bridge.formats.safetensors import writer as ours
from tests.support import stock

STATE = {
    f"layers.{n}.weight": stock.noise((5, 3), dtype, n) for n, dtype in enumerate(["uint8", "float32", "bfloat16"])
}


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "model").mkdir()
    weight_map = {name: f"model-0000{n + 1}-of-00003.safetensors" for n, name in enumerate(STATE)}
    for name, file in weight_map.items():
        safetensors.torch.save_file({name: STATE[name]}, folder / file)
    (folder / ours.INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return folder


def test_a_folder_gets_shards_and_an_index(tmp_path, monkeypatch):
    monkeypatch.setattr(ours, "SHARD_BYTES", 80)
    bridge.convert(STATE, tmp_path / "out", to="safetensors")
    index = json.loads((tmp_path / "out" / ours.INDEX).read_text())
    assert len(set(index["weight_map"].values())) == 2 and index["metadata"]["total_size"] == 15 * 7
    found = {
        name: safetensors.torch.load_file(tmp_path / "out" / file)[name] for name, file in index["weight_map"].items()
    }
    stock.assert_same_tensors(found, STATE)


@pytest.mark.parametrize(
    "encode",
    [lambda s: s.encode("utf-8-sig"), lambda s: s.encode("utf-16"), lambda s: s.replace("\n", "\r\n").encode()],
)
def test_an_index_as_editors_save_it(encode, shards):
    (shards / ours.INDEX).write_bytes(encode((shards / ours.INDEX).read_text()))
    stock.assert_identical(bridge.to_torch(shards), STATE)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("layers.0", "layers.9", "layers.9.weight in model-00001"),
        ("model-00001", "../model/model-00001", "outside the checkpoint"),
        ('"model-00001', '"/model-00001', "outside the checkpoint"),
        ("00002-of", "00007-of", "model-00007-of-00003.safetensors is missing"),
        ('safetensors"\n', 'safetensors",\n', "index.json is damaged.*line"),
    ],
)
def test_a_wrong_index_is_refused(old, new, fault, shards):
    (shards / ours.INDEX).write_text((shards / ours.INDEX).read_text().replace(old, new))
    with pytest.raises(bridge.BridgeError, match=fault):
        bridge.inspect(shards)


def test_metadata_is_carried_and_complex128_is_refused(tmp_path):
    safetensors.torch.save_file(STATE, tmp_path / "in.safetensors", {"author": "someone"})
    bridge.convert(tmp_path / "in.safetensors", tmp_path / "between")
    bridge.convert(tmp_path / "between", tmp_path / "out.safetensors")
    with safetensors.safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata()["author"] == "someone" and file.metadata()["format"] == "pt"
    with pytest.raises(bridge.BridgeError, match="z: safetensors has no complex128"):
        bridge.convert({"z": torch.ones(1, dtype=torch.complex128)}, tmp_path / "z.safetensors")


@pytest.mark.hub
def test_a_model_from_the_hub(tmp_path):
    from huggingface_hub import hf_hub_download

    name = "distilbert/distilgpt2"
    bridge.convert(f"hf://{name}", tmp_path / "out")
    assert bridge.verify(f"hf://{name}", tmp_path / "out").ok
    stock.assert_same_tensors(
        stock.load(tmp_path / "out", "orbax"), safetensors.torch.load_file(hf_hub_download(name, "model.safetensors"))
    )
