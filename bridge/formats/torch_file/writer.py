"""Writes one torch.save zip, with its tensors streamed into place."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bridge.core.blocks import Block, fewest_runs
from bridge.core.budget import Budget
from bridge.core.tree import flatten
from bridge.formats.checkpoint import Outline, Receipt, Writer, combined
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_names, stored_tensors
from bridge.formats.torch_file.archive import Layout
from bridge.storage.regions import write_at, write_region


class TorchWriter(Writer):
    outline = Outline(is_folder=False)

    def __init__(self, tree: Any, manifest: Manifest, budget: Budget) -> None:
        super().__init__(tree, manifest, budget)
        self._layout = Layout(tree, manifest.describing(tree, stored_names(flatten(tree))))
        names = {tensor: name for name, tensor in reversed(stored_tensors(tree).items())}
        for number, tensor in enumerate(self._layout.starts):
            name = names.get(tensor, f"storage {number}")
            self.tensors[name] = tensor
            self.shapes[name] = fewest_runs(tensor, budget)

    def prepare(self, path: Path) -> None:
        path.touch()

    def write(self, path: Path, rank: int, block: Block, data: np.ndarray) -> Receipt:
        crc = write_region(path, self._layout.starts[block.tensor], block, data, self.shared)
        return Receipt(block.name, block.box, crc)

    def finish(self, path: Path, receipts: Mapping[str, list[Receipt]]) -> None:
        crcs = {tensor: combined(receipts[name]) for name, tensor in self.tensors.items()}
        for offset, data in self._layout.frame(crcs):
            write_at(path, [offset], data, self.shared)
