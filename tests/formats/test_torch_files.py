import argparse
import collections
import datetime
import json
import os
import pathlib
import random
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import bridge
from tests.support import DATA, ranks, stock, training


def lightning():
    net = training.Net()
    optimizer = torch.optim.Adam(net.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    training.train(net, optimizer)
    return {
        "state_dict": net.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [scheduler.state_dict()],
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs"), sizes=(1, 2)),
        "rng": {"numpy": np.random.get_state(), "python": random.getstate(), "torch": torch.get_rng_state()},
        "odd": [
            np.float32(1.5),
            np.int64(3),
            b"",
            {1, 2},
            range(3),
            2**70,
            1j,
            torch.Size([2]),
            torch.bfloat16,
            torch.device("cuda", 1),
        ],
        "more": [
            torch.__version__,
            datetime.date(2026, 1, 2),
            collections.deque([1], 3),
            collections.defaultdict(list, a=[1]),
        ],
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    }


@pytest.mark.parametrize(
    "options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}, {"pickle_protocol": 5}], ids=str
)
@pytest.mark.parametrize("between", ["orbax", "dcp", "safetensors"])
def test_a_lightning_checkpoint_comes_back_identical(options, between, tmp_path):
    torch.save(state := lightning(), tmp_path / "in.ckpt", **options)
    bridge.convert(tmp_path / "in.ckpt", tmp_path / "between", to=between)
    bridge.convert(tmp_path / "between", tmp_path / "back.ckpt")
    for back in (torch.load(tmp_path / "back.ckpt", weights_only=False), bridge.to_torch(tmp_path / "between")):
        stock.assert_identical(back, state)
        assert back["state_dict"]._metadata == state["state_dict"]._metadata
        assert back["state_dict"]["head.weight"].data_ptr() == back["state_dict"]["embed.weight"].data_ptr()


@pytest.mark.parametrize("format", stock.SUFFIXES)
def test_a_tensor_inside_a_namespace_survives(format, tmp_path):
    torch.save({"w": torch.ones(1), "args": argparse.Namespace(mean=torch.arange(3.0))}, tmp_path / "in.pt")
    bridge.convert(tmp_path / "in.pt", out := tmp_path / f"out{stock.SUFFIXES[format]}", to=format)
    for result in (bridge.to_torch(out), *([stock.load(out, format)] if format in ("dcp", "torch") else [])):
        assert result["args"].mean.tolist() == [0, 1, 2]


def test_our_file_loads_with_weights_only_and_mmap(tmp_path):
    state = {"w": stock.noise((5, 3), "float8_e5m2"), "b": stock.noise((4,)), "empty": b"", "n": [1, None]}
    bridge.convert(state, tmp_path / "out.pt")
    stock.assert_identical(torch.load(tmp_path / "out.pt", weights_only=True, mmap=True), state)
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None


def test_cuda_tags_and_recompression_do_not_matter(tmp_path):
    torch.save(state := {"w": stock.noise((50, 30))}, tmp_path / "cpu.pt")
    with (
        zipfile.ZipFile(tmp_path / "cpu.pt") as old,
        zipfile.ZipFile(tmp_path / "cuda.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:3"))
    assert b"cuda:3" in zipfile.ZipFile(tmp_path / "cuda.pt").read("cpu/data.pkl")
    bridge.convert(tmp_path / "cuda.pt", tmp_path / "out", max_memory=1000)
    stock.assert_same_tensors(stock.load(tmp_path / "out", "orbax"), state)


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("format", ["torch", "dcp"])
def test_an_unknown_class_is_never_built_and_exclude_gets_past_it(format, tmp_path):
    state = {
        "w": torch.ones(2),
        "hooks": {"first": Payload(tmp_path / "ran")},
        "args": argparse.Namespace(x=Payload(tmp_path / "ran")),
    }
    source = stock.save(state, tmp_path / "in", format)
    with pytest.raises(
        bridge.BridgeError, match=r"(?s)hooks.first.*posix.mkdir.*exclude='hooks.first'.*exclude='args'"
    ):
        bridge.convert(source, tmp_path / "out")
    assert "posix.mkdir" in repr(bridge.inspect(source))
    bridge.convert(source, tmp_path / "out", exclude=["hooks.first", "args"])
    assert list(stock.load(tmp_path / "out", "orbax")) == ["w"] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("value", "reason"),
    [(torch.eye(2).to_sparse(), "sparse"), (torch.empty(2, device="meta"), "meta"), (torch.nn.ReLU(), "ReLU")],
)
def test_what_has_no_plain_values_is_refused(value, reason, tmp_path):
    for source in ({"x": value}, stock.save({"x": value}, tmp_path / "in.pt", "torch")):
        with pytest.raises(bridge.BridgeError, match=f"x: .*{reason}"):
            bridge.convert(source, tmp_path / "out")


def test_hugging_face_bin_shards(tmp_path):
    state = {name: stock.noise((3, 4), seed=seed) for seed, name in enumerate("abc")}
    torch.save({"a": state["a"]}, tmp_path / "pytorch_model-1.bin")
    torch.save({"b": state["b"], "c": state["c"]}, tmp_path / "pytorch_model-2.bin")
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    index = {"weight_map": {"a": "pytorch_model-1.bin", "b": "pytorch_model-2.bin", "c": "pytorch_model-2.bin"}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    stock.assert_identical(bridge.to_torch(tmp_path), state)


def _save_per_rank(folder):
    expected = {}
    for kind in ("fsdp1", "fsdp2", "hsdp", "tp"):
        model, _ = training.build(kind, width=13)
        if kind == "fsdp1":
            FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        state, plain = {"model": model.state_dict(), "step": 4}, training.build("plain", width=13)[0]
        expected[kind] = {"model": plain.state_dict()}
        if kind == "tp":
            rows = expected[kind]["interleaved"] = torch.arange(13)
            state["interleaved"] = distribute_tensor(
                rows, init_device_mesh("cpu", (3, 2)), [_StridedShard(0, split_factor=2), Shard(0)], src_data_rank=None
            )
        (folder / kind).mkdir(exist_ok=True)
        torch.save(state, folder / kind / f"rank_{dist.get_rank()}.pt")
    return expected


def test_a_folder_of_per_rank_files(tmp_path):
    for kind, expected in ranks.run(6, _save_per_rank, tmp_path)[0].items():
        result = bridge.to_torch(tmp_path / kind)
        stock.assert_same_tensors(result, expected)
        assert result["step"] == 4
    for source in (tmp_path / "fsdp2" / "rank_0.pt", tmp_path / "fsdp1" / "rank_0.pt"):
        with pytest.raises(bridge.BridgeError, match="embed.weight: .*folder"):
            bridge.to_torch(source)
    (tmp_path / "fsdp2" / "rank_5.pt").unlink()
    with pytest.raises(bridge.BridgeError, match="lacks some rank's file"):
        bridge.to_torch(tmp_path / "fsdp2")


def test_several_whole_checkpoints_in_a_folder_are_ambiguous(tmp_path):
    for epoch in (1, 2):
        torch.save({"w": torch.ones(1)}, tmp_path / f"epoch{epoch}.pt")
    with pytest.raises(bridge.BridgeError, match="Name one of them"):
        bridge.inspect(tmp_path)


@pytest.mark.parametrize("name", ["dcp", "zip.pt", "legacy.pt", "ranks"])
def test_files_written_by_torch_2_3(name):
    state = bridge.to_torch(DATA / "torch-2.3" / name)
    stock.assert_same_tensors(
        state, {"model": {"w": torch.arange(15.0).reshape(5, 3), "b": torch.arange(3.0).bfloat16()}}
    )
    assert state["step"] == 7
