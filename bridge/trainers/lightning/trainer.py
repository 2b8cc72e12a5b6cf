"""Lightning's entry in the registry."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.tree import KeyPath, branch, dotted
from bridge.optimizers import schedulers
from bridge.storage.store import Location
from bridge.trainers.base import Run, Trainer
from bridge.trainers.lightning import files
from bridge.trainers.lightning.loops import Move, check_is_one_step, steps_in
from bridge.trainers.lightning.state import WholeState
from bridge.trainers.run_files import RunFiles


class Lightning(Trainer):
    """What `Trainer.save_checkpoint` writes, under any strategy but DeepSpeed's."""

    name = "lightning"

    def recognises(self, location: Location) -> bool:
        """A file that has Lightning's version in it, or a DCP folder whose meta.pt has."""
        return files.is_checkpoint(location)

    def read(self, location: Location, param_names: Sequence[str]) -> Run:
        """The weights, the optimizers and the schedulers, and all else under Lightning's own keys."""
        run_files = RunFiles(location)
        saved, form = files.read(run_files)
        state = WholeState(saved, param_names, location)
        if location.is_folder():
            check_is_one_step(state.tree, location)
        return run_files.run(self, form.format, state.tree, lambda tree: form.parts(state.as_saved(tree)), state.notes)

    def as_whole(self, tree: Any, param_names: Sequence[str]) -> Any:
        """Lightning's dict, or the entries of a folder's DCP."""
        if not isinstance(tree, Mapping) or not (files.WEIGHTS in tree or "optimizer_0" in tree):
            return tree
        return WholeState(files.as_in_one_file(tree), param_names, "the source").tree

    def steps_in(self, tree: Any) -> int | None:
        """Its `global_step`, since a scheduler counts epochs unless it is told otherwise."""
        return steps_in(tree)

    def counters_at(self, tree: Any, step: int, count: int) -> Mapping[KeyPath, Any]:
        """The steps, the batches and the epochs."""
        return Move(tree, step, count).counters()

    def warnings_at(self, tree: Any, step: int, count: int) -> Sequence[str]:
        """Of an epoch whose length does not show, and of what follows the data or a metric."""
        return Move(tree, step, count).warnings()

    def scheduler_count(self, tree: Any, root: KeyPath, step: int, count: int) -> int | None:
        """A scheduler follows the steps or the epochs, whichever it stood at. Hyperparameters follow nothing."""
        scheduler = branch(tree, root)
        if root and root[0] in files.HYPERPARAMETERS:
            return schedulers.count_of(scheduler)
        return Move(tree, step, count).scheduler_count(scheduler, dotted(root))
