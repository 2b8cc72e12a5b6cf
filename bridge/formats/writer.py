"""What every format's writer does: say where each block goes, what is stored for it, and what the metadata is.

A writer does no I/O. The pipeline stores what it describes, on a disk or in a bucket.
"""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from bridge.core.blocks import Block
from bridge.core.box import Box, Shape, c_strides, offsets
from bridge.core.budget import Budget
from bridge.core.dtypes import raw
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines, listed
from bridge.core.tree import KeyPath, dotted, flatten, is_empty
from bridge.formats.companions import Companions
from bridge.formats.manifest import Manifest
from bridge.storage.byte_sources import crc_share

ONLY_FILE = ""  # the name, within the output, of an output that is one file


def joined(folder: str, name: str) -> str:
    """The name of a part's file within the whole output. Either may be empty."""
    return posixpath.join(folder, name) if name else folder


class Edition(NamedTuple):
    """What keeps an output's names apart from those of the checkpoint that it replaces in place.

    Attributes:
        number: To be put in the names of data files. It is 0 where the output has a folder to itself.
        taken: The names of the old checkpoint's files.
    """

    number: int = 0
    taken: frozenset[str] = frozenset()


class Place(NamedTuple):
    """Where a block's `size` bytes go: one run at `offset`, or a grid of equal runs that starts there."""

    file: str
    offset: int
    size: int
    counts: Shape = ()
    strides: Shape = ()

    @classmethod
    def in_array(cls, file: str, start: int, block: Block) -> Self:
        """The place of a block in the C-ordered array of its tensor, which begins at byte `start`."""
        shape = block.tensor.shape
        box = block.box
        if box.shape == shape:
            return cls(file, start, block.tensor.nbytes)
        strides = c_strides(shape, block.tensor.dtype.itemsize)
        cut_axes = [axis for axis, size in enumerate(box.shape) if size < shape[axis]]
        last_cut = max(cut_axes, default=0)  # from this axis on, the block's bytes are contiguous
        first = sum(low * stride for low, stride in zip(box.start, strides, strict=True))
        return cls(file, start + first, block.nbytes, box.shape[:last_cut], strides[:last_cut])

    @property
    def runs(self) -> list[int]:
        """The offset of each run."""
        return offsets(self.offset, self.counts, self.strides)

    @property
    def stop(self) -> int:
        """The offset after the last byte."""
        run_size = self.size
        last_run = self.offset
        for count, stride in zip(self.counts, self.strides, strict=True):
            run_size //= count
            last_run += (count - 1) * stride
        return last_run + run_size

    def under(self, folder: str) -> Self:
        """The same place, for an output that lies in `folder` of a larger one."""
        return self._replace(file=joined(folder, self.file))

    def within(self, folder: str) -> Self:
        """The inverse of `under`."""
        return self._replace(file=self.file.removeprefix(folder).removeprefix("/"))


class DataFiles(NamedTuple):
    """A series of files that hold nothing but blocks, back to back. The pipeline uses the numbers from 1 on."""

    pattern: str  # for `str.format`, which is given `base` plus the file's number
    base: int
    folder: str = ""

    def name(self, number: int) -> str:
        """The name of one of them."""
        return joined(self.folder, self.pattern.format(self.base + number))


class Room(NamedTuple):
    """A block may go anywhere in these files, since the metadata will say where it is."""

    files: DataFiles
    size: int

    def under(self, folder: str) -> Self:
        """The same room, for an output that lies in `folder` of a larger one."""
        return self._replace(files=self.files._replace(folder=joined(folder, self.files.folder)))


class Encoded(NamedTuple):
    """What is stored for a block, piece after piece, and its share of its array's checksum."""

    pieces: Sequence[bytes | memoryview]
    crc: int

    @classmethod
    def in_array(cls, block: Block, data: np.ndarray) -> Self:
        """A block that goes to `Place.in_array`."""
        stored = raw(data)
        runs = [0] if data.shape == block.tensor.shape else Place.in_array(ONLY_FILE, 0, block).runs
        return cls([stored], crc_share(runs, stored, block.tensor.nbytes))


class Receipt(NamedTuple):
    """A block that is stored."""

    box: Box
    crc: int
    place: Place


class Content(NamedTuple):
    """Bytes that belong to no block: a whole file or, with an `offset`, a part of one."""

    file: str
    data: bytes
    offset: int | None = None

    def under(self, folder: str) -> Self:
        """The same content, for an output that lies in `folder` of a larger one."""
        return self._replace(file=joined(folder, self.file))


class Switch(NamedTuple):
    """How one write turns an old checkpoint into this one, where a folder cannot be renamed.

    Attributes:
        file: The file to write. The old checkpoint must have it too.
        same: The other files that readers depend on. The old checkpoint's must have this content already.
    """

    file: str
    same: Mapping[str, bytes] = {}


class Footprint(NamedTuple):
    """What an output will put at its destination, as far as replacing an older one depends on it."""

    is_folder: bool = True
    items: tuple[str, ...] = ()  # of an Orbax step
    companions: Companions = ()  # the config and tokenizer files that are copied into it
    trainer: str = ""  # the name of the trainer whose folder it is
    switch: Switch | None = None


Receipts = Mapping[str, Sequence[Receipt]]  # each tensor's, in the order of its grid


class Writer:
    """Lays a tree out in a format. Every rank builds an equal one, and any rank may encode any block.

    It must store every leaf of the tree, plain values too, or raise a `BridgeError` that names the leaf. If its budget
    is `for_upload`, each block must be one run of its file.

    Attributes:
        tensors: What is to be written, by name. A subclass fills it when it is made.
        shapes: The shape of each tensor's blocks, likewise.
        footprint: What the output puts at its destination.
        warnings: How the format's own readers will see something else than the tree.
    """

    tensors: dict[str, LazyTensor]
    shapes: dict[str, Shape]
    footprint = Footprint()
    warnings: Sequence[str] = ()

    def __init__(self, tree: Any, manifest: Manifest, budget: Budget) -> None:
        self.tree = tree
        self.manifest = manifest
        self.budget = budget
        self.tensors = {}
        self.shapes = {}

    def place(self, block: Block, edition: Edition) -> Place | Room:
        """Where a block goes."""
        raise NotImplementedError

    def encode(self, block: Block, data: np.ndarray) -> Encoded:
        """What is stored for a block. Called from many threads."""
        raise NotImplementedError

    def head(self, name: str, crc: int) -> bytes:
        """The bytes just before a tensor, if its checksum is all that they depend on.

        `finish` gives them too. An upload that has them early need not hold a part back.
        """
        return b""

    def finish(self, receipts: Receipts, edition: Edition) -> Iterator[Content]:
        """All the other bytes, in the order to store them. The last file is the one that makes the output complete."""
        raise NotImplementedError


def left_out_warnings(tree: Any, is_stored: Callable[[KeyPath], bool], reader: str) -> list[str]:
    """A warning of the values that the format has no place for, and so its own `reader` does not show."""
    names = [dotted(path) for path, leaf in flatten(tree).items() if not is_empty(leaf) and not is_stored(path)]
    if not names:
        return []
    return [f"These are kept only in {Manifest.FILE}, where {reader} does not look: {listed(folded_lines(names), 10)}."]


def combined_crc(receipts: Iterable[Receipt]) -> int:
    """The checksum of a whole array, from its blocks' shares."""
    crc = 0
    for receipt in receipts:
        crc ^= receipt.crc
    return crc


def receipts_within(folder: str, receipts: Iterable[Receipt]) -> list[Receipt]:
    """The receipts of a part that lies in `folder`, with the names that it has for its files."""
    return [receipt._replace(place=receipt.place.within(folder)) for receipt in receipts]
