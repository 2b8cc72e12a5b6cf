"""What the stock reader opens, we open, or refuse with the true cause."""

import argparse
import collections
import dataclasses
import json
import pickle
import shutil
import sys
import types

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import bridge
from tests.support import DATA, ranks, stock
from tests.support.messages import refusal, suggested_excludes, with_warnings

STATE = {"a.weight": stock.noise((5, 5)), "b.weight": stock.noise((7, 3), "bfloat16")}


@pytest.fixture
def trainer(monkeypatch):
    """Puts a class in a module of a trainer's own."""
    monkeypatch.setitem(sys.modules, "trainer", module := types.ModuleType("trainer"))

    def adopt(kind):
        kind.__module__, kind.__qualname__ = "trainer", kind.__name__
        setattr(module, kind.__name__, kind)
        return kind

    return adopt


FIELDS = ["relative_path", "offset", "length"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: dataclasses.make_dataclass("Place", FIELDS),
        lambda: dataclasses.make_dataclass("Place", FIELDS, slots=True),
        lambda: dataclasses.make_dataclass("Place", FIELDS, slots=True, frozen=True),
        lambda: collections.namedtuple("Place", FIELDS),
    ],
)
def test_dcp_with_a_trainers_own_records(make, trainer, tmp_path):
    place = trainer(make())
    file = stock.save(STATE | {"step": 3}, tmp_path, "dcp") / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    metadata.storage_data = {key: place(*(getattr(at, f) for f in FIELDS)) for key, at in metadata.storage_data.items()}
    for entry in metadata.state_dict_metadata.values():
        for record in (entry, *getattr(entry, "chunks", ())):
            name = f"Own{type(record).__name__}"
            record.__class__ = getattr(sys.modules["trainer"], name, None) or trainer(type(name, (type(record),), {}))
    file.write_bytes(pickle.dumps(metadata))
    stock.assert_identical(bridge.to_torch(tmp_path), STATE | {"step": 3})


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner, scale=None):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale=None):
        self.inner, self.scale = inner, scale

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        result = function(args[0].inner, *args[1:], **(kwargs or {}))
        return cls(result, args[0].scale) if torch.is_tensor(result) else result


@pytest.mark.parametrize("format", ["dcp", "torch"])
def test_a_wrapper_subclass_is_opened_unless_it_holds_more_than_its_tensor(format, tmp_path):
    plain = STATE["a.weight"]
    path = stock.save({"a": plain.clone(), "b": Wrapper(plain), "c": Wrapper(plain, 0.5)}, tmp_path / "in", format)
    message = refusal(bridge.plan, path)
    assert "Wrapper" in message and "damaged" not in message
    stock.assert_identical(bridge.to_torch(path, exclude=suggested_excludes(message)), {"a": plain, "b": plain})


class Tagged(torch.Tensor):
    pass


class OnXla:
    def __init__(self, rebuild, data, dtype):
        self.recipe = rebuild, (data, dtype, "cpu", False)

    def __reduce__(self):
        return self.recipe


def test_subclasses_and_tensors_from_devices_with_no_storage(tmp_path):
    half = torch.arange(6.0).reshape(2, 3).bfloat16() / 3
    state = {
        "subclass": half.as_subclass(Tagged),
        "from_cpu": OnXla(torch._utils._rebuild_device_tensor_from_cpu_tensor, half.float(), torch.bfloat16),
        "from_numpy": OnXla(torch._utils._rebuild_device_tensor_from_numpy, half.float().numpy(), torch.bfloat16),
    }
    path = stock.save(state, tmp_path / "in.pt", "torch")
    stock.assert_same_tensors(stock.load(path, "torch"), dict.fromkeys(state, half))
    stock.assert_identical(bridge.to_torch(path), dict.fromkeys(state, half))


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickle_protocol_1(is_zip, tmp_path):
    state = {"model": torch.nn.Linear(2, 3).state_dict(), "on": True, "n": 2**70, "args": argparse.Namespace(a=1)}
    torch.save(state, tmp_path / "in.pt", pickle_protocol=1, _use_new_zipfile_serialization=is_zip)
    stock.assert_identical(bridge.to_torch(tmp_path / "in.pt"), stock.load(tmp_path / "in.pt", "torch"))


def test_equal_values_in_dcp_are_not_tied(tmp_path):
    stock.save({name: (torch.zeros(2), bytearray(2)) for name in "ab"}, tmp_path, "dcp")
    state = bridge.to_torch(tmp_path)
    state["a"][0].add_(1)
    state["a"][1][0] = 1
    for untouched in (state["b"], bridge.to_torch(tmp_path)["a"]):
        stock.assert_identical(untouched, (torch.zeros(2), bytearray(2)))


def _save_as_hugging_face(folder):
    mesh = init_device_mesh("cpu", (3,))
    placements = {"a.weight": Shard(1), "b.weight": Shard(0)}
    state = {name: distribute_tensor(STATE[name], mesh, [placements[name]], src_data_rank=None) for name in STATE}
    state["whole"] = distribute_tensor(torch.ones(2), mesh, [Replicate()])
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))
    dist.barrier()


def test_torchs_hugging_face_writer(tmp_path):
    dcp.save(STATE, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "whole")), no_dist=True)
    for source in (tmp_path / "whole", *tmp_path.glob("whole/*.safetensors")):
        state, warned = with_warnings(bridge.to_torch, source)
        stock.assert_same_tensors(state, STATE)
        assert not warned

    ranks.run(3, _save_as_hugging_face, folder := tmp_path / "shards")
    state, warned = with_warnings(bridge.to_torch, folder)
    stock.assert_same_tensors(state, STATE | {"whole": torch.ones(2)})
    assert "3 ranks" in warned
    first, second, _ = sorted(folder.glob("*.safetensors"))
    assert "one rank's shards" in refusal(bridge.inspect, first)
    stale = shutil.copy(first, folder / "shard-00001-model-00001-of-00002.safetensors")
    assert "several saves" in refusal(bridge.inspect, folder)
    stale.unlink()
    second.unlink()
    assert "shard-00002 are missing" in refusal(bridge.inspect, folder)


def test_a_lost_file_of_the_hugging_face_writer_is_named(tmp_path):
    mapping = {key: 1 + number % 2 for number, key in enumerate(STATE)}
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True, fqn_to_index_mapping=mapping)
    dcp.save(STATE, storage_writer=writer)
    assert "possible files" not in with_warnings(bridge.to_torch, tmp_path)[1]
    _, lost = sorted(tmp_path.glob("*.safetensors"))
    lost.unlink()
    assert lost.name in with_warnings(bridge.to_torch, tmp_path)[1]


def test_the_files_of_a_job_of_one_rank(tmp_path):
    torch.save(STATE, tmp_path / "model_world_size_1_rank_0.pt")
    torch.save({"step": 3}, tmp_path / "optim_world_size_1_rank_0.pt")
    stock.assert_identical(bridge.to_torch(tmp_path), {"model": STATE, "optim": {"step": 3}})


@pytest.mark.parametrize("shard_size", [None, 70])
def test_tied_tensors_that_safetensors_keeps_as_metadata(shard_size, tmp_path):
    from huggingface_hub import save_torch_model

    model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4, bias=False) for name in ("embed", "body", "head")})
    model.head.weight = model.embed.weight
    if shard_size:
        save_torch_model(model, tmp_path, max_shard_size=shard_size)
    else:
        safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    state = bridge.to_torch(tmp_path)
    stock.assert_same_tensors(state, model.state_dict())
    assert state["head.weight"] is state["embed.weight"]


def test_metadata_that_happens_to_name_a_tensor_is_no_alias(tmp_path):
    safetensors.torch.save_file(STATE, tmp_path / "in.safetensors", {"best": "a.weight"})
    state, warned = with_warnings(bridge.to_torch, tmp_path / "in.safetensors")
    assert state.keys() == STATE.keys() and "gives best as a.weight" in warned


@pytest.mark.parametrize(
    "index, shard, format",
    [
        ("model.safetensors.index.fp16.json", "model.fp16-0000{}-of-00002.safetensors", "safetensors"),
        ("model.safetensors.index.json", "parts/layer{}.safetensors", "safetensors"),
        ("pytorch_model.bin.index.fp16.json", "pytorch_model.fp16-0000{}-of-00002.bin", "torch"),
        ("pytorch_model.bin.index.json", "{}.safetensors", "safetensors"),
        ("weights.index.json", "{}.pt", "torch"),
    ],
)
def test_shards_however_they_are_indexed(index, shard, format, tmp_path):
    (tmp_path / "parts").mkdir()
    weight_map = {name: shard.format(number) for number, name in enumerate(STATE, 1)}
    for name, file in weight_map.items():
        stock.save({name: STATE[name]}, tmp_path / file, format)
    (tmp_path / index).write_text(json.dumps({"weight_map": weight_map}))
    for source in (tmp_path, tmp_path / index):
        state, warned = with_warnings(bridge.to_torch, source)
        stock.assert_same_tensors(state, STATE)
        assert not warned
    if "/" not in shard:
        assert index in with_warnings(bridge.to_torch, tmp_path / shard.format(1))[1]


def test_the_index_decides_between_two_copies(tmp_path):
    stock.save(STATE, tmp_path / "1.safetensors", "safetensors")
    stock.save({"a.weight": torch.ones(1)}, tmp_path / "2.safetensors", "safetensors")
    weight_map = {"a.weight": "2.safetensors", "b.weight": "1.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    state, warned = with_warnings(bridge.to_torch, tmp_path)
    assert state["a.weight"].shape == (1,) and "a.weight in 1.safetensors" in warned


@pytest.mark.parametrize("release", ["0.2.6", "0.5.3"])
@pytest.mark.parametrize("kind", ["default", "aggregate"])
def test_what_early_orbax_releases_wrote(release, kind):
    path = DATA / "early-orbax" / release / kind
    state, warned = with_warnings(bridge.to_torch, path)
    expected = {"l": [np.ones(2)], "z": np.zeros(3, "float32")}
    expected["transformer/layer_0/attn"] = {"w": torch.arange(12.0).reshape(3, 4).bfloat16()}
    assert state.pop("step") == 3 and state.pop("none") is None and not warned
    stock.assert_same_tensors(state, expected)
    stock.assert_same_tensors(state["l"], ocp.PyTreeCheckpointer().restore(path)["l"])


def test_an_orbax_item_with_no_arrays(tmp_path):
    ocp.v1.save_checkpointables(tmp_path / "1", {"state": {"w": np.ones(2)}, "info": {"name": "run"}})
    state, warned = with_warnings(bridge.to_torch, tmp_path / "1")
    assert state["info"] == {"name": "run"} and not warned


def test_use_ocdbt_null(tmp_path):
    file = stock.save(STATE, tmp_path / "in", "orbax") / "_METADATA"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_ocdbt": None}))
    stock.assert_same_tensors(bridge.to_torch(tmp_path / "in"), STATE)


def test_a_plain_pickle_is_not_called_damaged_outright(tmp_path):
    (tmp_path / "in.pt").write_bytes(pickle.dumps({"w": np.ones(2)}))
    assert "plain pickle" in refusal(bridge.inspect, tmp_path / "in.pt")
