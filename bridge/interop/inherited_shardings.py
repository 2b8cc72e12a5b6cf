"""The JAX sharding of a result for which `like` gives none: the one that follows from how the source is sharded."""

import math
from collections.abc import Sequence

from jax.sharding import Mesh, NamedSharding, make_single_device_sharding

from bridge.core.elementwise import unmoved
from bridge.core.ranks import Ranks
from bridge.core.sharding import MeshSpec
from bridge.core.tensor import LazyTensor, roots
from bridge.core.views import Merged, Split, Transposed, UnitAxes
from bridge.interop import meshes
from bridge.interop.copies.inputs import Inputs, original
from bridge.interop.copies.jax_layout import is_torchs_too
from bridge.pytorch.source import TorchDistributed
from bridge.pytorch.tensors import TorchTensor
from bridge.pytrees import shardings
from bridge.pytrees.shardings import Choice

_Axes = list[tuple[str, ...]]  # for each axis of a tensor, the axes of the mesh that it is sharded over


class TorchShardings:
    """Translates the shardings of one source's torch tensors. Making it is collective.

    Attributes:
        lacks_jax_distributed: Whether torch's shards span several processes, and JAX does not.
    """

    def __init__(self, inputs: Inputs, ranks: Ranks) -> None:
        sharded = [one.original.shards for one in inputs.by_name.values() if isinstance(one.original, TorchDistributed)]
        self._devices = meshes.devices_of(ranks, sharded[0].device) if sharded else None
        self.lacks_jax_distributed = bool(sharded) and self._devices is None
        self._is_united = inputs.is_united

        # The mesh over which the tensors that have no placements of their own are replicated.
        self._widest: Mesh | None = None
        specs = [shards.sharding.mesh for shards in sharded if shards.sharding]
        if self._is_united:
            specs = [MeshSpec(tuple(ranks.members), (ranks.size,), ("ranks",))]
        if specs and self._devices:
            self._widest = meshes.jax_mesh(max(specs, key=lambda spec: len(spec.ranks)), self._devices)

    def inherited(self, tensor: LazyTensor, mesh: Mesh | None) -> Choice | None:
        """The sharding that follows from torch's, on `mesh` if one is given, or None if none does."""
        choice = self._on_mesh(tensor, mesh)
        if choice is None and mesh is None:
            return _on_its_gpu(original(roots(tensor)[0]))
        return choice

    def _on_mesh(self, tensor: LazyTensor, mesh: Mesh | None) -> Choice | None:
        own = original(unmoved(tensor))
        sharded = [root for root in map(original, roots(tensor)) if isinstance(root, TorchDistributed)]
        if sharded and self._is_united:  # a stage's own mesh would leave the other processes without the array
            mesh = self._widest if mesh is None else mesh
            return None if mesh is None else shardings.by_rows(tensor.shape, mesh)
        if isinstance(own, TorchDistributed):
            return self._equivalent(own, mesh)
        if sharded:
            return self._rearranged(tensor, sharded[0]) if mesh is None else None
        return None if self._widest is None else self._equivalent(own, mesh)

    def _equivalent(self, tensor: LazyTensor, mesh: Mesh | None = None) -> Choice | None:
        """The JAX sharding that says where a live torch tensor is already, or None if there is no mesh for it."""
        if isinstance(tensor, TorchDistributed) and tensor.shards.sharding:
            sharding = tensor.shards.sharding
            if mesh is None and self._devices:
                mesh = meshes.jax_mesh(sharding.mesh, self._devices)
            return None if mesh is None else meshes.jax_sharding(sharding, mesh)
        if mesh is None:
            mesh = self._widest
        if mesh is None:
            return None
        return Choice(shardings.replicated(mesh), is_uneven=isinstance(tensor, TorchDistributed))

    def _rearranged(self, tensor: LazyTensor, root: TorchDistributed) -> Choice | None:
        """On the mesh of `root`, with each sharded axis followed through the rule."""
        choice = self._equivalent(root)
        if choice is None:
            return None
        assert isinstance(choice.sharding, NamedSharding)
        mesh = choice.sharding.mesh
        return Choice(shardings.named(mesh, self._axes(tensor, mesh)))

    def _axes(self, tensor: LazyTensor, mesh: Mesh) -> _Axes:
        """How `tensor` is sharded over `mesh`. An axis that the mesh would not divide is replicated."""
        if not tensor.inputs:
            return self._root_axes(original(tensor), mesh)
        axes = self._axes(tensor.inputs[0], mesh)
        if isinstance(tensor, Transposed):
            axes = [axes[axis] for axis in tensor.axes]
        elif isinstance(tensor, UnitAxes):
            long = (names for names, size in zip(axes, tensor.source.shape, strict=True) if size != 1)
            axes = [() if size == 1 else next(long) for size in tensor.shape]
        elif isinstance(tensor, Merged):
            factors = iter(axes)
            axes = [tuple(name for _ in sizes for name in next(factors)) for sizes in tensor.factors]
        elif isinstance(tensor, Split):
            pairs = zip(axes, tensor.factors, strict=True)
            axes = [names for whole, sizes in pairs for names in _dealt(whole, sizes, mesh)]
        return [() if size % _count(names, mesh) else names for names, size in zip(axes, tensor.shape, strict=True)]

    def _root_axes(self, root: LazyTensor, mesh: Mesh) -> _Axes:
        choice = self._equivalent(root) if isinstance(root, TorchDistributed) else None
        sharding = choice.sharding if choice else None
        spec = sharding.spec if isinstance(sharding, NamedSharding) and sharding.mesh == mesh else ()
        axes = [shardings.spec_axes(entry) for entry in spec]
        return axes + [()] * (len(root.shape) - len(axes))


def _count(names: Sequence[str], mesh: Mesh) -> int:
    return math.prod(mesh.shape[name] for name in names)


def _dealt(names: Sequence[str], sizes: Sequence[int], mesh: Mesh) -> _Axes:
    """The mesh axes of one axis, each given to the first of its factors that it divides."""
    dealt: _Axes = [()] * len(sizes)
    for name in names:
        for factor, size in enumerate(sizes):
            if size % _count((*dealt[factor], name), mesh) == 0:
                dealt[factor] += (name,)
                break
    return dealt


def _on_its_gpu(root: LazyTensor) -> Choice | None:
    """A tensor that is whole in each process stays on its GPU, if JAX has that too."""
    if not isinstance(root, TorchTensor | TorchDistributed):
        return None
    place = root.shards.device if isinstance(root, TorchDistributed) else root.live.device
    if place.type != "cuda":
        return None
    device = meshes.jax_device(place)
    is_same = is_torchs_too(device) and device.local_hardware_id == place.index
    return Choice(make_single_device_sharding(device)) if is_same else None
