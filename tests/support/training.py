"""A small model with awkward shapes, and every way to distribute it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Net(nn.Module):
    def __init__(self, tied=True, width=10):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.mlp = nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, 6))
        self.module = nn.Sequential(nn.Linear(6, 6))  # square, and named as DDP names its child
        self.narrow = nn.Linear(6, 2)  # fewer rows than ranks
        self.head = nn.Linear(6, 11, bias=False)
        self.register_buffer("seen", torch.tensor(7))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.module(self.mlp(self.embed(tokens)))
        return self.head(x).logsumexp(-1).mean() + self.narrow(x).square().mean()


def wrap(net, kind):
    size = dist.get_world_size() if dist.is_initialized() else 1
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(net)
    if kind.startswith("fsdp1"):
        options = {"use_orig_params": "orig" in kind, "auto_wrap_policy": ModuleWrapPolicy([nn.Sequential])}
        if "hybrid" in kind:
            grid = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("replicate", "shard"))
            groups = (
                {"device_mesh": grid} if "mesh" in kind else {"process_group": (grid.get_group(1), grid.get_group(0))}
            )
            options |= groups | {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}
        elif "mesh" in kind:
            options["device_mesh"] = init_device_mesh("cpu", (size,))
        return FullyShardedDataParallel(net, device_id=torch.device("cpu"), **options)
    if kind == "plain":
        return net
    if kind in ("hsdp", "tp"):
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
    else:
        mesh = init_device_mesh("cpu", (size,), mesh_dim_names=("dp",))
    if kind == "tp":
        parallelize_module(net.mlp, mesh["tp"], {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()})
        mesh = mesh["dp"]
    if kind == "wrapped":
        net.mlp[0] = checkpoint_wrapper(torch.compile(net.mlp[0], backend="eager", disable=False))
    fully_shard(net.mlp, mesh=mesh)
    return fully_shard(net, mesh=mesh)


def build(kind, seed=0, **options):
    torch.manual_seed(seed)
    model = wrap(Net(**options), kind)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)


def train(model, optimizers, steps=range(2)):
    """Every rank sees the same batch, so any distribution computes what one process does."""
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    with torch.compiler.set_stance("force_eager"):
        for step in steps:
            model(torch.randint(0, 11, (4, 5), generator=torch.Generator().manual_seed(step))).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def full(tree):
    """By torch's own gather."""
    from torch.distributed._state_dict_utils import _gather_state_dict
    from torch.utils._pytree import tree_map_only

    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), _gather_state_dict(tree))
