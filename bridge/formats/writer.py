"""What every format's writer does: prepare the files, write blocks in any order, and finish with the metadata."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from bridge.core.blocks import Block
from bridge.core.box import Box, Shape
from bridge.core.budget import Budget
from bridge.core.tensor import LazyTensor
from bridge.formats.companions import Companions
from bridge.formats.manifest import Manifest
from bridge.storage.store import Location


class ByteRange(NamedTuple):
    """A run of bytes in one of a checkpoint's files."""

    file: str
    offset: int
    length: int


class Receipt(NamedTuple):
    """A block that is written: its share of a checksum, and where it went if the writer chose that on the way."""

    name: str
    box: Box
    crc: int
    place: ByteRange | None = None


class Footprint(NamedTuple):
    """What an output will put at its destination, as far as replacing an older one depends on it."""

    is_folder: bool = True
    items: tuple[str, ...] = ()  # of an Orbax step
    companions: Companions = ()  # the config and tokenizer files that are copied into it
    trainer: str = ""  # the name of the trainer whose folder it is


class Writer:
    """Lays a tree out in a format. Every rank builds an equal one, and any rank may write any block.

    It must store every leaf of the tree, plain values too, or raise a `BridgeError` that names the leaf.

    Attributes:
        tensors: What is to be written, by name. A subclass fills it when it is made.
        shapes: The shape of each tensor's blocks, likewise.
        footprint: What the output puts at its destination.
        shared: Whether several ranks write into its files.
    """

    tensors: dict[str, LazyTensor]
    shapes: dict[str, Shape]
    footprint = Footprint()
    shared = False

    def __init__(self, tree: Any, manifest: Manifest, budget: Budget) -> None:
        self.tree = tree
        self.manifest = manifest
        self.budget = budget
        self.tensors = {}
        self.shapes = {}

    def prepare(self, output: Location) -> None:
        """Create the files and folders that ranks share. Called on one rank."""
        raise NotImplementedError

    def write(self, output: Location, rank: int, block: Block, data: np.ndarray) -> Receipt:
        """Store one block. Called from many threads."""
        raise NotImplementedError

    def finish(self, output: Location, receipts: Mapping[str, list[Receipt]]) -> None:
        """Write the metadata, given each tensor's receipts in the order of its grid. Called on one rank."""
        raise NotImplementedError


def combined_crc(receipts: Iterable[Receipt]) -> int:
    """The checksum of a whole array, from its blocks' shares."""
    crc = 0
    for receipt in receipts:
        crc ^= receipt.crc
    return crc
