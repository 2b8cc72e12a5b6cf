"""Writes one safetensors file, or a folder of shards that `from_pretrained` opens."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from bridge.core import dtypes
from bridge.core.blocks import Block, fewest_runs
from bridge.core.budget import Budget
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.tree import flatten
from bridge.formats.companions import Companion
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_names
from bridge.formats.safetensors import COPIED, INDEX, METADATA, MOST_HEADER_BYTES
from bridge.formats.writer import (
    ONLY_FILE,
    Content,
    Edition,
    Encoded,
    Footprint,
    Place,
    Receipts,
    Switch,
    Writer,
    combined_crc,
)

SHARD_BYTES = 5 * 10**9
_ALIGNMENT = 64

_Tensors = dict[str, LazyTensor]


class SafetensorsWriter(Writer):
    """Writes one file or, with `sharded`, a folder, which also gets copies of the files in `companions`."""

    def __init__(
        self, tree: Any, manifest: Manifest, budget: Budget, sharded: bool, companions: Sequence[Companion] = ()
    ) -> None:
        entries = flatten(tree)
        names = stored_names(entries, reserved=[METADATA])
        super().__init__(tree, manifest.describing(tree, names), budget)
        self._sharded = sharded
        self.footprint = Footprint(is_folder=sharded, companions=tuple(companions), switch=Switch(INDEX))
        for path, leaf in entries.items():
            if isinstance(leaf, LazyTensor):
                self.tensors[names[path]] = leaf
                self.shapes[names[path]] = fewest_runs(leaf, budget)

        files = _shards(self.tensors) if sharded else {ONLY_FILE: self.tensors}
        self._files = {file: _widest_first(tensors) for file, tensors in files.items()}
        self._places: dict[str, tuple[str, int]] = {}  # each tensor's file, and where it starts there
        self._tables = {file: _table(tensors) for file, tensors in self._files.items()}
        blank = None if sharded else self.manifest.blank_text(self.tensors)
        for file, tensors in self._files.items():
            start = len(self._header(file, blank))
            for name, tensor in tensors.items():
                self._places[name] = file, start
                start += tensor.nbytes

    def place(self, block: Block, edition: Edition) -> Place:
        """In its tensor."""
        file, start = self._places[block.name]
        return Place.in_array(_free_name(file, edition), start, block)

    def encode(self, block: Block, data: np.ndarray) -> Encoded:
        """Its bytes as they are."""
        return Encoded.in_array(block, data)

    def finish(self, receipts: Receipts, edition: Edition) -> Iterator[Content]:
        """The headers and, for a folder, the companions, bridge.json and the index."""
        checksums = {name: [combined_crc(receipts[name])] for name in self.tensors}
        manifest = replace(self.manifest, checksums=checksums)
        inner = None if self._sharded else manifest.dumps()
        for file in self._files:
            yield Content(_free_name(file, edition), self._header(file, inner), 0)
        if not self._sharded:
            return
        copied = {}
        for companion in self.footprint.companions:
            data = companion.open().take()
            copied[companion.name] = zlib_ng.crc32(data)
            yield Content(companion.name, data)
        if copied:
            manifest = replace(manifest, notes={**manifest.notes, COPIED: copied})
        yield Content(Manifest.FILE, manifest.dumps().encode())
        yield Content(INDEX, self._index(edition))

    def _header(self, file: str, manifest: str | None) -> bytes:
        """All that comes before a file's data. A single file has the text of its `manifest` there."""
        metadata = {"format": "pt", **self.manifest.notes.get(METADATA, {})}
        if manifest is not None:
            metadata[Manifest.FILE] = manifest
        members = [_members({METADATA: metadata}), self._tables[file]]
        text = b"{%s}" % b",".join(filter(None, members))
        if len(text) > MOST_HEADER_BYTES:
            raise BridgeError("The values that are not tensors overflow a safetensors header. Exclude the largest.")
        padding = -(8 + len(text)) % _ALIGNMENT
        text += b" " * padding
        return len(text).to_bytes(8, "little") + text

    def _index(self, edition: Edition) -> bytes:
        total_size = sum(tensor.nbytes for tensor in self.tensors.values())
        weight_map = {name: _free_name(self._places[name][0], edition) for name in self.tensors}
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        return json.dumps(index, indent=2).encode()


def _table(tensors: _Tensors) -> bytes:
    """The part of a header that describes the tensors."""
    table = {}
    start = 0
    for name, tensor in tensors.items():
        stop = start + tensor.nbytes
        table[name] = {
            "dtype": dtypes.SAFETENSORS[dtypes.name_of(tensor.dtype)],
            "shape": tensor.shape,
            "data_offsets": (start, stop),
        }
        start = stop
    return _members(table)


def _members(mapping: dict[str, Any]) -> bytes:
    """A JSON object without its braces."""
    return json.dumps(mapping, separators=(",", ":"), check_circular=False).encode()[1:-1]


def _shards(tensors: _Tensors) -> dict[str, _Tensors]:
    """The tensors in order, in files of at most `SHARD_BYTES` unless one alone is larger."""
    shards: list[_Tensors] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if filled and filled + tensor.nbytes > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += tensor.nbytes
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _widest_first(tensors: _Tensors) -> _Tensors:
    """The format forbids gaps, and in this order every tensor is aligned without any."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    return {name: tensors[name] for name in names}


def _free_name(file: str, edition: Edition) -> str:
    """A shard's usual name, unless the checkpoint that is replaced in place has one of that name."""
    return file.replace("model-", f"model-{edition.number}-") if file in edition.taken else file
