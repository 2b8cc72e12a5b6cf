"""Writes a trainer's folder, whose files are each in a format of their own."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from bridge.core.blocks import Block
from bridge.core.budget import Budget
from bridge.core.errors import BridgeError
from bridge.formats.companions import Companion
from bridge.formats.dcp.writer import DcpWriter
from bridge.formats.manifest import Manifest
from bridge.formats.torch_file.writer import TorchWriter
from bridge.formats.writer import Footprint, Receipt, Writer
from bridge.storage.store import Location

# A small file's content, or what makes the writer of a file or a folder.
Part = bytes | Callable[[Manifest, Budget], Writer]


def torch_part(tree: Any) -> Part:
    """A torch.save file of `tree`."""
    return partial(TorchWriter, tree, records_tree=False)


def dcp_part(tree: Any) -> Part:
    """A DCP folder of `tree`."""
    return partial(DcpWriter, tree)


class PartsWriter(Writer):
    """Writes `parts` by their relative names, and copies of the `companions` that are not among them.

    The part named "" is the output itself: its only file, or the folder that the other parts are put in.
    """

    def __init__(
        self,
        tree: Any,
        manifest: Manifest,
        budget: Budget,
        parts: Mapping[str, Part],
        trainer: str,
        companions: Sequence[Companion] = (),
    ) -> None:
        super().__init__(tree, manifest, budget)
        self._contents: dict[str, bytes] = {}
        self._writers: dict[str, Writer] = {}
        for name, part in parts.items():
            _check_stays_inside(name)
            if isinstance(part, bytes):
                self._contents[name] = part
            else:
                self._writers[name] = part(manifest, budget)

        self._owners: dict[str, tuple[str, str]] = {}  # each tensor's part, and its name there
        for name, writer in self._writers.items():
            for inner, tensor in writer.tensors.items():
                label = f"{inner} in {name}" if name else inner
                self._owners[label] = name, inner
                self.tensors[label] = tensor
                self.shapes[label] = writer.shapes[inner]

        root = self._writers.get("")
        is_folder = root is None or root.footprint.is_folder
        copied = tuple(file for file in companions if is_folder and file.name not in parts)
        self.footprint = Footprint(is_folder=is_folder, companions=copied, trainer=trainer)

    def prepare(self, output: Location) -> None:
        """Create the folders, and have each part create its files."""
        if "" in self._writers:
            self._writers[""].prepare(output)
        else:
            output.make_folder()
        names = [*self._contents, *self._writers]
        folders = {str(parent) for name in names for parent in PurePosixPath(name).parents[:-1]}
        for name in sorted((folders | self._writers.keys()) - {""}):  # a part may be the folder of others
            if name in self._writers:
                self._writers[name].prepare(output / name)
            else:
                (output / name).make_folder()

    def write(self, output: Location, rank: int, block: Block, data: np.ndarray) -> Receipt:
        """Hand a block to its part."""
        name, inner = self._owners[block.name]
        receipt = self._writer(name).write(output / name, rank, block._replace(name=inner), data)
        return receipt._replace(name=block.name)

    def finish(self, output: Location, receipts: Mapping[str, list[Receipt]]) -> None:
        """Have each part write its metadata, and then write the small files, in their order."""
        by_part: dict[str, dict[str, list[Receipt]]] = {name: {} for name in self._writers}
        for label, (name, inner) in self._owners.items():
            by_part[name][inner] = [receipt._replace(name=inner) for receipt in receipts[label]]
        for name in self._writers:
            self._writer(name).finish(output / name, by_part[name])
        for file in self.footprint.companions:
            (output / file.name).put(file.open().take())
        for name, content in self._contents.items():
            (output / name).put(content)

    def _writer(self, name: str) -> Writer:
        writer = self._writers[name]
        writer.shared = self.shared
        return writer


def _check_stays_inside(name: str) -> None:
    """A part may be named after a parameter, whose name comes from the user's file."""
    if name and ("\0" in name or any(step in ("", ".", "..") for step in name.split("/"))):
        raise BridgeError(f"The trainer would keep a part of this state at {name!r}, which is no name in its folder.")
