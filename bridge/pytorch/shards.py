"""DTensors and ShardedTensors in one form, after a check that the ranks agree on them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from bridge.core.box import Box, Shape, tiling_fault
from bridge.core.errors import BridgeError, InvalidValue
from bridge.core.ranks import Ranks, Reach
from bridge.core.sharding import Holders, MeshSpec, ShardDim, Sharding
from bridge.pytorch import internals
from bridge.pytorch.internals import ShardedTensor
from bridge.pytorch.placements import describe, dtensor_sharding, mesh_spec
from bridge.pytorch.process_groups import GroupRanks, own_rank, ranks_of
from bridge.pytorch.tensors import resolved

SHARDED = (DTensor, ShardedTensor)


@dataclass(eq=False, slots=True)
class LiveShards:
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    holders: Holders
    local: Mapping[Box, torch.Tensor]  # the shards that this rank has
    sharding: Sharding | None = None
    replica: int = 0  # a sliced mesh lists other ranks on each replica; this tells those copies apart


def ranks_holding(leaves: Iterable[Any], group: Any = None, reach: Reach = Reach.MESH) -> Ranks:
    """The ranks that hold these leaves (or DeviceMeshes) together, unless a `group` is given.

    `reach` is "shards" for just one copy's ranks, "mesh" for the replicas too, or "root" for the mesh that the
    tensors' meshes were sliced from. The default group is used only where it is exactly those ranks.
    """
    if group is not None:
        return GroupRanks(group)
    rank, meshes, groups, spans = own_rank(), {}, [], set()
    kinds: dict[tuple, Any] = {}
    for leaf in leaves:
        if isinstance(leaf, DTensor):
            kinds[id(leaf.device_mesh), reach is Reach.SHARDS and leaf.placements] = leaf
        elif isinstance(leaf, ShardedTensor):
            groups.append(internals.group_of(leaf))
        elif isinstance(leaf, dist.DeviceMesh):
            kinds[id(leaf), False] = leaf
    for (_, placements), leaf in kinds.items():
        mesh = getattr(leaf, "device_mesh", leaf)
        meshes[id(mesh)] = mesh
        whole = not placements or any(placement.is_partial() for placement in placements)
        spans.add(mesh_spec(mesh).ranks if whole else dtensor_sharding(leaf).shard_group(rank))
    spans |= {tuple(dist.get_process_group_ranks(group)) for group in set(groups)}
    ranks = {member for span in spans for member in span}
    if reach is Reach.ROOT or len(ranks) > max(
        map(len, spans), default=0
    ):  # slices that cross differ from rank to rank
        ranks |= {member for mesh in meshes.values() for member in mesh_spec(internals.root_mesh(mesh)).ranks}
    groups += [
        group for mesh in meshes.values() if mesh.get_coordinate() is not None for group in mesh.get_all_groups()
    ]
    return ranks_of(ranks, dict.fromkeys(groups))


def collect_shards(
    tensors: Mapping[str, Any], ranks: Ranks, others: Callable[[], Mapping[str, str]] = dict
) -> dict[str, LiveShards]:
    """Take sharded tensors apart. Collective: all ranks raise if one does, or if they disagree on these or `others`."""
    rank = own_rank()
    view: dict[str, str] = {}
    layouts: dict[str, Sharding] = {}

    def report() -> dict[str, Any]:
        """What only this rank knows, where the placements do not say it."""
        view.update(others())
        facts: dict[str, Any] = {}
        for name, tensor in tensors.items():
            if isinstance(tensor, ShardedTensor):
                view[name] = f"ShardedTensor {tensor.dtype} {tuple(tensor.size())}"
                facts[name] = list(_local_shards(tensor))
                continue
            layout = layouts[name] = dtensor_sharding(tensor)
            partial = None in layout.placements and [
                placement for placement in tensor.placements if placement.is_partial()
            ]
            view[name] = f"DTensor {tensor.dtype} {layout.shape} {describe(layout)}{f' {partial}' if partial else ''}"
            try:
                layout.mesh.check()
            except InvalidValue as error:
                raise InvalidValue(f"{name}: {error}") from None
            try:
                if (at := layout.mesh.coordinates().get(rank)) is not None:
                    found = tuple(internals.local_tensor(tensor).shape)
                    if layout.is_ambiguous():
                        facts[name] = at, found
                    elif found != getattr(layout.shard(rank), "shape", None):
                        layout.fitted_to({at: found})
            except InvalidValue as error:
                raise InvalidValue(f"{name}: {error}. Pass shape and stride to DTensor.from_local.") from None
        return facts

    reports = dict(zip(ranks.members, ranks.run_and_gather(report), strict=True))
    ranks.agree(view)
    found: dict[int, LiveShards] = {}
    for name in sorted(tensors):  # reducing a Partial is a collective, so the order must be the same everywhere
        if id(tensor := tensors[name]) not in found:
            facts = {member: report[name] for member, report in reports.items() if name in report}
            if isinstance(tensor, ShardedTensor):
                found[id(tensor)] = _of_sharded(name, tensor, facts)
            else:
                found[id(tensor)] = _of_dtensor(name, tensor, layouts[name], rank, list(facts.values()))
    return {name: found[id(tensor)] for name, tensor in tensors.items()}


def _of_dtensor(
    name: str, tensor: DTensor, layout: Sharding, rank: int, shapes: list[tuple[Shape, Shape]]
) -> LiveShards:
    if shapes:
        try:
            layout = layout.fitted_to(dict(shapes))
        except InvalidValue as error:
            raise InvalidValue(f"{name}: {error}.") from None
    if None in layout.placements and any(placement.is_partial() for placement in tensor.placements):
        tensor = tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])
    local, shard = resolved(internals.local_tensor(tensor)), layout.shard(rank)
    if shard and not local.numel():  # torch has several shapes for a shard of no elements
        local = torch.empty(shard.shape, dtype=local.dtype, device=local.device)
    boxes = shard.boxes if shard else ()
    pieces = {box: local if len(boxes) == 1 else local[inside.slices] for inside, box in boxes}
    return LiveShards(layout.shape, local.dtype, local.device, layout.holders(), pieces, layout, layout.mesh.ranks[0])


def _local_shards(tensor: ShardedTensor) -> dict[Box, torch.Tensor]:
    shards = {
        Box.at(s.metadata.shard_offsets, s.metadata.shard_sizes): resolved(s.tensor) for s in tensor.local_shards()
    }
    return {box: shard for box, shard in shards.items() if box.size}


def _of_sharded(name: str, tensor: ShardedTensor, boxes: Mapping[int, list[Box]]) -> LiveShards:
    """The ranks' own reports say who holds what, since the metadata counts ranks in varying ways."""
    shape, held = tuple(tensor.size()), {}  # type: ignore[var-annotated]
    for member, found in boxes.items():
        for box in found:
            held.setdefault(box, []).append(member)
    starts, stops = (np.array([box[end] for box in held], np.int64).reshape(-1, len(shape)) for end in (0, 1))
    if fault := tiling_fault(shape, starts, stops):
        raise BridgeError(
            f"{name}: the shards on these ranks {fault}. Make the call on all of its ranks, with no group."
        )
    holders = tuple((box, tuple(ranks)) for box, ranks in held.items())
    grid = MeshSpec(tuple(boxes), (len(boxes),), ("shard",))
    alike = [
        layout
        for axis in range(len(shape))
        if (layout := Sharding(shape, grid, (ShardDim(axis),))).holders() == holders
    ]
    device = tensor.local_shards()[0].tensor.device if tensor.local_shards() else torch.device("cpu")
    return LiveShards(shape, tensor.dtype, device, holders, _local_shards(tensor), next(iter(alike), None))
