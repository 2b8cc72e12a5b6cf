"""DCP as `FileSystemWriter(serialization_format=SAFETENSORS)` writes it, which torch's own reader cannot load."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import init_from_local_shards
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import bridge
from tests.support import ranks, stock
from tests.support.messages import refusal

TENSORS = {
    "square": stock.noise((6, 6)),
    "columns": stock.noise((5, 7), "bfloat16"),
    "short": stock.noise((2, 3), seed=1),
    "replica": stock.noise((4,), "int64"),
}
PLACEMENTS = {"square": Shard(0), "columns": Shard(1), "short": Shard(0), "replica": Replicate()}
REST = {"step": torch.tensor(3.0), "epoch": 2, "betas": (0.9, 0.99)}
OPTIONS = {"plain": {}, "threads": {"thread_count": 3}, "file-each": {"single_file_per_rank": False}}


def writer(folder, **options):
    return dcp.FileSystemWriter(folder, serialization_format=SerializationFormat.SAFETENSORS, **options)


def _save_all(folder):
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (3,))
    model = {name: distribute_tensor(tensor, mesh, [PLACEMENTS[name]]) for name, tensor in TENSORS.items()}
    for name, options in OPTIONS.items():
        dcp.save({"model": model, **REST}, storage_writer=writer(folder / name, **options))
    rows = [LocalShard.from_tensor_and_offsets(torch.full((1, 2), row), [row, 0], rank) for row in (rank, rank + 3)]
    state = {"interleaved": init_from_local_shards(rows, 6, 2), "square": model["square"]}
    dcp.save(state, storage_writer=writer(folder / "two-chunks"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    ranks.run(3, _save_all, folder)
    return folder


@pytest.mark.parametrize("name", OPTIONS)
def test_it_converts_to_what_was_saved(name, saved, tmp_path):
    bridge.convert(saved / name, tmp_path / "out.pt")
    loaded = torch.load(tmp_path / "out.pt")
    stock.assert_same_tensors(loaded.pop("model"), TENSORS)
    assert loaded == REST
    assert bridge.verify(saved / name, tmp_path / "out.pt").ok


def test_chunks_that_torch_lost_are_refused(saved):
    assert "interleaved" in (message := refusal(bridge.plan, saved / "two-chunks")) and "only the last" in message
    stock.assert_same_tensors(bridge.to_torch(saved / "two-chunks", exclude="inter*"), {"square": TENSORS["square"]})


def test_a_file_that_is_cut_short_is_damage(saved, tmp_path):
    shutil.copytree(saved / "plain", tmp_path / "cut")
    file = tmp_path / "cut" / "__1_0.distcp"
    file.write_bytes(file.read_bytes()[:-4])
    assert "__1_0.distcp is damaged" in refusal(bridge.to_torch, tmp_path / "cut")


def test_with_zstd_it_is_refused_as_what_it_is(tmp_path):
    dcp.save(dict(TENSORS), storage_writer=writer(tmp_path, _extensions=[ZStandard()]), no_dist=True)
    message = refusal(bridge.plan, tmp_path)
    assert "SAFETENSORS and zstd" in message and "damaged" not in message
