"""`Trainer`: what opening and writing a checkpoint ask of each training library. `Run`: all that one has saved."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bridge.formats.checkpoint import Checkpoint
from bridge.planning.clock import Clock
from bridge.storage.store import Location
from bridge.trainers.parts import Part

# From a whole state to what the trainer would save for it, by the names in its folder. "" is the output itself.
Layout = Callable[[Any], Mapping[str, Part]]


class Trainer(Clock):
    """A training library's way of saving. Each method does nothing for files that are not that library's.

    A subclass inherits these methods and those of `Clock`, and overrides the ones that it has something to say in.
    """

    # Its whole state.

    def recognises(self, location: Location) -> bool:
        """Whether this file or folder is the library's, sound or not. For a folder, that should show in the names."""
        return False

    def opens_whole(self, folder: Location) -> bool:
        """Whether a folder that it recognises has no sense but as a whole, so that `whole` need not be asked for."""
        return False

    def read(self, location: Location, param_names: Sequence[str]) -> "Run":
        """All that it saved at a place that it recognises.

        `param_names` are those that the user gave in Sections, if any, for an optimizer that is keyed by index.
        """
        raise NotImplementedError(self.name)

    def as_whole(self, tree: Any, param_names: Sequence[str]) -> Any:
        """`tree` in the shape of its whole state, if it is one of its checkpoints as that was read without `whole`."""
        return tree

    def destination_warnings(self, like: Location, tree: Any, destination: Location) -> list[str]:
        """Warnings of why the library would not resume from `tree`, written there in the form of `like`."""
        return []

    # Its files, where they are read one at a time.

    def check_rank_files(self, folder: Location, names: Sequence[str]) -> None:
        """Raise if these files, which are about to be read as one for each rank, would be misread that way."""
        return

    def amend(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint as its format read it, corrected where the library means something else by an entry."""
        return checkpoint

    def file_warnings(self, file: Location) -> list[str]:
        """Warnings of the state that belongs with `file`, which the user named, and lies in other files."""
        return []

    def is_side_file(self, name: str) -> bool:
        """Whether the library saves a file of this name beside the weights, with no weights in it."""
        return False


@dataclass(kw_only=True)
class Run(Checkpoint):
    """All that a trainer saved at one step. Its `format` is that of its weights.

    Its tree has the shape that `get_state` gives: "model" by parameter name, and "optim" with `state` and
    `param_groups`. The rest is under further keys.

    Attributes:
        trainer: Whose it is.
        layout: Lays out another tree of the same structure, so that the trainer resumes from it. That tree lacks what
            the user has skipped, and its tensors may be abstract. It raises if the trainer could not resume.
        is_alone: Whether its folder holds no other step. Only such a folder can be overwritten.
        output_notes: Warnings for whoever writes a folder like it, such as how the trainer must be told to resume.
    """

    trainer: Trainer
    layout: Layout
    is_alone: bool = True
    output_notes: tuple[str, ...] = ()
