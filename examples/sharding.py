"""Four ranks turn DTensors into global jax.Arrays, and note which elements each rank and each device holds.

torchrun --nproc-per-node 4 -m examples.sharding FOLDER
"""

import json
import socket
import sys
from pathlib import Path

import jax
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import bridge

CASES = {
    "HSDP": (8, [Replicate(), Shard(0)]),
    "rows and columns": (8, [Shard(0), Shard(1)]),
    "rows twice": (8, [Shard(0), Shard(0)]),
    "FSDP2 + TP": (8, [_StridedShard(0, split_factor=2), Shard(0)]),
    "uneven": (7, [Shard(0), Shard(1)]),
}
COLUMNS = 6


def join_jax():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        dist.broadcast_object_list(address := [f"127.0.0.1:{probe.getsockname()[1]}"])
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address[0]}
    jax.distributed.initialize(address[0], dist.get_world_size(), dist.get_rank(), **options)


def main(folder):
    dist.init_process_group("gloo")
    join_jax()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    state = {
        name: distribute_tensor(torch.arange(rows * COLUMNS, dtype=torch.int32).view(rows, -1), mesh, placements)
        for name, (rows, placements) in CASES.items()
    }
    arrays = bridge.to_jax(state)
    held = {
        name: {
            "placements": ", ".join(map(str, state[name].placements)),
            "spec": str(array.sharding.spec),
            "torch": state[name].to_local().flatten().tolist(),
            "jax": array.addressable_data(0).flatten().tolist(),
        }
        for name, array in arrays.items()
    }
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(held))
    bridge.convert(state, folder / "orbax")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
