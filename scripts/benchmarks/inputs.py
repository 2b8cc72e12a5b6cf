"""Makes the checkpoints that the benchmarks read."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import bridge

_VAST_FILE_BYTES = 64 << 20


def _model(width, keys, hidden, layers, vocabulary):
    shapes = {
        "q": (width, width),
        "k": (width, keys),
        "v": (width, keys),
        "o": (width, width),
        "gate": (width, hidden),
        "up": (width, hidden),
        "down": (hidden, width),
    }

    def layer():
        norms = {f"{name}_norm": nn.RMSNorm(width) for name in ("input", "post")}
        return _holder({f"{name}_proj": nn.Linear(*shape, bias=False) for name, shape in shapes.items()} | norms)

    ends = {"embed": nn.Embedding(vocabulary, width), "head": nn.Linear(width, vocabulary, bias=False)}
    return _holder({"layers": nn.Sequential(*(layer() for _ in range(layers))), **ends})


def _holder(children):
    module = nn.Sequential()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def llama(path, layers=15, vocabulary=32000):
    """By default 249 million parameters, with their moments, saved by stock FSDP2."""
    dist.init_process_group("gloo")
    model = _model(1024, 256, 3072, int(layers), int(vocabulary))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
        parameter.grad.to_local().normal_()
    optimizer.step()
    dcp.save(dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)
    dist.destroy_process_group()


def many(path, count):
    dcp.save({f"layers.{number}.weight": torch.randn(16) for number in range(int(count))}, checkpoint_id=path)


def _rows(gigabytes):
    return np.broadcast_to(
        np.random.default_rng(0).random(8192, np.float32), (int(float(gigabytes) * 1e9 / 32768), 8192)
    )


def many_bytes(path, gigabytes):
    """The same number of tensors, whatever their size."""
    bridge.convert({f"w{number}": _rows(float(gigabytes) / 400) for number in range(400)}, path, to="dcp")


def one_tensor(path, gigabytes):
    torch.save({"w": torch.from_numpy(_rows(gigabytes).copy())}, path)


def one_chunk(path, gigabytes):
    import orbax.checkpoint as ocp

    data = np.random.default_rng(0).random(_rows(gigabytes).shape, np.float32)
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(path, {"w": data})


def vast(path, ranks):
    """The metadata of 5 TB. The data files are links to one small file, so the chunks overlap in it."""
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in _model(16384, 1024, 53248, 126, 128256).state_dict().items()}
    entries, paths, places, ends = {}, {}, {}, [0] * int(ranks)
    for name, shape in shapes.items():
        for key in (("model", name), ("optim", "state", name, "exp_avg"), ("optim", "state", name, "exp_avg_sq")):
            rows, chunks = -(-shape[0] // len(ends)), []
            for rank in range(len(ends)):
                fqn = ".".join(key)  # in a real save, each rank sends its own copy
                start = min(rank * rows, shape[0])
                chunk = metadata.ChunkStorageMetadata(
                    torch.Size([start, 0][: len(shape)]), torch.Size([min(rows, shape[0] - start), *shape[1:]])
                )
                length = 4 * chunk.sizes.numel() + 1577
                places[metadata.MetadataIndex(fqn, chunk.offsets, rank)] = filesystem._StorageInfo(
                    sys.intern(f"__{rank}_0.distcp"), ends[rank] % _VAST_FILE_BYTES, length
                )
                ends[rank] += length
                chunks.append(chunk)
            entries[fqn], paths[fqn] = (
                metadata.TensorStorageMetadata(metadata.TensorProperties(torch.float32), shape, chunks),
                key,
            )
    (folder := Path(path)).mkdir()
    longest = max(place.length for place in places.values())
    (folder / "__0_0.distcp").write_bytes(bytes(_VAST_FILE_BYTES + longest))
    for rank in range(1, len(ends)):
        os.link(folder / "__0_0.distcp", folder / f"__{rank}_0.distcp")
    (folder / ".metadata").write_bytes(pickle.dumps(metadata.Metadata(entries, paths, places, version="1.0.0")))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
