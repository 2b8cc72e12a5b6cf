"""Ranks that read together must have one checkpoint, wherever each has its copy."""

import shutil

import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import bridge
from tests.support import ranks


def _read(folder):
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    like = {"w": distribute_tensor(torch.zeros(4), mesh, [Shard(0)])}
    for kind in "orbax", "dcp", "safetensors", "stock", "step":
        told = pytest.warns(UserWarning, match="different checkpoints.*step")  # only outside the selection
        with told if kind == "step" else pytest.raises(bridge.BridgeError, match="different checkpoints"):
            bridge.to_torch(folder / f"{kind}{rank}", like=like, include="w")
        result = bridge.to_torch(folder / [f"{kind}1", f"{kind}-copy"][rank], like=like, include="w")
        assert result["w"].full_tensor().tolist() == [1.0] * 4
    with pytest.raises(dcp.CheckpointException, match="different checkpoints"):
        dcp.load(like, storage_reader=bridge.OrbaxReader(folder / f"orbax{rank}"))


def test_different_checkpoints_are_refused_and_copies_are_not(tmp_path):
    for n in range(2):
        state = {"w": torch.full((4,), float(n))}
        for kind in "orbax", "dcp", "safetensors":
            bridge.convert(state, tmp_path / f"{kind}{n}", to=kind)
        torch.save(state, tmp_path / f"stock{n}")
        dcp.save(state | {"step": 1000**n}, checkpoint_id=tmp_path / f"step{n}", no_dist=True)
    for path in list(tmp_path.glob("*1")):
        copy = shutil.copytree if path.is_dir() else shutil.copy
        copy(path, tmp_path / f"{path.name[:-1]}-copy")
    ranks.run(2, _read, tmp_path)
