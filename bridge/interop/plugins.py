"""Lets `dcp.save`, `dcp.async_save` and `dcp.load` use Orbax."""

import dataclasses
import os
import uuid
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from bridge.core.errors import BridgeError, warn
from bridge.core.team import Team
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Index, dotted, flatten, nest, walk
from bridge.formats.dcp.writer import items
from bridge.interop.into_torch import into_torch
from bridge.jobs.converting import Conversion
from bridge.jobs.planning import Options, plan_for
from bridge.jobs.sources import open_source, team_for
from bridge.mapping.rules import collect
from bridge.pytorch.teams import Alone, PrivateTeam, own_rank
from bridge.pytorch.tensors import torch_dtype


def _done(value: Any) -> Any:
    future = Future()
    future.set_result(value)
    return future


def _state_of(planner: Any, attribute: str) -> Any:
    if not hasattr(planner, attribute):
        raise BridgeError(
            f"{type(planner).__name__} does not show its state. Use DCP's default planner, or a subclass."
        )
    return getattr(planner, attribute)


class OrbaxWriter(dcp.StorageWriter):
    """`dcp.save(state, storage_writer=OrbaxWriter(path))` writes what `convert(state, path)` would.

    Each rank writes its own shards, and replicas are written once. The ranks talk over connections of their own, so
    `dcp.async_save` can run beside training. JAX is not started.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        rules: Any = (),
        like: Any = None,
        step: int | None = None,
        overwrite: bool = False,
        item: str | Sequence[str] = "default",
        max_memory: int | str = "512MiB",
    ) -> None:
        self._conversion = Conversion(
            None, path, "orbax", like, Options(collect(rules)), step, item, max_memory, overwrite
        )

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._conversion = dataclasses.replace(self._conversion, destination=checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True) and dist.is_initialized() and dist.get_world_size() > 1:
            raise BridgeError("OrbaxWriter commits one checkpoint for all ranks. Leave use_collectives=True.")

    def prepare_local_plan(self, plan: Any) -> Any:
        return dataclasses.replace(plan, storage_data=own_rank())

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        meeting = [plan.storage_data for plan in plans], f"statebridge-{uuid.uuid4()}"
        return [dataclasses.replace(plan, storage_data=meeting) for plan in plans]

    def write_data(self, plan: Any, planner: Any) -> Any:
        members, token = plan.storage_data
        team = PrivateTeam(members, token) if len(members) > 1 else Alone()
        state = _nested(planner, team)
        dataclasses.replace(self._conversion, source=state).prepare(team).run(team)
        return _done([])

    def finish(self, metadata: Any, results: Any) -> None:
        """The checkpoint was committed once every rank had written its part."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)


def _nested(planner: Any, team: Team) -> Any:
    """The state that DCP has flattened. As in DCP, a plain value may be on some ranks only, like a data loader's."""

    def own() -> dict[tuple, Any]:
        paths = getattr(planner, "mappings", {})
        state = _state_of(planner, "state_dict")
        return {
            tuple(Index(k) if isinstance(k, int) else k for k in paths.get(key, (key,))): v for key, v in state.items()
        }

    entries = team.local(own)
    plain = [path for path, value in entries.items() if not any(map(torch.is_tensor, flatten(value).values()))]
    everywhere = set.intersection(*map(set, team.exchange(plain)))
    mine = {path: entries[path] for path in plain if path not in everywhere}
    for found in team.exchange(mine):
        entries |= found
    return team.local(lambda: nest(entries))


class _Anything(dict):
    """Metadata that has every key. With rules, what can be loaded depends on the state, which DCP shows only later."""

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> Any:
        return dcp.BytesStorageMetadata()


class OrbaxReader(dcp.StorageReader):
    """`dcp.load(state, storage_reader=OrbaxReader(path))` fills `state` as `to_torch(path, like=state)` would.

    Each rank reads only its shards, at any world size. An optimizer that has taken no step gets its state. Entries of
    the checkpoint that `state` has no place for are named in a warning.
    """

    def __init__(self, path: str | os.PathLike[str], *, rules: Any = (), lr: Any = None) -> None:
        self._path, self._options = path, Options(collect(rules), lr=lr, partial=True)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._path = checkpoint_id or self._path

    def read_metadata(self) -> Any:
        try:
            tree = plan_for(open_source(self._path, Team()), "torch", None, Options()).tree
        except BridgeError:  # DCP would bury the cause; `read_data` meets it again, and raises it on every rank
            tree = {}
        entries, paths = _Anything(), {}
        for path, node in items(tree):
            paths[dotted(path)] = tuple(int(key) if isinstance(key, Index) else str(key) for key in path)
            entries[dotted(path)] = dcp.BytesStorageMetadata()
            if isinstance(node, LazyTensor) and node.role != "numpy" and not self._options.rules:
                shape = torch.Size(node.shape)
                whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)
                entries[dotted(path)] = dcp.TensorStorageMetadata(
                    TensorProperties(torch_dtype(node.dtype)), shape, [whole]
                )
        return dcp.Metadata(entries, paths)

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Nothing is kept between the calls."""

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        state = _state_of(planner, "original_state_dict")
        team = team_for([state])
        like = open_source(walk(lambda _, leaf: leaf, state), team, "state")
        like.side = "torch"
        source = open_source(self._path, team)
        options = dataclasses.replace(self._options, lenient=getattr(planner, "allow_partial_load", False))
        planned = team.local(lambda: plan_for(source, "torch", like, options))
        for note in planned.notes if team.rank == 0 else ():
            warn(note)
        _assign(state, into_torch(planned, None, True, team, None, in_place=True))
        return _done(None)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)


def _assign(state: Any, loaded: Any) -> None:
    """Put `loaded` into the user's own containers."""
    for key, value in loaded.items() if isinstance(loaded, Mapping) else enumerate(loaded):
        old = state.get(key) if isinstance(state, Mapping) else state[key]
        same_list = isinstance(old, list) and isinstance(value, list) and len(old) == len(value)
        if same_list or (isinstance(old, MutableMapping) and isinstance(value, Mapping)):
            _assign(old, value)
        else:
            state[key] = value
