"""`Trainer`: what opening a checkpoint asks of each training library."""

from collections.abc import Sequence
from typing import Protocol

from bridge.formats.checkpoint import Checkpoint
from bridge.storage.store import Location


class Trainer(Protocol):
    """A training library's way of saving. Each method does nothing for files that are not that library's.

    A subclass inherits these methods, and overrides those that it has something to say in.
    """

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
