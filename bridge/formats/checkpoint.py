"""What every format's reader returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bridge.core.tensor import LazyTensor
from bridge.formats.companions import Companions
from bridge.formats.manifest import Manifest
from bridge.storage.decompress import Workspaces
from bridge.storage.local import disk_path
from bridge.storage.store import Location


@dataclass
class Checkpoint:
    """An opened checkpoint.

    Attributes:
        location: Its file or folder.
        format: The name of its format, such as "dcp".
        tree: Its entries.
        stored: Every array in its files, by name. `tree` holds a tie only once.
        manifest: Its bridge.json, which is empty if it has none.
        files: The files that it consists of, relative to `folder`.
        left: The other files and folders there that may hold state.
        notes: Warnings of what is there, and is not in `tree`.
        items: For an Orbax step, the items that were read.
        beside_strays: Whether that step also has folders that are not items.
        workspaces: What reading its compressed chunks keeps open.
        parts: The other checkpoints that its tensors are read from, such as a trainer's files or an adapter.
        companions: If its weights were dequantised or merged, the config and tokenizer that are true of the result.
    """

    location: Location
    format: str
    tree: Any
    stored: dict[str, LazyTensor]
    manifest: Manifest = field(default_factory=Manifest)
    files: frozenset[str] = frozenset()
    left: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    items: tuple[str, ...] = ()
    beside_strays: bool = False
    workspaces: Workspaces = field(default_factory=Workspaces)
    parts: tuple["Checkpoint", ...] = ()
    companions: Companions | None = None

    @property
    def folder(self) -> Location:
        """The folder that `files` are in."""
        if self.location.is_folder():
            return self.location
        return self.location.parent

    @property
    def path(self) -> Path:
        """Its file or folder, for a checkpoint that is on a file system."""
        return disk_path(self.location)

    def release(self) -> None:
        """Close the streams and temporary files that reading has left open. The checkpoint stays readable."""
        self.workspaces.release()
        for part in self.parts:
            part.release()
