"""Carries out a plan into torch tensors."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from bridge.core import dtypes
from bridge.core.box import Box
from bridge.core.errors import BridgeError, InvalidType, Problems
from bridge.core.ranks import Ranks
from bridge.core.roles import Role
from bridge.core.sharding import ShardDim, Sharding
from bridge.core.tensor import LazyTensor, roots
from bridge.core.tree import is_instance, walk
from bridge.core.values import built
from bridge.interop.residence import is_on_devices, tensors_of, unmoved
from bridge.planning.result import Planned
from bridge.pytorch.placements import mesh_spec
from bridge.pytorch.reshard import BoxRequest, TensorTarget, fetch
from bridge.pytorch.source import TorchDistributed, data_of
from bridge.pytorch.tensors import TorchTensor, as_numpy, torch_dtype
from bridge.types import ProgressCallback


class _Result(NamedTuple):
    """A tensor to make, or if there is one to fill, `into`."""

    name: str
    tensor: LazyTensor
    place: TensorTarget
    into: Any
    paths: list[tuple]  # several, if they are tied


def into_torch(
    planned: Planned, mesh: Any, copy: bool, ranks: Ranks, progress: ProgressCallback | None, in_place: bool = False
) -> Any:
    """With `in_place`, the tensors of `like` are filled, and returned."""
    if mesh is not None and not isinstance(mesh, dist.DeviceMesh):
        raise InvalidType(f"to_torch's mesh is the destination's, a DeviceMesh, and not a {type(mesh).__name__}.")
    tensors = ranks.run_checked(lambda: tensors_of(planned, dtypes.IN_TORCH, "torch"))
    devices = None
    if any(_needs_jax(tensor, copy) for _, tensor in tensors.values()):
        from bridge.interop.devices import Devices

        devices = Devices(ranks, [tensor for _, tensor in tensors.values()])

    values: dict[tuple, Any] = {}
    results: dict[tuple, _Result] = {}
    for path, (name, tensor) in sorted(tensors.items(), key=lambda item: item[1][0]):
        template = planned.targets.get(path)
        if tensor.role == Role.NUMPY or isinstance(getattr(template, "live", None), np.ndarray):
            values[path] = tensor.load()
            continue
        place = _place(name, tensor, template, mesh, devices)
        is_live = isinstance(template, TorchTensor | TorchDistributed) and not template.abstract
        into = template if in_place and is_live else None
        key = tensor, place.device, place.sharding, id(place.sharded), into
        results.setdefault(key, _Result(name, tensor, place, into, [])).paths.append(path)

    if in_place:
        ranks.run_checked(lambda: _check_ties(results.values(), planned))

    def make(batch: list[_Result], share: bool) -> None:
        requests = [
            BoxRequest(name, _data(name, tensor, devices, copy), place.boxes(tensor.shape), place.device, _memory(into))
            for name, tensor, place, into, _ in batch
        ]
        fetched = fetch(requests, ranks, share, progress)
        for (_, tensor, place, into, paths), pieces in zip(batch, fetched, strict=True):
            made = into.live if into else place.assemble(pieces, torch_dtype(tensor.dtype))
            if tensor.role == Role.PARAMETER and not into and made.is_floating_point():
                made = torch.nn.Parameter(made)
            values.update(dict.fromkeys(paths, made))

    def is_computed(result: _Result) -> bool:
        return bool(result.tensor.inputs) and is_on_devices(result.tensor)

    make([result for result in results.values() if not is_computed(result)], share=not copy)
    for result in filter(is_computed, results.values()):  # one at a time, to bound the devices' memory
        make([result], share=False)
    return walk(lambda path, leaf: values[path] if path in values else built(leaf, _whole), planned.tree)


def _check_ties(results: Iterable[_Result], planned: Planned) -> None:
    """Refuse to fill one tensor from sources that differ in this rank's shards."""
    problems = Problems()
    firsts: dict[LazyTensor, _Result] = {}
    for result in results:
        if result.into is None or result.tensor is result.into:  # the latter keeps its value
            continue
        first = firsts.setdefault(result.into, result)
        if first is not result and not _same_bits(first.tensor, result.tensor, result.place.boxes(result.tensor.shape)):
            problems.add(
                result.name,
                f"the state ties it to {first.name}, and the checkpoint has different values for the two. Untie them "
                f"in the model. Or: {planned.remedy(result.paths[0])}",
            )
    problems.raise_any("Nothing was changed.")


def _same_bits(first: LazyTensor, second: LazyTensor, boxes: Iterable[Box]) -> bool:
    pieces = (piece for box in boxes for piece in first.pieces(box))
    return all(first.load(piece).tobytes() == second.load(piece).tobytes() for piece in pieces)


def _whole(tensor: LazyTensor) -> Any:
    if tensor.role == Role.NUMPY:
        return tensor.load()
    result = torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="cpu")
    as_numpy(result, tensor.dtype)[...] = tensor.load()
    return result


def _needs_jax(tensor: LazyTensor, copy: bool) -> bool:
    in_jax = any(is_instance(root.live, "jax", "Array") for root in roots(tensor))
    return (in_jax and not (copy or tensor.inputs)) or (is_on_devices(tensor) and (in_jax or bool(tensor.inputs)))


def _data(name: str, tensor: Any, devices: Any, copy: bool) -> Any:
    if _needs_jax(tensor, copy):
        return devices.shards(devices.evaluated(name, tensor) if tensor.inputs else tensor.array)
    return tensor if (data := data_of(tensor)) is None else data


def _memory(template: Any) -> Any:
    if template is None:
        return None
    return template.shards.local if isinstance(template, TorchDistributed) else {template.box: template.live.detach()}


def _place(name: str, tensor: LazyTensor, template: Any, mesh: Any, devices: Any) -> TensorTarget:
    """As `like` has it; or on `mesh`; or where the source is."""
    template = getattr(template, "modelled_on", None) or template
    if isinstance(live := getattr(template, "live", None), torch.Tensor):
        return TensorTarget.of(live, template.shards) if hasattr(template, "shards") else TensorTarget.of(live, None)
    own, first = unmoved(tensor), roots(tensor)[0].live
    if mesh is None and isinstance(own, TorchDistributed):
        return TensorTarget.of(own.live, own.shards)
    sharding = getattr(own.live, "sharding", None)
    if mesh is None and tensor.shape and not getattr(first, "is_fully_addressable", True) and dist.is_initialized():
        from bridge.interop.meshes import device_mesh

        mesh = device_mesh(first.sharding, devices.process_ranks()) if devices else None
    if mesh is None or not tensor.shape:
        if is_instance(first, "jax", "Array") and first.addressable_shards[0].device.platform == "gpu":
            return TensorTarget(torch.device("cuda", first.addressable_shards[0].device.local_hardware_id))
        return TensorTarget(first.device if isinstance(first, torch.Tensor) and tensor.shape else torch.device("cpu"))

    grid, cuts = mesh_spec(mesh), None
    try:
        grid.check()
    except BridgeError as error:
        raise type(error)(f"{name}: {error}") from None
    if sharding is not None:
        from bridge.interop.meshes import placements_of

        cuts = placements_of(sharding, grid)
    device = torch.device(mesh.device_type, torch.cuda.current_device() if mesh.device_type == "cuda" else None)
    return TensorTarget(device, Sharding(tensor.shape, grid, cuts or (ShardDim(0),) * len(grid.shape)), mesh)
