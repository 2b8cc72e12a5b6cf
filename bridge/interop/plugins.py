"""Lets `dcp.save`, `dcp.async_save` and `dcp.load` use Orbax."""

import dataclasses
import os
import uuid
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.staging import AsyncStager
from torch.futures import Future

from bridge.core.errors import BridgeError, Problems, warn
from bridge.core.overflow import overflow_notes
from bridge.core.ranks import Ranks
from bridge.core.roles import Role
from bridge.core.tensor import LazyTensor
from bridge.core.tree import DROP, Index, dotted, flatten, nest, rebuild, walk
from bridge.formats.dcp.writer import items
from bridge.interop.group_settings import add_group_settings
from bridge.interop.into_torch import into_torch
from bridge.pipeline.convert import Conversion
from bridge.pipeline.plan import Options, plan_for
from bridge.pipeline.source import Source, open_source, ranks_for
from bridge.planning.result import Planned
from bridge.planning.selection import Selection, globs
from bridge.pytorch.process_groups import Alone, PrivateRanks, own_rank
from bridge.pytorch.snapshots import is_hollow, snapshot
from bridge.pytorch.tensors import torch_dtype
from bridge.rules.statements import collect
from bridge.storage.decompress import release_workspaces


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


class OrbaxWriter(dcp.StorageWriter, AsyncStager):
    """`dcp.save(state, storage_writer=OrbaxWriter(path))` writes what `convert(state, path)` would.

    Each rank writes its own shards, and replicas are written once. The ranks talk over connections of their own, so
    `dcp.async_save` can run beside training, from a copy on the host that the writer makes itself. JAX is not started.
    What `convert` would note in its report is a warning on the first rank.

    Args:
        path: The checkpoint's folder, or with `step`, the run's. It must be the same on every rank.
        rules: Renames and rearranges tensors on the way.
        like: A tree or a checkpoint whose structure, shapes and dtypes the result is to have.
        step: Write a step of a CheckpointManager's run.
        overwrite: Replace a checkpoint that is there.
        item: The step's item, or one for each top-level key of the state.
        max_memory: The most that each rank buffers.
        subtree: Save only this branch of the state.
        include: Globs of the only entries to save.
        exclude: Globs of entries to leave out.
        dtype: Round the model's floating-point tensors to this.
        direction: "to_jax" or "to_torch", where the way to apply `rules` cannot be told.

    Raises:
        CheckpointException: From `dcp.save`, on every rank, with the cause. Nothing is committed then.
    """

    _synchronize_after_execute = False  # the copy is complete when `stage` returns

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
        subtree: str | None = None,
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        dtype: Any = None,
        direction: str | None = None,
    ) -> None:
        options = Options(collect(rules), direction, None, subtree, globs(include), globs(exclude), dtype)
        self._conversion = Conversion(None, path, "orbax", like, options, step, item, max_memory, overwrite)

    def stage(self, state_dict: Any) -> Any:
        """Torch's own stagers lose the values of wrapper subclasses, or the ties between tensors."""
        return snapshot(state_dict, self._conversion.options.selection.wants)

    def synchronize_staging(self) -> None:
        """There is nothing to wait for."""

    def close(self) -> None:
        """Nothing is kept between the saves."""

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
        ranks = PrivateRanks(members, token) if len(members) > 1 else Alone()
        state = _nested(planner, ranks)
        ranks.run_checked(lambda: _check_staging(state, self._conversion.options.selection))
        prepared = dataclasses.replace(self._conversion, source=state).prepare(ranks)
        _warn_on_first_rank(early := list(prepared.warnings), ranks)
        prepared.run(ranks)
        _warn_on_first_rank(prepared.warnings[len(early) :], ranks)
        return _done([])

    def finish(self, metadata: Any, results: Any) -> None:
        """The checkpoint was committed once every rank had written its part."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)


def _warn_on_first_rank(notes: Sequence[str], ranks: Ranks) -> None:
    """Collective, since a filter may turn a warning into an error."""

    def warn_all() -> None:
        for note in notes:
            warn(note)

    ranks.run_on_root(warn_all)


def _check_staging(state: Any, selection: Selection) -> None:
    problems = Problems()
    for path, leaf in flatten(state).items():
        if is_hollow(leaf) and selection.wants(dotted(path)):
            problems.add(
                dotted(path),
                "torch's stager has lost the values of this tensor subclass. Call async_save without async_stager.",
            )
    problems.raise_any()


def _nested(planner: Any, ranks: Ranks) -> Any:
    """The state that DCP has flattened. As in DCP, a plain value may be on some ranks only, like a data loader's."""

    def own() -> dict[tuple, Any]:
        paths = getattr(planner, "mappings", {})
        state = _state_of(planner, "state_dict")
        return {
            tuple(Index(k) if isinstance(k, int) else k for k in paths.get(key, (key,))): v for key, v in state.items()
        }

    entries = ranks.run_checked(own)
    plain = [path for path, value in entries.items() if not any(map(torch.is_tensor, flatten(value).values()))]
    everywhere = set.intersection(*map(set, ranks.all_gather(plain)))
    mine = {path: entries[path] for path in plain if path not in everywhere}
    for found in ranks.all_gather(mine):
        entries |= found
    return ranks.run_checked(lambda: nest(entries))


class _Anything(dict):
    """Metadata that has every key. With rules, what can be loaded depends on the state, which DCP shows only later."""

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> Any:
        return dcp.BytesStorageMetadata()


class OrbaxReader(dcp.StorageReader):
    """`dcp.load(state, storage_reader=OrbaxReader(path))` fills `state` as `to_torch(path, like=state)` would.

    Each rank reads only its shards, at any world size. An optimizer that has taken no step gets its state, and its
    groups get the settings that only the checkpoint has. Entries that `state` has no place for, and files that were
    left, are named in warnings on the first rank.

    Args:
        path: The checkpoint.
        rules: Renames and rearranges tensors on the way.
        lr: The learning rate to go on with, where an Optax state has moved on under a schedule.
        subtree: Load from this branch of the checkpoint.
        include: Globs of the only entries of the checkpoint to use.
        exclude: Globs of entries to leave out. Those of `state` that they match stay as they are.
        dtype: Allows rounding to this dtype, where `state` has it.
        direction: "to_jax" or "to_torch", where the way to apply `rules` cannot be told.

    Raises:
        CheckpointException: From `dcp.load`, on every rank, if the checkpoint does not fit `state`, or has different
            values for tensors that are tied in it. Nothing is changed then.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        rules: Any = (),
        lr: Any = None,
        subtree: str | None = None,
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        dtype: Any = None,
        direction: str | None = None,
    ) -> None:
        self._path = path
        self._options = Options(
            collect(rules), direction, lr, subtree, globs(include), globs(exclude), dtype, allow_unused=True
        )

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._path = checkpoint_id or self._path

    def _saved(self, source: Source) -> Any:
        """The selected entries, under torch's names if the checkpoint knows them."""
        options = self._options
        selected = Options(subtree=options.subtree, include=options.include, exclude=options.exclude)
        return plan_for(source, "torch", None, selected).tree

    def read_metadata(self) -> Any:
        try:
            tree = self._saved(open_source(self._path, Ranks()))
        except BridgeError:  # DCP would bury the cause; `read_data` meets it again, and raises it on every rank
            tree = {}
        finally:
            release_workspaces()
        entries, paths = _Anything(), {}
        for path, node in items(tree):
            paths[dotted(path)] = tuple(int(key) if isinstance(key, Index) else str(key) for key in path)
            entries[dotted(path)] = dcp.BytesStorageMetadata()
            if isinstance(node, LazyTensor) and node.role != Role.NUMPY and not self._options.rules:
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
        ranks = ranks_for([state])
        options = dataclasses.replace(self._options, allow_missing=getattr(planner, "allow_partial_load", False))
        is_wanted = Selection(exclude=options.exclude).wants
        prefix = (options.subtree or "").strip("./").replace("/", ".")

        def is_left(path: tuple) -> bool:
            return not (is_wanted(dotted(path)) and is_wanted(f"{prefix}.{dotted(path)}".lstrip(".")))

        like = open_source(walk(lambda path, leaf: DROP if is_left(path) else leaf, state), ranks, "state")
        like.side = "torch"
        try:
            source = open_source(self._path, ranks, selection=options.selection)
            planned = ranks.run_checked(lambda: self._plan(source, like, options))
            _warn_on_first_rank(planned.notes, ranks)
            _assign(state, into_torch(planned, None, True, ranks, None, in_place=True), is_left)
            _warn_on_first_rank(overflow_notes(planned.tensors, ranks), ranks)
        finally:
            release_workspaces()
        return _done(None)

    def _plan(self, source: Source, like: Source, options: Options) -> Planned:
        try:
            saved = self._saved(source)
        except BridgeError:  # the fault may lie in an entry that the state does not ask for
            saved = source.tree
        add_group_settings(like.tree, saved)
        return plan_for(source, "torch", like, options)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)


def _assign(state: Any, loaded: Any, is_left: Callable[[tuple], bool], path: tuple = ()) -> None:
    """Put `loaded` into the user's own containers, but for the entries that are to be left as they are."""
    for key, value in loaded.items() if isinstance(loaded, Mapping) else enumerate(loaded):
        old = state.get(key) if isinstance(state, Mapping) else state[key]
        here = (*path, key)
        if is_left(here):
            continue
        same_list = isinstance(old, list) and isinstance(value, list) and len(old) == len(value)
        if same_list or (isinstance(old, MutableMapping) and isinstance(value, Mapping)):
            _assign(old, value, is_left, here)
        elif isinstance(old, list | tuple) and any(is_left((*here, *below)) for below in flatten(old)):
            merged = list(old)
            _assign(merged, value, is_left, here)
            state[key] = rebuild(old, list(enumerate(merged)))
        else:
            state[key] = value
