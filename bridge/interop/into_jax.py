"""Carries out a plan into JAX arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bridge.core import dtypes
from bridge.core.errors import BridgeError, InvalidType, Problems
from bridge.core.ranks import Ranks
from bridge.core.roles import Role
from bridge.core.tensor import LazyTensor, roots
from bridge.core.tree import KeyPath, dotted, flatten, is_instance, walk
from bridge.core.values import built
from bridge.interop.residence import is_on_devices, tensors_of, unmoved
from bridge.pipeline.source import Source
from bridge.planning.result import Planned
from bridge.pytrees import sink, structure
from bridge.pytrees.source import JaxArray
from bridge.types import ProgressCallback


def into_jax(
    planned: Planned, like: Source | None, mesh: Any, copy: bool, ranks: Ranks, progress: ProgressCallback | None
) -> Any:
    if mesh is not None and not isinstance(mesh, jax.sharding.Mesh):
        raise InvalidType(f"to_jax's mesh is the destination's, a jax.sharding.Mesh, and not a {type(mesh).__name__}.")
    tensors = ranks.run_checked(lambda: tensors_of(planned, dtypes.IN_JAX, "JAX"))
    devices = None
    if ranks.size > 1 or any(
        is_instance(root.live, "torch", "Tensor") for _, t in tensors.values() for root in roots(t)
    ):
        from bridge.interop.devices import Devices  # torch is imported already

        devices = Devices(ranks, [tensor for _, tensor in tensors.values()])

    wanted: dict[str, tuple[LazyTensor, Any]] = {}
    names: dict[tuple, str] = {}  # tied entries with one sharding are one array
    values: dict[tuple, Any] = {}
    uneven: list[str] = []

    def choose() -> dict[tuple, str]:
        chosen = {}
        for path, (name, tensor) in tensors.items():
            template = getattr(planned.targets.get(path), "live", None)
            if isinstance(template, np.ndarray) or (
                template is None and tensor.role == Role.NUMPY and tensor.dtype.itemsize > 4
            ):
                values[path] = tensor.load()
                continue
            sharding = sink.concrete(name, getattr(template, "sharding", None), mesh)
            if not getattr(template, "committed", True) and mesh is None and not is_on_devices(tensor):
                sharding = None  # as free to move between devices as the template is
            elif sharding is None:
                sharding = _default(name, tensor, mesh, devices, like is not None, uneven)
            chosen[path] = names.setdefault((tensor, sharding), name)
            wanted.setdefault(chosen[path], (sink.canonical(name, tensor), sharding))
        return chosen

    chosen = ranks.run_checked(choose)
    sink.warn_uneven(uneven)
    arrays = _arrays(wanted, devices, copy, ranks, progress)
    if like and not like.checkpoint:
        data = values | {path: arrays[name] for path, name in chosen.items()}
        ranks.run_checked(lambda: _check_ties(like.given, planned, data))
    values |= {path: sink.in_role(arrays[name], tensors[path][1].role) for path, name in chosen.items()}
    tree = walk(lambda path, leaf: values[path] if path in values else built(leaf, LazyTensor.load), planned.tree)
    return structure.refill(like.given, flatten(tree)) if like and not like.checkpoint else tree


def _check_ties(like: Any, planned: Planned, data: Mapping[KeyPath, Any]) -> None:
    """Refuse to give one NNX variable two values, of which it would keep only one."""
    problems = Problems()
    for alias, owner in structure.aliases(like).items():
        if alias in planned.sources and alias in data and owner in data and not _equal(data[alias], data[owner]):
            problems.add(
                dotted(alias),
                f"like ties it to {dotted(owner)}, and the two would get different values. Untie them in the model, "
                "or give both the same tensor.",
            )
    problems.raise_any("Nothing was converted.")


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray):
        return first.tobytes() == second.tobytes()
    return first is second or bool(jnp.array_equal(first, second, equal_nan=True))


def _default(name: str, tensor: LazyTensor, mesh: Any, devices: Any, has_like: bool, uneven: list[str]) -> Any:
    """The sharding of a tensor that `like` gives none. None is one device, or for live shards, XLA's choice."""
    own = unmoved(tensor)
    if isinstance(own, JaxArray) and mesh is None:
        return own.array.sharding if own.array.committed else None
    if devices and devices.is_split and not has_like and mesh is None and is_on_devices(tensor):
        raise BridgeError(
            f"{name} is sharded over several processes, and a global jax.Array needs jax.distributed. Call "
            "jax.distributed.initialize in each; or gather first, or write a checkpoint with convert."
        )
    is_sharded = any(hasattr(root, "shards") for root in roots(tensor))
    if (
        devices
        and (hasattr(own, "shards") or (devices.mesh and not is_sharded))
        and (found := devices.equivalent(own, mesh))
    ):
        uneven += [name] * found[1]
        return found[0]
    return None if mesh is None else sink.by_rows(name, tensor.shape, mesh, uneven)


def _arrays(
    wanted: dict[str, tuple[LazyTensor, Any]], devices: Any, copy: bool, ranks: Ranks, progress: ProgressCallback | None
) -> dict[str, jax.Array]:
    arrays: dict[str, jax.Array] = {}
    if devices:
        from bridge.pytorch.source import data_of

        direct = {
            name: (tensor, data, sharding)
            for name, (tensor, sharding) in wanted.items()
            if (data := data_of(tensor)) is not None and (is_on_devices(tensor) or not copy)
        }
        arrays = devices.arrays(direct, share=not copy)
    for name in sorted(wanted.keys() - arrays.keys()):  # collectives, so in the same order everywhere
        tensor, sharding = wanted[name]
        if isinstance(tensor, JaxArray) and not copy:
            arrays[name] = jax.device_put(tensor.array, sharding)
        elif is_on_devices(tensor):
            arrays[name] = _computed(name, tensor, sharding, devices, ranks)
    rest = {name: pair for name, pair in wanted.items() if name not in arrays}
    arrays |= ranks.run_checked(lambda: sink.read(rest, progress))
    jax.block_until_ready(list(arrays.values()))
    return arrays


def _computed(name: str, tensor: LazyTensor, sharding: Any, devices: Any, ranks: Ranks) -> jax.Array:
    if devices is None:
        from bridge.interop.devices import Devices

        devices = Devices(ranks, [])
    array = devices.evaluated(name, tensor)
    if sharding is None or (array.sharding == sharding):
        return array
    if ranks.size == 1:
        return jax.device_put(array, sharding)
    return devices.arrays({name: (tensor, devices.shards(array), sharding)}, share=True)[name]
