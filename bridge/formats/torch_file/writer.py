"""Writes one torch.save zip, with its tensors streamed into place."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge.core.blocks import Block, fewest_runs
from bridge.core.budget import Budget
from bridge.core.tensor import LazyTensor
from bridge.core.tree import flatten
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_names, stored_tensors
from bridge.formats.torch_file.zip_frame import ZipFrame
from bridge.formats.writer import Footprint, Receipt, Writer, combined_crc
from bridge.storage.regions import write_region
from bridge.storage.store import Location


class TorchWriter(Writer):
    """Writes a file that `torch.load` opens. Tied entries share a storage.

    Without `records_tree`, its bridge.json has no second copy of the plain values.
    """

    footprint = Footprint(is_folder=False)

    def __init__(self, tree: Any, manifest: Manifest, budget: Budget, records_tree: bool = True) -> None:
        super().__init__(tree, manifest, budget)
        if records_tree:
            manifest = manifest.describing(tree, stored_names(flatten(tree)))
        self._frame = ZipFrame(tree, manifest)
        first_names: dict[LazyTensor, str] = {}
        for name, tensor in stored_tensors(tree).items():
            first_names.setdefault(tensor, name)
        for number, tensor in enumerate(self._frame.starts):
            name = first_names.get(tensor, f"storage {number}")
            self.tensors[name] = tensor
            self.shapes[name] = fewest_runs(tensor, budget)

    def prepare(self, output: Location) -> None:
        """Create the empty file."""
        output.create()

    def write(self, output: Location, rank: int, block: Block, data: np.ndarray) -> Receipt:
        """Write a block into its storage's place."""
        start = self._frame.starts[block.tensor]
        crc = write_region(output, start, block, data, self.shared)
        return Receipt(block.name, block.box, crc)

    def finish(self, output: Location, receipts: Mapping[str, list[Receipt]]) -> None:
        """Write the zip around the storages."""
        crcs = {tensor: combined_crc(receipts[name]) for name, tensor in self.tensors.items()}
        for offset, data in self._frame.parts(crcs):
            output.write_at([offset], data, self.shared)
