"""`SavedState`: a whole state that is gathered file by file, together with the way to write each file again."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from bridge.core.errors import Problems
from bridge.core.remedies import excluding
from bridge.formats import safetensors
from bridge.storage.store import Location
from bridge.trainers.base import Layout, Run, Trainer
from bridge.trainers.parts import Part, torch_part
from bridge.trainers.run_files import RunFiles


class SavedState:
    """What has been read of a folder so far.

    Attributes:
        names: The files and folders in it.
        tree: The entries that were read.
        notes: Warnings of how they were read.
        output_notes: Warnings for whoever writes a folder like it.
        output_checks: Each raises if the run would not resume rightly from a tree that is about to be written.
        format: The format of its weights.
        is_alone: Whether it holds no other step.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        self.files = RunFiles(location)
        self.names = location.names()
        self.tree: dict[str, Any] = {}
        self.notes: list[str] = []
        self.output_notes: list[str] = []
        self.output_checks: list[Callable[[Any], None]] = []
        self.format = safetensors.NAME
        self.is_alone = True
        self._layouts: list[Layout] = []
        self._needed: list[str] = []

    def first_of(self, *names: str) -> str | None:
        """The first of these names that the folder has."""
        return next((name for name in names if name in self.names), None)

    def add(self, entries: Mapping[str, Any], layout: Layout, *needed: str) -> None:
        """Add entries, and what lays them out. A run does not resume rightly without the keys in `needed`."""
        self.tree.update(entries)
        self._layouts.append(layout)
        self._needed += needed

    def add_torch_file(self, key: str, name: str, is_needed: bool = True) -> None:
        """Add the value of a torch.save file under `key`."""

        def layout(tree: Any) -> dict[str, Part]:
            return {name: torch_part(tree[key])} if key in tree else {}

        self.add({key: self.files.tree(name)}, layout)
        if is_needed:
            self._needed.append(key)

    def run(self, trainer: Trainer) -> Run:
        """The run that these entries make."""
        run = self.files.run(trainer, self.format, self.tree, self._layout, self.notes, self.is_alone)
        return replace(run, output_notes=tuple(self.output_notes))

    def _layout(self, tree: Any) -> dict[str, Part]:
        problems = Problems()
        for key in self._needed:
            if key not in tree:
                problems.add(key, "the run does not resume rightly without it. Do not leave it out.")
        for key in tree:
            if key not in self.tree:
                problems.add(str(key), f"{self.location} has no file for it. Leave it out with {excluding(str(key))}.")
        problems.raise_any()
        parts = {name: part for layout in self._layouts for name, part in layout(tree).items()}
        for check in self.output_checks:
            check(tree)
        return parts
