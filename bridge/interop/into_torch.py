"""Torch as the receiving end of a transfer. into_jax.py is its mirror image."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from bridge.core import dtypes
from bridge.core.elementwise import unmoved
from bridge.core.errors import BridgeError, InvalidType
from bridge.core.fill import load
from bridge.core.roles import Role
from bridge.core.sharding import ShardDim, Sharding
from bridge.core.tensor import AbstractTensor, LazyTensor, roots
from bridge.core.tree import KeyPath, dotted, is_instance
from bridge.interop.copies.inputs import Inputs, Leaves, original
from bridge.interop.outputs import NumpyTarget, Output, Result, Target, Values, filled_tree
from bridge.interop.torch_target import TorchTarget
from bridge.pipeline.participants import plain_leaves
from bridge.pipeline.source import Source
from bridge.planning.result import Planned
from bridge.pytorch.placements import mesh_spec
from bridge.pytorch.reshard import TensorTarget
from bridge.pytorch.shards import same_locally
from bridge.pytorch.source import TorchDistributed, identity
from bridge.pytorch.tensors import HOST, TorchTensor, as_numpy, torch_dtype


class IntoTorch:
    """Chooses a device and placements for each output."""

    framework = "torch"
    dtypes: Collection[str] = dtypes.IN_TORCH

    def __init__(self, like: Source | None, mesh: dist.DeviceMesh | None) -> None:
        if mesh is not None and not isinstance(mesh, dist.DeviceMesh):
            raise InvalidType(f"to_torch's mesh is the destination's, a DeviceMesh, and not a {type(mesh).__name__}.")
        self._mesh = mesh
        self._ties = _ties_in(plain_leaves(like.given)) if like and not like.checkpoint else []

    def choose(self, outputs: Sequence[Output], inputs: Inputs) -> dict[KeyPath, Target]:
        """Where each output goes. Collective, where a DeviceMesh has to be made."""
        targets: dict[KeyPath, Target] = {}
        for output in outputs:
            if _stays_numpy(output):
                targets[output.path] = NumpyTarget(output.tensor)
            else:
                targets[output.path] = TorchTarget(output.tensor, self._place(output, inputs), output.live_template)
        in_torch = {path for path, target in targets.items() if isinstance(target, TorchTarget)}
        self._ties = [pair for pair in self._ties if in_torch.issuperset(pair)]
        return targets

    def _place(self, output: Output, inputs: Inputs) -> TensorTarget:
        """As `like` has it; or as the source is; or on `mesh`."""
        template = output.template
        if isinstance(template, AbstractTensor) and template.modelled_on:
            template = template.modelled_on
        if isinstance(template, TorchDistributed):
            return TensorTarget.of(template.live, template.shards)
        if isinstance(template, TorchTensor):
            return TensorTarget.of(template.live, None)
        return self._default_place(output.name, output.tensor, inputs)

    def _default_place(self, name: str, tensor: LazyTensor, inputs: Inputs) -> TensorTarget:
        """The place of a tensor that `like` gives none. What one stage holds becomes whole on every rank."""
        own = original(unmoved(tensor))
        if isinstance(own, TorchDistributed) and self._mesh is None and not inputs.is_united:
            return TensorTarget.of(own.live, own.shards)
        if tensor.shape:
            mesh = _inherited_mesh(tensor, inputs) if self._mesh is None else self._mesh
            if mesh is not None:
                return _on_mesh(name, tensor, mesh)
        return TensorTarget(_source_device(tensor))

    def fitted(self, output: Output, target: Target) -> LazyTensor:
        """Torch has every dtype that gets this far."""
        return output.tensor

    def shortcut(self, result: Result, inputs: Inputs) -> Callable[[Leaves], Any] | None:
        """There is none: all is copied."""
        return None

    def working(self) -> AbstractContextManager:
        """Torch needs no setting."""
        return nullcontext()

    def review(self, values: Values) -> list[str]:
        """The pairs that `like` ties, and whose new tensors differ in this rank's shards."""
        pairs = [(first, second) for first, second in self._ties if first in values and second in values]
        lost = [(first, second) for first, second in pairs if not same_locally(values[first], values[second])]
        return [f"{dotted(first)} and {dotted(second)}" for first, second in lost]

    def tree(self, planned: Planned, values: Values) -> Any:
        """The tensors in the plan's containers, which are those of `like` if there is one."""
        return filled_tree(planned, values, _load)

    def release(self, paths: Collection[KeyPath]) -> None:
        """None is held."""


def _is_jax_array(value: object) -> bool:
    return is_instance(value, "jax", "Array")


def _stays_numpy(output: Output) -> bool:
    """Whether it was a NumPy array in the source, or `like` asks for one."""
    return output.tensor.role == Role.NUMPY or isinstance(output.live_template, np.ndarray)


def _source_device(tensor: LazyTensor) -> torch.device:
    """The device that a tensor's source is on. A torch scalar goes to the CPU, where optimizers keep their steps."""
    root = original(roots(tensor)[0])
    if _is_jax_array(root.live):
        from bridge.interop.meshes import torch_device

        return torch_device(next(iter(root.live.sharding.addressable_devices), None))
    if isinstance(root, TorchDistributed) and tensor.shape:
        return root.shards.device
    if isinstance(root.live, torch.Tensor) and tensor.shape:
        return root.live.device
    return HOST


def _inherited_mesh(tensor: LazyTensor, inputs: Inputs) -> dist.DeviceMesh | None:
    """The DeviceMesh for a tensor that is made from a JAX array over several processes."""
    source = original(roots(tensor)[0]).live
    is_global = _is_jax_array(source) and not source.is_fully_addressable
    if not is_global or not dist.is_initialized():
        return None
    from bridge.interop.meshes import device_mesh

    return device_mesh(source.sharding, inputs.rank_of_process)


def _on_mesh(name: str, tensor: LazyTensor, mesh: dist.DeviceMesh) -> TensorTarget:
    """A DTensor on `mesh`: sharded as its JAX array is, if that can be said, and else by rows as FSDP shards."""
    spec = mesh_spec(mesh)
    try:
        spec.check()
    except BridgeError as error:
        raise type(error)(f"{name}: {error}") from None

    placements = None
    source = original(unmoved(tensor)).live
    if _is_jax_array(source):
        from bridge.interop.meshes import placements_of

        placements = placements_of(source.sharding, spec)
    if not placements:
        placements = (ShardDim(0),) * len(spec.shape)

    index = None if mesh.device_type == "cpu" else torch.get_device_module(mesh.device_type).current_device()
    device = torch.device(mesh.device_type, index)
    return TensorTarget(device, Sharding(tensor.shape, spec, placements), mesh)


def _load(tensor: LazyTensor) -> torch.Tensor | np.ndarray:
    """All of a tensor that is inside a stored object, on the CPU."""
    if tensor.role == Role.NUMPY:
        return load(tensor)
    result = torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="cpu")
    as_numpy(result, tensor.dtype)[...] = load(tensor)
    return result


def _ties_in(like: Leaves) -> list[tuple[KeyPath, KeyPath]]:
    """Each path that `like` ties to an earlier one, after that one."""
    first_with: dict[Hashable, KeyPath] = {}
    ties = []
    for path, tensor in like.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        first = first_with.setdefault(identity(tensor), path)
        # `state_dict` detaches a tied tensor once for each name. One plain tensor that is used twice is a placeholder.
        is_tie = like[first] is not tensor or isinstance(tensor, torch.nn.Parameter)
        if first != path and is_tie:
            ties.append((first, path))
    return ties
