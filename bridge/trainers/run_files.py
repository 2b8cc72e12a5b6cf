"""Opens the files of a trainer's folder, each in its own format, and keeps count of those that were read."""

import posixpath
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from bridge.core.errors import Damaged, Unfinished
from bridge.core.tensor import LazyTensor
from bridge.formats import detect
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.folder import CheckpointFolder, read_json
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_tensors
from bridge.formats.pickles.opaque import carried
from bridge.storage.store import Location
from bridge.trainers.base import Layout, Run, Trainer


class RunFiles:
    """The files that a `Run` is being read from. Any other in the folder will be named in a warning.

    Names are relative to `location`, and cannot lead out of it. The name "" is `location` itself, which may be a file.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        self._folder = CheckpointFolder(location)
        self._parts: dict[str, Checkpoint] = {}

    def checkpoint(self, name: str) -> Checkpoint:
        """The checkpoint that is this file, index or folder. Its unknown objects are still `Unopened`."""
        if name not in self._parts:
            place = self._existing(name)
            self._parts[name] = _read_folder(place) if place.is_folder() else detect.read_file(place)
        return self._parts[name]

    def tree(self, name: str) -> Any:
        """The entries of `checkpoint(name)`."""
        return self.checkpoint(name).tree

    def tree_keeping(self, name: str, key: str) -> Any:
        """As `tree`, for one of many files that nearly repeat each other. The run holds on only to the entry `key`."""
        whole = detect.read_file(self._existing(name))
        kept = {key: whole.tree.get(key)}
        self._parts[name] = replace(whole, tree=kept, stored=stored_tensors(kept))
        return whole.tree

    def content(self, name: str) -> bytes:
        """The bytes of a small file."""
        self._existing(name)
        return self._folder[name].take()

    def json(self, name: str) -> Any:
        """The value in a JSON file."""
        self._existing(name)
        return read_json(self._folder[name])

    def claim(self, *names: str) -> None:
        """Count these files, if they exist, as the run's own, though they hold nothing to read."""
        self._folder.claim(*names)

    def run(
        self, trainer: Trainer, format: str, tree: Any, layout: Layout, notes: Iterable[str] = (), is_alone: bool = True
    ) -> Run:
        """The run that these files hold, as `tree`. The unknown objects in it are carried."""
        files = set(self._folder.used)
        stored: dict[str, LazyTensor] = {}
        for name, part in self._parts.items():
            folder = name if self._folder.locate(name).is_folder() else posixpath.dirname(name)
            files.update(posixpath.join(folder, file) for file in part.files)
            for key, tensor in part.stored.items():
                stored[f"{key} in {name}" if name else key] = tensor
        parts = tuple(self._parts.values())
        return Run(
            location=self.location,
            format=format,
            tree=carried(tree),
            stored=stored,
            manifest=Manifest(notes={key: note for part in parts for key, note in part.manifest.notes.items()}),
            files=frozenset(files),
            notes=(*(note for part in parts for note in part.notes), *notes),
            parts=parts,
            trainer=trainer,
            layout=layout,
            is_alone=is_alone,
        )

    def _existing(self, name: str) -> Location:
        place = self._folder.locate(name)
        if not place.exists():
            raise Unfinished(self.location, f"{name} is missing")
        return place


def _read_folder(folder: Location) -> Checkpoint:
    match = detect.match_folder(folder)
    if match is None:
        raise Damaged(folder, "it holds no checkpoint")
    return match.read()
