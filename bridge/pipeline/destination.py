"""Where a conversion goes, in which format, and with which writer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

from bridge.core.box import Shape
from bridge.core.budget import Budget
from bridge.core.errors import BridgeError, InvalidValue, parsing
from bridge.core.remedies import option
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines, listed
from bridge.core.tree import KeyPath, dotted, flatten
from bridge.core.values import Opaque
from bridge.formats import dcp, detect, flax_msgpack, npz, orbax, pretrained, registry, safetensors, torch_file
from bridge.formats.base import WriteRequest
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.manifest import Manifest
from bridge.formats.orbax import plain_leaves
from bridge.formats.orbax.options import DEFAULT_ITEM, OrbaxOptions
from bridge.formats.writer import Writer
from bridge.pipeline.output_config import companions_for, config_notes
from bridge.pipeline.overwrite import check_source_is_safe
from bridge.pipeline.plan import Options, format_of_rules, one_of
from bridge.pipeline.source import Source
from bridge.pipeline.storable import check_unopened_fit, storable, storable_plan
from bridge.planning.result import Planned
from bridge.planning.rows import Status
from bridge.planning.sections import Framework
from bridge.storage.local import disk_path
from bridge.storage.store import Location
from bridge.trainers.base import Run
from bridge.trainers.parts import PartsWriter
from bridge.trainers.peft.trainer import adapter_writer, asks_for_adapter

# What a source's own writer said of it, which travels with its tensors through any format.
_CARRIED_NOTES = (safetensors.METADATA, orbax.CUSTOM, orbax.STEP_CUSTOM, orbax.ALL_LEAVES)


def stated_format(like: Source | None, to: str | None, suffix: str = "") -> str | None:
    """The name of the output's format, if `to`, a trainer's whole `like` or the destination's suffix says."""
    if to is not None:
        return one_of("to", to, registry.names())
    if like and like.run:
        return like.run.format
    by_suffix = registry.for_suffix(suffix)
    return by_suffix.name if by_suffix else None


def implied_format(location: Location, step: int | None, options: OrbaxOptions) -> str | None:
    """Orbax, if a step asks for it, or if its options do and the destination's suffix names no other format."""
    if step is not None or (options.given and not registry.for_suffix(location.suffix)):
        return orbax.NAME
    return None


def format_for(source: Source, like: Source | None, options: Options, stated: str | None) -> tuple[str, Options]:
    """The output's format, and `options` with any preset chosen. Unless it is `stated`, the rules may give it."""
    options = options.with_preset(source, like, format=stated)
    return stated or format_of_rules(source, like, options) or _usual_format(source, like), options


def _usual_format(source: Source, like: Source | None) -> str:
    """That of the other side, or of a `like` that is only a config."""
    if like and like.checkpoint and not like.checkpoint.stored and like.checkpoint.companions:
        return like.checkpoint.format
    if source.side != Framework.JAX:
        return orbax.NAME
    if like and like.checkpoint and like.checkpoint.format == safetensors.NAME:
        return safetensors.NAME
    if like and like.side == Framework.JAX:
        return orbax.NAME
    return dcp.NAME


def run_for(like: Source | None, format: str) -> Run | None:
    """The run whose kind of folder the output is: a whole `like`, unless the user has asked for another format."""
    if like and like.run and like.run.format == format:
        return like.run
    return None


def side_of(format: str) -> Framework:
    """The framework whose checkpoints a format holds."""
    return registry.named(format).side


@dataclass(frozen=True)
class Destination:
    """Where an output goes.

    Attributes:
        location: What is committed, with no link in its path. With a step, that is the step's folder.
        format: The name of its format.
        item: For a step, its item, or one for each top-level key. Otherwise None.
        run: The whole `like`, if the output is a folder that its trainer resumes from.
        orbax: What else is asked of an Orbax output.
    """

    location: Location
    format: str
    item: str | Sequence[str] | None = None
    run: Run | None = None
    orbax: OrbaxOptions = field(default_factory=OrbaxOptions)

    @property
    def kind(self) -> str:
        """What reports call it: its trainer or its format."""
        return self.run.trainer.name if self.run else self.format

    @classmethod
    def of(
        cls,
        location: Location,
        format: str,
        source: Source,
        like: Source | None,
        step: int | None,
        item: str | Sequence[str],
        options: OrbaxOptions,
    ) -> "Destination":
        """The destination that `convert`'s arguments name.

        Raises:
            BridgeError: If the arguments clash, or if it overlaps the source.
        """
        options.check_has(step)
        items = options.items(item, step)
        if items is None and item != DEFAULT_ITEM:
            raise InvalidValue("item names a folder inside a step. Give step too.")
        if step is not None:
            location /= options.step_name(_checked_step(step, format))
        if options.given and format != orbax.NAME:
            asked = listed([option(name) for name in options.given])
            raise InvalidValue(f"Only an Orbax output takes {asked}, and this one is {format}.")
        resolved = location.resolve()  # a link to a checkpoint goes on pointing at the new one
        for checkpoint in source.checkpoints:
            _check_apart(checkpoint, resolved, shown_as=location)
        return cls(resolved, format, items, run_for(like, format), options)

    def check_format_is_meant(self) -> None:
        """Raise if a format that nothing has asked for would turn a file of Flax's or NumPy's into a folder."""
        if self.item is not None or self.run or registry.for_suffix(self.location.suffix):
            return
        with parsing(self.location):
            old = detect.format_of(self.location)
        if old and old.name in (flax_msgpack.NAME, npz.NAME):
            raise BridgeError(
                f"{self.location} is a file in {old.title}, and its name does not say what to write there. Pass "
                f"{option('to', old.name)} to keep its format, or {option('to', self.format)} to change it."
            )

    def notes(self, planned: Planned, source: Source, like: Source | None) -> list[str]:
        """Warnings of what the output will lack, and of what it holds unopened."""
        if self.run:
            misplaced = self.run.trainer.destination_warnings(self.run.location, planned.tree, self.location)
            return [*_run_notes(self.run), *misplaced, *self._custom_notes(source)]
        notes = [*self._manifest_notes(planned), *self._opaque_notes(planned), *self._custom_notes(source)]
        if self.format == safetensors.NAME and self.location.suffix.lower() != safetensors.SUFFIX:
            notes += config_notes(planned, source, like)
        if like and like.run:
            notes.append(f"The output is plain {self.format}, and no folder that like's trainer resumes from.")
        return notes

    def _custom_notes(self, source: Source) -> list[str]:
        """Warnings of Orbax's custom metadata that has no place: in a trainer's folder, or among several sources."""
        if source.checkpoint and not self.run and registry.named(self.format).keeps_manifest:
            return []
        return [
            f"{checkpoint.location} holds custom_metadata, which is not carried: {note!r:.200}."
            for checkpoint in source.checkpoints
            for name, note in checkpoint.manifest.notes.items()
            if name in (orbax.CUSTOM, orbax.STEP_CUSTOM)
        ]

    def _opaque_notes(self, planned: Planned) -> list[str]:
        if self.format not in (dcp.NAME, torch_file.NAME):
            return []
        leaves = flatten(planned.tree)
        names = [dotted(path) for path, leaf in leaves.items() if isinstance(leaf, Opaque)]
        if not names:
            return []
        return [
            f"The pickles of {listed(folded_lines(names), 10)} are written as they were, unopened. Loading them runs "
            "their classes' code, so trust the output no more than its source."
        ]

    def _manifest_notes(self, planned: Planned) -> list[str]:
        """A warning, if the plan counts on a bridge.json that this format does not keep."""
        if planned.origin is None or registry.named(self.format).keeps_manifest:
            return []
        stored = [entry.source for entry in planned.entries if entry.status == Status.STORED and entry.source]
        lost = listed(["the way back", *folded_lines(stored)], 10)
        return [f"A {self.format} checkpoint has no bridge.json, so these are not kept: {lost}."]

    def writer(
        self, planned: Planned, source: Source, like: Source | None, budget: Budget, notes: dict[str, Any]
    ) -> Writer:
        """The writer of a plan's tree. `notes` go in its bridge.json. Raises if the format cannot hold the tree."""
        if self.run:
            return run_writer(self.run, planned, Manifest(notes=notes), budget)
        check_unopened_fit(planned)
        tree, origin = storable_plan(planned, self.format)
        if self.format == orbax.NAME and like and _has_all_leaves(like):
            notes = notes | {orbax.ALL_LEAVES: True}
        if _has_note(like or source, flax_msgpack.VERBATIM):
            notes = notes | {flax_msgpack.VERBATIM: True}
        request = WriteRequest(
            tree=tree,
            manifest=Manifest(origin=origin, notes=_carried_notes(source) | notes),
            budget=budget,
            suffix=self.location.suffix.lower(),
            item=self.item,
            like=like.checkpoint if like else None,
            companions=companions_for(planned, source, like) if self.format == safetensors.NAME else (),
            shards=_shards(planned),
            orbax=self.orbax,
            none_may_be_state=_has_lost_empty_states(like or source),
        )
        if self.format == safetensors.NAME and asks_for_adapter(request):
            return adapter_writer(request)
        return registry.named(self.format).writer(request)


def _run_notes(run: Run) -> list[str]:
    notes = list(run.output_notes)
    if run.left:
        notes.append(f"{run.location} also holds {', '.join(run.left)}. That is not copied to the output.")
    return notes


def run_writer(run: Run, planned: Planned, manifest: Manifest, budget: Budget) -> Writer:
    """The writer of a folder like `run`'s. It keeps no way back, since the trainer will go on to change the state."""
    tree = storable(planned.tree, torch_file.NAME, planned.remedy)
    companions = pretrained.companions_in(run.location) if run.location.is_folder() else ()
    return PartsWriter(tree, manifest, budget, run.layout(tree), run.trainer.name, companions)


def _shards(planned: Planned) -> dict[KeyPath, Shape]:
    """The shape of the shards of each tensor that `like` has cut up."""
    tensors = {path: leaf for path, leaf in planned.targets.items() if isinstance(leaf, LazyTensor)}
    return {path: tensor.shard_shape for path, tensor in tensors.items() if tensor.shard_shape != tensor.shape}


def _checked_step(step: int, format: str) -> int:
    is_whole = isinstance(step, SupportsIndex) and not isinstance(step, bool)
    if not registry.named(format).has_steps or not is_whole or step < 0:
        raise InvalidValue(f"step is a whole number of 0 or more, and only for Orbax; it is {step!r}, for {format}.")
    return int(step)


def _check_apart(source: Checkpoint, destination: Location, shown_as: Location) -> None:
    """Raise if writing `destination` could change the source."""
    if source.location.store != destination.store:
        return
    relation = _relation(destination, source.location.resolve())
    if relation:
        raise BridgeError(f"The destination {shown_as} {relation} the source. Choose a place beside it.")
    if not destination.store.is_remote:  # a bucket has no links
        check_source_is_safe(source, disk_path(destination))
    for part in source.parts:
        if not part.location.path.is_relative_to(source.location.path):  # an adapter
            _check_apart(part, destination, shown_as)


def _relation(first: Location, second: Location) -> str | None:
    """How the first overlaps the second, as a verb, if it does."""
    if first.path == second.path:
        return "is"
    if first.path.is_relative_to(second.path):
        return "is inside"
    if second.path.is_relative_to(first.path):
        return "holds"
    return None


def _has_all_leaves(like: Source) -> bool:
    """Whether `like` stands for a target of Orbax's that has text or long lists."""
    if like.checkpoint:
        return orbax.ALL_LEAVES in like.checkpoint.manifest.notes
    return like.side != Framework.TORCH and plain_leaves.has_any(like.tree)


def _has_note(model: Source, name: str) -> bool:
    return any(name in checkpoint.manifest.notes for checkpoint in model.checkpoints)


def _has_lost_empty_states(model: Source) -> bool:
    """Whether it is read from a format that cannot tell an empty state of Optax's from None."""
    if _has_note(model, flax_msgpack.NONE_AS_STATE):
        return True
    return any(not registry.named(checkpoint.format).keeps_empty_states for checkpoint in model.checkpoints)


def _carried_notes(source: Source) -> dict[str, Any]:
    if source.checkpoint is None:
        return {}
    notes = source.checkpoint.manifest.notes
    return {name: notes[name] for name in _CARRIED_NOTES if name in notes}
