"""Live tensors between the frameworks, shard by shard over DLPack, without leaving their devices."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.sharding import NamedSharding, PartitionSpec

from bridge.core.errors import BridgeError
from bridge.core.ranks import Ranks
from bridge.core.sharding import Holders
from bridge.core.tensor import LazyTensor, roots
from bridge.interop import meshes
from bridge.pytorch.process_groups import own_rank
from bridge.pytorch.reshard import BoxRequest, fetch
from bridge.pytorch.shards import LiveShards
from bridge.pytorch.source import TorchDistributed, data_of
from bridge.pytorch.tensors import torch_dtype
from bridge.pytrees import sink
from bridge.pytrees.evaluation import evaluate
from bridge.pytrees.source import JaxArray


def _is_dense(tensor: torch.Tensor) -> bool:
    """DLPack takes any order of axes, but no gaps and no repeats."""
    return tensor.permute(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))).is_contiguous()


def _adopt(tensor: torch.Tensor, device: Any) -> jax.Array:
    with jax.enable_x64(True):  # the dtype was settled before, and JAX must not narrow it now
        array = jax.dlpack.from_dlpack(tensor if _is_dense(tensor) else tensor.contiguous())
        device = device or next(iter(array.devices()))
        return array if device in array.devices() else jax.device_put(array, device)


class Devices:
    """Moves live tensors for one conversion. All its methods are collective over `ranks`."""

    def __init__(self, ranks: Ranks, tensors: list[LazyTensor]) -> None:
        self.ranks = ranks
        spread = [root for tensor in tensors for root in roots(tensor) if isinstance(root, TorchDistributed)]
        self._devices = meshes.devices_of(ranks, spread[0].shards.device) if spread else None
        grids = [root.shards.sharding.mesh for root in spread if root.shards.sharding]
        widest = max(grids, key=lambda grid: len(grid.ranks), default=None)
        self.mesh = meshes.jax_mesh(widest, self._devices) if widest and self._devices else None
        self.is_split = bool(spread) and self._devices is None  # torch spans several processes, and JAX does not
        self._process_ranks: dict[int, int] = {}

    def process_ranks(self) -> dict[int, int]:
        """The rank of each JAX process."""
        if not self._process_ranks:
            self._process_ranks = dict(zip(self.ranks.all_gather(jax.process_index()), self.ranks.members, strict=True))
        return self._process_ranks

    def equivalent(self, tensor: LazyTensor, mesh: Any = None) -> tuple[Any, bool] | None:
        """The sharding that a live torch tensor has already, and whether an uneven axis had to be replicated."""
        if not isinstance(tensor, TorchDistributed) or not (layout := tensor.shards.sharding):
            mesh = mesh or self.mesh
            return mesh and (NamedSharding(mesh, PartitionSpec()), isinstance(tensor, TorchDistributed))
        mesh = mesh or (self._devices and meshes.jax_mesh(layout.mesh, self._devices))
        return meshes.sharding_of(layout, mesh) if mesh else None

    def shards(self, array: jax.Array) -> LiveShards:
        lazy = JaxArray(array)
        local = {box: torch.from_dlpack(shard) for box, shard in lazy.local.items()}
        device = meshes.torch_device(array.addressable_shards[0].device) if local else torch.device("cpu")
        if array.is_fully_addressable:
            holders: Holders = tuple((box, (own_rank(),)) for box in local)
            return LiveShards(lazy.shape, torch_dtype(lazy.dtype), device, holders, local, replica=own_rank())
        if missing := {process for _, found in lazy.holders for process in found} - self.process_ranks().keys():
            raise BridgeError(
                f"A JAX array has shards in the processes {sorted(missing)}. Initialise torch.distributed in them all."
            )
        holders = tuple((box, tuple(self.process_ranks()[process] for process in found)) for box, found in lazy.holders)
        return LiveShards(lazy.shape, torch_dtype(lazy.dtype), device, holders, local)

    def arrays(self, wanted: Mapping[str, tuple[LazyTensor, Any, Any]], share: bool) -> dict[str, jax.Array]:
        """For each lazy tensor, with its data as a torch tensor or LiveShards, an array with the given sharding."""
        boxes = self.ranks.run_checked(
            lambda: {name: sink.device_boxes(name, t.shape, s) for name, (t, _, s) in wanted.items()}
        )
        requests = [
            BoxRequest(name, data, list(dict.fromkeys(boxes[name].values())), data.device)
            for name, (_, data, _) in wanted.items()
        ]
        arrays = {}
        for (name, (tensor, _, sharding)), pieces in zip(
            wanted.items(), fetch(requests, self.ranks, share), strict=True
        ):
            with jax.enable_x64(True):
                arrays[name] = sink.assemble(
                    tensor, sharding, [_adopt(pieces[box], at) for at, box in boxes[name].items()]
                )
        return arrays

    def evaluated(self, name: str, tensor: LazyTensor) -> jax.Array:
        """A tensor that rules or casts make from live ones, with whatever sharding XLA gives it."""
        found = {f"{name} {number}": root for number, root in enumerate(roots(tensor))}
        in_torch = {
            key: (root, data_of(root), (self.equivalent(root) or [None])[0])
            for key, root in found.items()
            if data_of(root) is not None
        }
        arrays = {found[key]: array for key, array in self.arrays(in_torch, share=True).items()}

        def array_of(root: LazyTensor) -> jax.Array:
            if root not in arrays:
                arrays[root] = meshes.automatic(root.array) if isinstance(root, JaxArray) else jnp.asarray(root.load())
            return arrays[root]

        with jax.enable_x64(True), jax.set_mesh(None):
            result = evaluate(tensor, array_of)
            is_new = not any(result is array for array in arrays.values())
            return jax.block_until_ready(result if is_new else jnp.copy(result))
