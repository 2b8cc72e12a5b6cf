"""Lets `dcp.save` and `dcp.async_save` write Orbax checkpoints."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.staging import AsyncStager
from torch.futures import Future

from bridge.core.errors import BridgeError, Problems
from bridge.core.ranks import Ranks
from bridge.core.tree import Index, KeyPath, dotted, flatten, nest
from bridge.formats.hub import is_on_hub
from bridge.formats.orbax.options import OrbaxOptions
from bridge.interop.dcp_plugins import Attendee, Rendezvous, finished, is_usable, state_of, warn_on_first_rank
from bridge.pipeline.convert import Conversion
from bridge.pipeline.live_state import keys_digest
from bridge.pipeline.plan import Options
from bridge.planning.selection import Selection, globs
from bridge.pytorch.snapshots import is_hollow, snapshot
from bridge.rules.rule_lists import collect
from bridge.types import ByteSize, Direction, DTypeLike, Globs, Items, Like, OrbaxLayout, PathLike, RulesLike


class OrbaxWriter(dcp.StorageWriter, AsyncStager):
    """A storage writer with which `dcp.save` and `dcp.async_save` write an Orbax checkpoint.

    `dcp.save(state, storage_writer=OrbaxWriter(path))` writes what `convert(state, path)` would. The save is
    collective: each rank writes its own shards, and replicas are written once. Pipeline stages give one checkpoint
    with the keys of all. `dcp.async_save` can run beside training: the ranks then talk over connections of their own,
    and write from a copy on the host that the writer makes itself. JAX is not started. What `convert` would note in
    its report is a warning on the first rank.

    Args:
        path: The checkpoint's folder, or with `step`, the run's. It must be the same on every rank: a URL in a bucket,
            or a path on a file system that they all share.
        rules: Renames and rearranges tensors on the way.
        like: A tree or a checkpoint whose structure, shapes and dtypes the result is to have.
        step: Write this step of a CheckpointManager's run.
        overwrite: Replace a checkpoint that is there.
        item: The name of the step's item, or the top-level keys of the state that each become one.
        max_memory: The most that each rank buffers, in bytes or as text such as "2GB".
        subtree: Save only this branch of the state.
        include: Globs of the only entries to save.
        exclude: Globs of entries to leave out.
        dtype: Round the model's floating-point tensors to this.
        direction: "to_jax" or "to_torch", where the way to apply `rules` cannot be told.
        step_prefix: Name the step's folder `PREFIX_STEP`.
        step_digits: Pad the step's number with zeros to this length.
        orbax_layout: With "v1", write what `ocp.v1.save` does.
        numpy_leaves: Mark the leaves as NumPy arrays, as `convert` describes.

    Returns:
        A writer to pass as `storage_writer`. Nothing is written until then.

    Raises:
        BridgeError: If `rules` cannot be read, or an option has an impossible value.
        CheckpointException: From `dcp.save`, on every rank, with the cause. Nothing is committed then.

    Examples:
        >>> import tempfile, torch, bridge
        >>> import torch.distributed.checkpoint as dcp
        >>> folder = tempfile.TemporaryDirectory()
        >>> state = {"model": {"weight": torch.ones(2, 3)}}
        >>> _ = dcp.save(state, storage_writer=bridge.OrbaxWriter(folder.name, step=100))
        >>> bridge.to_jax(f"{folder.name}/100")["model"]["weight"].shape
        (2, 3)
        >>> folder.cleanup()
    """

    _synchronize_after_execute = False  # the copy is complete when `stage` returns

    def __init__(
        self,
        path: PathLike,
        *,
        rules: RulesLike = (),
        like: Like | None = None,
        step: int | None = None,
        overwrite: bool = False,
        item: Items = "default",
        max_memory: ByteSize = "512MiB",
        subtree: str | None = None,
        include: Globs = (),
        exclude: Globs = (),
        dtype: DTypeLike | None = None,
        direction: Direction | None = None,
        step_prefix: str | None = None,
        step_digits: int | None = None,
        orbax_layout: OrbaxLayout = "v0",
        numpy_leaves: bool = False,
    ) -> None:
        options = Options(
            rules=collect(rules),
            direction=direction,
            subtree=subtree,
            include=globs(include),
            exclude=globs(exclude),
            dtype=dtype,
        )
        self._conversion = Conversion(
            source=None,
            destination=path,
            to="orbax",
            like=like,
            options=options,
            step=step,
            item=item,
            max_memory=max_memory,
            overwrite=overwrite,
            orbax=OrbaxOptions(step_prefix, step_digits, orbax_layout, numpy_leaves),
        )

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Copy the state to the host. Torch's own stagers lose the values of wrapper subclasses, or the ties."""
        return snapshot(state_dict, self._conversion.options.selection.wants)

    def synchronize_staging(self) -> None:
        """Do nothing, since `stage` leaves nothing to wait for."""

    def close(self) -> None:
        """Do nothing, since nothing is kept between saves."""

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        """Write to `checkpoint_id` from now on, if `dcp.save` was given one."""
        if checkpoint_id:
            self._conversion = dataclasses.replace(self._conversion, destination=checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Refuse a save in which each rank would write a checkpoint of its own."""
        uses_collectives = kwargs.get("use_collectives", True)
        if not uses_collectives and dist.is_initialized() and dist.get_world_size() > 1:
            raise BridgeError("OrbaxWriter commits one checkpoint for all ranks. Leave use_collectives=True.")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        """Tell the coordinator which rank this is."""
        return dataclasses.replace(plan, storage_data=Attendee.of_this_rank())

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        """Tell every rank how to reach the others."""
        if not all(plan.usable for plan in plans):  # DCP has dropped what the ranks said, since their plans are cached
            raise BridgeError("OrbaxWriter cannot use the plans of an earlier save. Leave enable_plan_caching=False.")
        rendezvous = Rendezvous.of([plan.storage_data for plan in plans])
        return [dataclasses.replace(plan, storage_data=rendezvous) for plan in plans]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future:
        """Write and commit the whole checkpoint. Collective."""
        ranks = plan.storage_data.join()
        state = _nested_state(planner, ranks)
        ranks.run_checked(lambda: _check_staged(state, self._conversion.options.selection))

        prepared = dataclasses.replace(self._conversion, source=state).prepare(ranks)
        early = list(prepared.warnings)
        warn_on_first_rank(early, ranks)
        prepared.run(ranks)
        warn_on_first_rank(prepared.warnings[len(early) :], ranks)
        return finished([])

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        """Do nothing, since the checkpoint was committed once every rank had written its part."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        """Whether this writer can write there."""
        return is_usable(checkpoint_id) and not is_on_hub(checkpoint_id)


def _nested_state(planner: dcp.SavePlanner, ranks: Ranks) -> Any:
    """The state that DCP has flattened, nested again. Collective.

    As in DCP, a plain value may be on some ranks only, as a data loader's state is. Every rank gets those, unless
    the ranks are stages, whose states are united when they are opened.
    """
    entries = ranks.run_checked(lambda: _own_entries(planner))
    plain = [path for path, value in entries.items() if not _holds_tensors(value)]
    reports = ranks.run_and_gather(lambda: (keys_digest(flatten(nest(entries))), plain))
    is_staged = len({keys for keys, _ in reports}) > 1
    if not is_staged:
        on_every_rank = set.intersection(*(set(paths) for _, paths in reports))
        own = {path: entries[path] for path in plain if path not in on_every_rank}
        for of_one_rank in ranks.all_gather(own):
            entries |= of_one_rank
    return ranks.run_checked(lambda: nest(entries))


def _own_entries(planner: dcp.SavePlanner) -> dict[KeyPath, Any]:
    """This rank's entries, by the paths that they had before DCP flattened them."""
    mappings = getattr(planner, "mappings", {})  # only a planner that flattens has them
    entries = {}
    for key, value in state_of(planner, "state_dict").items():
        steps = mappings.get(key, (key,))
        path = tuple(Index(step) if isinstance(step, int) else step for step in steps)
        entries[path] = value
    return entries


def _holds_tensors(value: object) -> bool:
    return any(map(torch.is_tensor, flatten(value).values()))


def _check_staged(state: Any, selection: Selection) -> None:
    problems = Problems()
    for path, leaf in flatten(state).items():
        if is_hollow(leaf) and selection.wants(dotted(path)):
            problems.add(
                dotted(path),
                "torch's stager has lost the values of this tensor subclass. Call async_save without async_stager.",
            )
    problems.raise_any()
