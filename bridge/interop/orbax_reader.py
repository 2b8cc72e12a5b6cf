"""Lets `dcp.load` read Orbax checkpoints."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from bridge.core.errors import BridgeError, StoreFailure
from bridge.core.ranks import Ranks, digest_of
from bridge.core.roles import Role
from bridge.core.tensor import LazyTensor
from bridge.core.tree import DROP, Index, KeyPath, dotted, flatten, rebuild, walk
from bridge.formats.dcp.writer import items
from bridge.interop.dcp_plugins import Attendee, Rendezvous, finished, is_usable, state_of, warn_on_first_rank
from bridge.interop.group_settings import add_group_settings
from bridge.interop.in_memory import fill_like
from bridge.pipeline.own_share import plan_own_share
from bridge.pipeline.participants import ranks_for
from bridge.pipeline.plan import Options, plan_for
from bridge.pipeline.source import Source, open_source
from bridge.planning.result import Planned
from bridge.planning.sections import Framework
from bridge.planning.selection import Selection, globs
from bridge.pytorch.tensors import torch_dtype
from bridge.rules.rule_lists import as_data, collect
from bridge.types import Direction, DTypeLike, Globs, LearningRate, PathLike, RulesLike


class _EveryKey(dict):
    """Metadata that has every key. With rules, what can be loaded depends on the state, which DCP shows only later."""

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> dcp.BytesStorageMetadata:
        return dcp.BytesStorageMetadata()


class _Wish(NamedTuple):
    """A rank, with digests of its reader's arguments and of the keys that it loads."""

    attendee: Attendee
    arguments: bytes
    keys: bytes


class OrbaxReader(dcp.StorageReader):
    """A storage reader with which `dcp.load` reads an Orbax checkpoint.

    `dcp.load(state, storage_reader=OrbaxReader(path))` fills `state` in place, with what `to_torch(path, like=state)`
    would return. The load is collective: each rank reads only its shards, at any world size. An optimizer that has
    taken no step gets its state, and its groups get the settings that only the checkpoint has. Entries that `state`
    has no place for, and files that were left, are named in warnings on the first rank. Pipeline stages each take
    their own part, and then only what none of them takes is named.

    Args:
        path: The checkpoint's path or URL.
        rules: Renames and rearranges tensors on the way.
        lr: The learning rate to go on with, where an Optax state has moved on under a schedule.
        subtree: Load from this branch of the checkpoint.
        include: Globs of the only entries of the checkpoint to use.
        exclude: Globs of entries to leave out. Those of `state` that they match stay as they are.
        dtype: Allows rounding to this dtype, where `state` has it.
        direction: "to_jax" or "to_torch", where the way to apply `rules` cannot be told.

    Returns:
        A reader to pass as `storage_reader`. The checkpoint is not opened until then.

    Raises:
        BridgeError: If `rules` cannot be read.
        CheckpointException: From `dcp.load`, on every rank, if the checkpoint does not fit `state`, or has different
            values for tensors that are tied in it. Nothing is changed then.

    Examples:
        >>> import tempfile, jax.numpy as jnp, torch, bridge
        >>> import torch.distributed.checkpoint as dcp
        >>> folder = tempfile.TemporaryDirectory()
        >>> path = f"{folder.name}/saved"
        >>> _ = bridge.convert({"kernel": jnp.ones((3, 2))}, path, to="orbax")
        >>> state = {"weight": torch.zeros(2, 3)}
        >>> rules = [bridge.Rule("weight", "kernel", "out in -> in out")]
        >>> dcp.load(state, storage_reader=bridge.OrbaxReader(path, rules=rules))
        >>> state["weight"]
        tensor([[1., 1., 1.],
                [1., 1., 1.]])
        >>> folder.cleanup()
    """

    def __init__(
        self,
        path: PathLike,
        *,
        rules: RulesLike = (),
        lr: LearningRate | None = None,
        subtree: str | None = None,
        include: Globs = (),
        exclude: Globs = (),
        dtype: DTypeLike | None = None,
        direction: Direction | None = None,
    ) -> None:
        self._path = path
        self._store_failure: StoreFailure | None = None
        self._options = Options(
            rules=collect(rules),
            direction=direction,
            lr=lr,
            subtree=subtree,
            include=globs(include),
            exclude=globs(exclude),
            dtype=dtype,
            allow_unused=True,
        )

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        """Read from `checkpoint_id` from now on, if `dcp.load` was given one."""
        if checkpoint_id:
            self._path = checkpoint_id

    def read_metadata(self) -> dcp.Metadata:
        """Describe the checkpoint as DCP would have stored it, for a planner that builds the state from that."""
        self._store_failure = None
        try:
            source = open_source(self._path, Ranks())
            tree = self._saved(source)
            source.release()
        except StoreFailure as error:  # it may pass, and a planner would then load none of the checkpoint
            self._store_failure = error
            tree = {}
        except BridgeError:  # DCP would bury the cause; `read_data` meets it again, and raises it on every rank
            tree = {}

        entries = _EveryKey()
        paths = {}
        for path, node in items(tree):
            key = dotted(path)
            entries[key] = self._describe(node)
            paths[key] = tuple(int(step) if isinstance(step, Index) else str(step) for step in path)
        return dcp.Metadata(entries, paths)

    def _describe(self, node: object) -> dcp.TensorStorageMetadata | dcp.BytesStorageMetadata:
        """DCP compares a tensor's shape with the state's, so with rules, which may change it, none is shown."""
        if self._options.rules or not isinstance(node, LazyTensor) or node.role == Role.NUMPY:
            return dcp.BytesStorageMetadata()
        shape = torch.Size(node.shape)
        origin = torch.Size([0] * len(shape))
        properties = TensorProperties(torch_dtype(node.dtype))
        return dcp.TensorStorageMetadata(properties, shape, [dcp.ChunkStorageMetadata(origin, shape)])

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since `read_data` opens the checkpoint itself."""

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        """Tell the coordinator which rank this is, and what it loads."""
        keys = digest_of({item.dest_index.fqn for item in plan.items})
        return dataclasses.replace(plan, storage_data=_Wish(Attendee.of_this_rank(), self._arguments(), keys))

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        """Tell the ranks how to reach each other, if they are stages that each load a part of the same thing.

        Otherwise a rank needs only those that share its meshes, and may have a checkpoint or rules of its own.
        """
        wishes = [plan.storage_data for plan in plans]
        are_stages = len({wish.keys for wish in wishes}) > 1 and len({wish.arguments for wish in wishes}) == 1
        rendezvous = Rendezvous.of([wish.attendee for wish in wishes]) if are_stages else None
        return [dataclasses.replace(plan, storage_data=rendezvous) for plan in plans]

    def _arguments(self) -> bytes:
        options = self._options
        arguments = self._path, as_data(options.rules), options.selection, options.direction, options.dtype
        return digest_of(enumerate(map(str, arguments)))

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future:
        """Fill the whole state. Collective."""
        state = state_of(planner, "original_state_dict")
        ranks = plan.storage_data.join() if plan.storage_data else ranks_for([state])
        allow_missing = getattr(planner, "allow_partial_load", False)  # only the default planner has it
        options = dataclasses.replace(self._options, allow_missing=allow_missing)
        is_excluded = _exclusion_test(options)

        wanted = walk(lambda path, leaf: DROP if is_excluded(path) else leaf, state)
        like = open_source(wanted, ranks, "state")
        like.side = Framework.TORCH
        source = open_source(self._path, ranks, selection=options.selection)
        try:
            planned = ranks.run_checked(lambda: self._plan(source, like, options))
            warn_on_first_rank(planned.notes, ranks)
            loaded, notes = fill_like(planned, ranks)
            _assign(state, loaded, is_excluded)
            warn_on_first_rank(notes, ranks)
        finally:
            source.release()
        return finished(None)

    def _plan(self, source: Source, like: Source, options: Options) -> Planned:
        if self._store_failure:
            raise self._store_failure
        try:
            saved = self._saved(source)
        except StoreFailure:
            raise
        except BridgeError:  # the fault may lie in an entry that the state does not ask for
            saved = source.tree
        add_group_settings(like.tree, saved)
        return plan_own_share(source, Framework.TORCH, like, options)

    def _saved(self, source: Source) -> Any:
        """The selected entries, under torch's names if the checkpoint knows them."""
        options = self._options
        selected = Options(subtree=options.subtree, include=options.include, exclude=options.exclude)
        return plan_for(source, Framework.TORCH, None, selected).tree

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        """Whether this reader can read from there."""
        return is_usable(checkpoint_id)


def _exclusion_test(options: Options) -> Callable[[KeyPath], bool]:
    """Tells whether `exclude` matches an entry of the state: by its own name, or by its name under `subtree`."""
    wants = Selection(exclude=options.exclude).wants
    prefix = (options.subtree or "").strip("./").replace("/", ".")

    def is_excluded(path: KeyPath) -> bool:
        name = dotted(path)
        name_in_checkpoint = f"{prefix}.{name}".lstrip(".")
        return not (wants(name) and wants(name_in_checkpoint))

    return is_excluded


def _assign(state: Any, loaded: Any, is_excluded: Callable[[KeyPath], bool], at: KeyPath = ()) -> None:
    """Put `loaded` into the user's own containers, but for the entries that are excluded."""
    pairs = loaded.items() if isinstance(loaded, Mapping) else enumerate(loaded)
    for key, new in pairs:
        old = state.get(key) if isinstance(state, Mapping) else state[key]
        path = (*at, key)
        if is_excluded(path):
            continue
        if _can_update(old, new):
            _assign(old, new, is_excluded, path)
        elif isinstance(old, list | tuple) and any(is_excluded((*path, *below)) for below in flatten(old)):
            merged = list(old)
            _assign(merged, new, is_excluded, path)
            state[key] = rebuild(old, list(enumerate(merged)))
        else:
            state[key] = new


def _can_update(old: object, new: object) -> bool:
    """Whether the container `old` can take the children of `new` in place."""
    if isinstance(old, list):
        return isinstance(new, list) and len(old) == len(new)
    return isinstance(old, MutableMapping) and isinstance(new, Mapping)
