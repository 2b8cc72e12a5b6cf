"""What every format's reader returns and every writer takes."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from bridge.core.blocks import Block
from bridge.core.box import Box, Shape
from bridge.core.budget import Budget
from bridge.core.errors import Damaged, parsing
from bridge.core.tensor import LazyTensor
from bridge.formats.manifest import Manifest
from bridge.storage.byte_sources import ByteSource, File


@dataclass
class Checkpoint:
    """An opened checkpoint.

    Attributes:
        path: Its file or folder.
        format: "dcp", "torch", "safetensors" or "orbax".
        tree: Its entries.
        stored: Every array in its files, by name. `tree` holds a tie only once.
        manifest: Its bridge.json, which is empty if it has none.
        files: The files that it consists of, relative to `folder`.
        left: The other files and folders there that may hold state.
        notes: Warnings of what is there, and is not in `tree`.
        items: For an Orbax step, the items that were read.
        beside_strays: Whether that step also has folders that are not items.
    """

    path: Path
    format: str
    tree: Any
    stored: dict[str, LazyTensor]
    manifest: Manifest = field(default_factory=Manifest)
    files: frozenset[str] = frozenset()
    left: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    items: tuple[str, ...] = ()
    beside_strays: bool = False

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent


def files_under(folder: Path | str, prefix: str = "") -> Iterator[str]:
    """The name of everything below `folder` that is not a folder. A link is listed, and not followed."""
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from files_under(entry.path, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name


class Folder:
    """The files of one checkpoint, and which of them are in use. A name from its metadata cannot lead out of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[str, File] = {}
        self._claimed: set[str] = set()

    @property
    def used(self) -> frozenset[str]:
        """The files that were opened or claimed."""
        return frozenset(map(os.path.normpath, self._claimed.union(self._files)))

    def claim(self, *names: str) -> None:
        """Count these files as part of the checkpoint, if they exist."""
        self._claimed.update(name for name in names if name in self)

    def claim_under(self, subfolder: str, pattern: re.Pattern[str]) -> None:
        """Count the files in `subfolder` whose names there fit `pattern`."""
        if (path := self.locate(subfolder)).is_dir():
            self._claimed.update(os.path.join(subfolder, name) for name in files_under(path) if pattern.fullmatch(name))

    def locate(self, name: str) -> Path:
        if PurePosixPath(name).is_absolute() or ".." in name.split("/") or "\0" in name:
            raise Damaged(self.path, f"its metadata names {name!r}, which is outside the checkpoint")
        return self.path / name

    def __getitem__(self, name: str) -> File:
        if name not in self._files:
            self._files[name] = File(self.locate(name))
        return self._files[name]

    def __contains__(self, name: str) -> bool:
        return self.locate(name).is_file()

    def manifest(self) -> Manifest:
        """The folder's bridge.json, once the files that it vouches for are found unchanged."""
        if Manifest.FILE not in self:
            return Manifest()
        manifest = Manifest.parse(self[Manifest.FILE].take(), self.path / Manifest.FILE)
        for name, crc in manifest.files.items():
            if self[name].crc() != crc:
                raise manifest.mismatch(f"{name} has changed")
        return manifest


def read_json(extent: ByteSource) -> Any:
    with parsing(extent.name):
        return json.loads(extent.take())


class Receipt(NamedTuple):
    """A block that is written: its share of a checksum, and where it went if the writer chose that on the way."""

    name: str
    box: Box
    crc: int
    place: tuple[str, int, int] | None = None


class Outline(NamedTuple):
    """What an output will put at its destination, as far as replacing an older one depends on it."""

    is_folder: bool = True
    items: tuple[str, ...] = ()  # of an Orbax step
    companions: tuple[Path, ...] = ()  # the config and tokenizer files that are copied into it


class Writer:
    """Lays a tree out in a format. Every rank builds an equal one, and any rank may write any block."""

    tensors: dict[str, LazyTensor]
    shapes: dict[str, Shape]  # of each tensor's blocks
    outline = Outline()
    shared = False  # whether several ranks write into its files

    def __init__(self, tree: Any, manifest: Manifest, budget: Budget) -> None:
        self.tree, self.manifest, self.budget = tree, manifest, budget
        self.tensors, self.shapes = {}, {}

    def prepare(self, path: Path) -> None:
        """Create the files and folders that ranks share. Called on one rank."""
        raise NotImplementedError

    def write(self, path: Path, rank: int, block: Block, data: np.ndarray) -> Receipt:
        """Store one block. Called from many threads."""
        raise NotImplementedError

    def finish(self, path: Path, receipts: Mapping[str, list[Receipt]]) -> None:
        """Write the metadata, given each tensor's receipts in the order of its grid. Called on one rank."""
        raise NotImplementedError


def combined(receipts: Iterable[Receipt]) -> int:
    crc = 0
    for receipt in receipts:
        crc ^= receipt.crc
    return crc
