"""Megatron's entry in the registry."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.scalars import number
from bridge.core.tree import KeyPath
from bridge.formats import dcp
from bridge.storage.store import Location
from bridge.trainers.base import Run, Trainer
from bridge.trainers.megatron import files
from bridge.trainers.megatron.counters import Move
from bridge.trainers.megatron.state import WholeState
from bridge.trainers.parts import Part
from bridge.trainers.run_files import RunFiles


class Megatron(Trainer):
    """What `dist_checkpointing.save` writes, and the folder in which Megatron-LM keeps one of those for each save."""

    name = "megatron"

    def recognises(self, location: Location) -> bool:
        """An iteration's folder, or a run's."""
        return location.is_folder() and files.is_checkpoint(location)

    def opens_whole(self, folder: Location) -> bool:
        """A run's folder is no checkpoint itself. It stands for the iteration that its tracker names."""
        return files.is_only_a_run(folder)

    def read(self, location: Location, param_names: Sequence[str]) -> Run:
        """The weights and the optimizer by their sharded keys, the objects, and the common state."""
        run_files = RunFiles(location)
        sharded, common, form = files.read(run_files)
        state = WholeState(sharded, common, location)

        def layout(tree: Any) -> dict[str, Part]:
            return form.parts(*state.as_saved(tree))

        notes = [*files.name_warnings(location, common), *state.notes]
        return run_files.run(self, dcp.NAME, state.tree, layout, notes, files.is_alone(location))

    def destination_warnings(self, like: Location, tree: Any, destination: Location) -> list[str]:
        """Megatron-LM finds an iteration by the tracker and by its folder's name."""
        return files.destination_warnings(like, number(tree.get("iteration")), destination)

    def steps_in(self, tree: Any) -> int | None:
        """Its iteration."""
        is_its_own = isinstance(tree, Mapping) and "checkpoint_version" in tree
        return number(tree.get("iteration")) if is_its_own else None

    def counters_at(self, tree: Any, step: int, count: int) -> Mapping[KeyPath, Any]:
        """The iteration, and the samples."""
        return Move(tree, step, count).counters()

    def warnings_at(self, tree: Any, step: int, count: int) -> Sequence[str]:
        """Of a batch size that is not known."""
        return Move(tree, step, count).warnings()
