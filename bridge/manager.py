"""`TorchSave` and `TorchRestore`, with which Orbax's own CheckpointManager stores torch state."""

from __future__ import annotations

import json
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any

import orbax.checkpoint as ocp

from bridge.api import to_torch
from bridge.core.errors import InvalidType
from bridge.formats import orbax
from bridge.interop.orbax_item import ItemSave, check_can_save, check_is_written
from bridge.pipeline.convert import Conversion
from bridge.pipeline.plan import Options
from bridge.planning.selection import globs
from bridge.rules.rule_lists import collect
from bridge.types import (
    ByteSize,
    Direction,
    DTypeLike,
    Globs,
    LearningRate,
    Like,
    PathLike,
    ProcessGroup,
    RulesLike,
    TorchMesh,
)


class _Handler(ocp.AsyncCheckpointHandler):
    """Orbax calls this for the two kinds of args. It makes the item's folder beforehand, and commits it afterwards."""

    def __init__(self) -> None:
        self._standard = ocp.StandardCheckpointHandler()
        # A step records this name, and a program with no statebridge finds its handler by it. Orbax registers a class
        # under the class's own answer, and would refuse a second one of that name.
        self.typestr = self._standard.typestr

    async def async_save(self, directory: PathLike, args: TorchSave) -> list[ocp.Future]:
        """Copy the state and plan the save. The writing goes on in a thread, once the folder is there."""
        save = ItemSave.of_snapshot(_conversion(args, directory))

        async def write() -> None:
            save.write()

        return [ocp.future.CommitFutureAwaitingContractedSignals(write(), name="statebridge_save")]

    def save(self, directory: PathLike, args: TorchSave) -> None:
        """Write the state as it is, with no copy."""
        ItemSave(_conversion(args, directory)).write()

    def finalize(self, directory: PathLike) -> None:
        """Keep Orbax from committing a folder that nothing was written to."""
        check_is_written(os.fspath(directory))

    def restore(self, directory: PathLike, args: TorchRestore) -> Any:
        """The item as torch tensors."""
        return to_torch(os.fspath(directory), **vars(args))

    def metadata(self, directory: PathLike) -> ocp.metadata.TreeMetadata:
        """The item as `StandardRestore` sees it."""
        return self._standard.metadata(directory)

    def close(self) -> None:
        """Release what reading metadata has left open."""
        self._standard.close()


@ocp.args.register_with_handler(_Handler, for_save=True)
@dataclass(eq=False, repr=False)
class TorchSave(ocp.args.CheckpointArgs):
    """The `args` with which Orbax's `CheckpointManager.save` stores torch and DTensor state, alone or in a `Composite`.

    `save` copies the state to the host and checks it against the rules before it returns, so training may go on at
    once. The item is what `convert` would write, and stock `StandardRestore` reads it too. With several ranks the save
    is collective, and they must be joined by `jax.distributed` as well, since that is how managers agree on a step.

    Args:
        state: What `get_state` returns, a state dict, or any other tree of tensors and plain values.
        rules: Renames and rearranges tensors on the way.
        like: A tree or a checkpoint whose structure, shapes and dtypes the item is to have.
        custom_metadata: JSON to keep in the item's metadata, as with `StandardSave`.
        max_memory: The most that each rank buffers beside the copy, in bytes or as text such as "2GB".
        subtree: Save only this branch of the state.
        include: Globs of the only entries to save.
        exclude: Globs of entries to leave out.
        dtype: Round the model's floating-point tensors to this.
        direction: "to_jax" or "to_torch", where the way to apply `rules` cannot be told.

    Raises:
        BridgeError: Here, if `custom_metadata` is not JSON, or several ranks would save without `jax.distributed`. From
            `save`, if the state does not fit the rules or `like`. From `wait_until_finished` or the next `save`, if
            the writing failed. The step is not committed then.

    Examples:
        >>> import tempfile, torch, bridge
        >>> import orbax.checkpoint as ocp
        >>> state = {"model": {"weight": torch.ones(2, 3)}}
        >>> with tempfile.TemporaryDirectory() as run, ocp.CheckpointManager(run) as manager:
        ...     manager.save(100, args=bridge.TorchSave(state))
        ...     manager.wait_until_finished()
        ...     bridge.to_jax(f"{run}/100")["model"]["weight"].shape
        True
        (2, 3)
    """

    state: Any
    _: KW_ONLY
    rules: RulesLike = ()
    like: Like | None = None
    custom_metadata: Any = None
    max_memory: ByteSize = "512MiB"
    subtree: str | None = None
    include: Globs = ()
    exclude: Globs = ()
    dtype: DTypeLike | None = None
    direction: Direction | None = None

    def __post_init__(self) -> None:
        check_can_save(self.state)  # by the time a manager calls the handler, it has cleared the step's folder
        self.rules = collect(self.rules)
        self.include = globs(self.include)
        self.exclude = globs(self.exclude)
        _as_json(self.custom_metadata)


@ocp.args.register_with_handler(_Handler, for_restore=True)
@dataclass(eq=False, repr=False)
class TorchRestore(ocp.args.CheckpointArgs):
    """The `args` with which Orbax's `CheckpointManager.restore` gives torch tensors, alone or in a `Composite`.

    The result is what `to_torch` returns for the item, whether `TorchSave` or `StandardSave` wrote it. `like` is not
    changed: pass the result to `set_state`. With DTensors it is collective, and each rank reads only its own shards, at
    any world size.

    Args:
        like: A template for the structure, dtypes and shardings, such as `get_state(model, optimizer)`.
        rules: How names and layouts correspond. An item that `TorchSave` wrote remembers its own.
        mesh: The DeviceMesh to shard over, along each tensor's first axis, if there is no `like`.
        lr: The learning rate to go on with, where an Optax state has moved on under a schedule.
        subtree: Load only this branch of the item.
        include: Globs of the only entries to load.
        exclude: Globs of entries to leave out.
        dtype: Round the model's floating-point tensors to this.
        direction: "to_jax" or "to_torch", where the way to apply `rules` cannot be told.
        group: A process group whose ranks hold `like` together, as pipeline stages do. All of them must then restore.

    Raises:
        BridgeError: From `restore`, on every rank, if the item cannot be read or does not fit the rules or `like`.

    Examples:
        >>> import tempfile, jax.numpy as jnp, bridge
        >>> import orbax.checkpoint as ocp
        >>> run = tempfile.TemporaryDirectory()
        >>> with ocp.CheckpointManager(run.name) as manager:
        ...     _ = manager.save(100, args=ocp.args.StandardSave({"kernel": jnp.ones((3, 2))}))
        >>> rule = bridge.Rule("weight", "kernel", "out in -> in out")
        >>> with ocp.CheckpointManager(run.name) as manager:
        ...     manager.restore(100, args=bridge.TorchRestore(rules=rule))["weight"].shape
        torch.Size([2, 3])
        >>> run.cleanup()
    """

    like: Like | None = None
    _: KW_ONLY
    rules: RulesLike = ()
    mesh: TorchMesh | None = None
    lr: LearningRate | None = None
    subtree: str | None = None
    include: Globs = ()
    exclude: Globs = ()
    dtype: DTypeLike | None = None
    direction: Direction | None = None
    group: ProcessGroup | None = None

    def __post_init__(self) -> None:
        self.include = globs(self.include)
        self.exclude = globs(self.exclude)


def _as_json(custom_metadata: Any) -> Any:
    """A copy, as it will be read back. Raises if it is not JSON."""
    try:
        return json.loads(json.dumps(custom_metadata))
    except (TypeError, ValueError) as error:
        raise InvalidType(f"custom_metadata must be JSON: {error}. Put other values in the state.") from error


def _conversion(args: TorchSave, directory: PathLike) -> Conversion:
    options = Options(args.rules, args.direction, None, args.subtree, args.include, args.exclude, args.dtype)
    notes = {}
    if args.custom_metadata is not None:
        notes[orbax.CUSTOM] = _as_json(args.custom_metadata)
    return Conversion(
        source=args.state,
        destination=os.fspath(directory),
        to=orbax.NAME,
        like=args.like,
        options=options,
        max_memory=args.max_memory,
        overwrite=True,
        notes=notes,
    )
