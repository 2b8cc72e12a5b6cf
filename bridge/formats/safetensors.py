"""safetensors: one file, or Hugging Face's shards with an index."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.errors import BridgeError, Damaged, Unfinished, parsing
from bridge.core.executor import Block, Budget, fewest_runs
from bridge.core.extents import Checked, Extent, File, Window
from bridge.core.stored import Stored
from bridge.core.tensor import LazyTensor
from bridge.core.tree import flatten
from bridge.core.values import Refused
from bridge.formats import hub
from bridge.formats.checkpoint import Checkpoint, Folder, Receipt, Writer, combined, read_json
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_names
from bridge.formats.slabs import write_at, write_slab

INDEX = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9
_HEADER_BYTES = 10**8  # the stock reader's limit
_METADATA = "__metadata__"
_DTYPES = {code: name for name, code in dtypes.SAFETENSORS.items()}


def _header(file: Extent) -> tuple[dict[str, Any], dict[str, str], Extent]:
    """The tensors' entries, the metadata, and the data."""
    with parsing(file.name):
        length = int.from_bytes(file.take(0, 8), "little")
        if length > _HEADER_BYTES:
            raise Damaged(file.name, f"it claims a header of {length:,} bytes, above the format's limit of 100 MB")
        header = read_json(Window(file, 8, length))
        return header, dict(header.pop(_METADATA, None) or {}), Window(file, 8 + length, file.size - 8 - length)


def _tensors(file: Extent, manifest: Manifest) -> dict[str, Any]:
    header, metadata, data = _header(file)
    if "DCP_SHARDING_INFO" in metadata:
        raise BridgeError(f"{file.name} holds one rank's shards. Save it with enable_consolidation=True, or as DCP.")
    tensors: dict[str, Any] = {}
    with parsing(file.name):
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = entry["data_offsets"]
            extent: Extent = Window(data, start, stop - start)
            if (crc := manifest.checksum(name, 0)) is not None:
                extent = Checked(extent, crc)
            elif manifest.tree:
                raise manifest.mismatch(f"{name} is new")
            if entry["dtype"] not in _DTYPES:
                tensors[name] = Refused(f"has the dtype {entry['dtype']}, which is not supported")
            else:
                tensors[name] = Stored(extent, entry["shape"], dtypes.by_name(_DTYPES[entry["dtype"]]))
            if start != end or getattr(tensors[name], "nbytes", extent.size) != extent.size:
                raise Damaged(file.name, f"{name} does not fill the space between its neighbours")
            end = stop
        if end != data.size:
            raise Damaged(file.name, f"{data.size - end:,} bytes follow its last tensor")
    return {name: tensors[name] for name in header}


def _checkpoint(path: Path, tree: dict[str, Any], manifest: Manifest) -> Checkpoint:
    stored = {name: tensor for name, tensor in tree.items() if isinstance(tensor, LazyTensor)}
    return Checkpoint(path, "safetensors", manifest.restore(tree, stored), stored, manifest)


def read_file(path: Path) -> Checkpoint:
    file = File(path)
    metadata = _header(file)[1]
    if Manifest.FILE in metadata:
        manifest = Manifest.parse(metadata.pop(Manifest.FILE), f"The {Manifest.FILE} in the metadata of {path}")
        if metadata != {"format": "pt", **manifest.notes.get(_METADATA, {})}:
            raise manifest.mismatch("the rest of the metadata has changed")
    elif any(Manifest.SIGN.match(str(value)) for value in metadata.values()):
        raise Damaged(path, f"the {Manifest.FILE} in its metadata has lost its name")
    else:
        metadata.pop("format", None)
        manifest = Manifest(notes={_METADATA: metadata} if metadata else {})
    return _checkpoint(path, _tensors(file, manifest), manifest)


def read_shards(index: Path) -> Checkpoint:
    folder = Folder(index.parent)
    manifest = folder.manifest()
    return _checkpoint(index.parent, hub.read_index(folder, index.name, lambda f: _tensors(f, manifest)), manifest)


def read_unindexed(path: Path, files: Sequence[Path]) -> Checkpoint:
    if any(re.search(r"-\d+-of-(?!0*1\.)\d+\.", file.name) for file in files):
        raise Unfinished(path, f"it holds numbered shards, and no {INDEX}")
    if len(files) > 1:
        raise BridgeError(f"{path} holds {files[0].name}, {files[1].name} and no index. Name one of them.")
    return read_file(files[0])


class SafetensorsWriter(Writer):
    """With `sharded`, a folder, which also gets copies of the files in `companions`."""

    def __init__(
        self, tree: Any, manifest: Manifest, budget: Budget, sharded: bool, companions: Sequence[Path] = ()
    ) -> None:
        entries = flatten(tree)
        names = stored_names(entries, reserved=[_METADATA])
        super().__init__(tree, manifest.describing(tree, names), budget)
        self._sharded, self._companions = sharded, companions
        shards: list[dict[str, LazyTensor]] = [{}]
        filled = 0
        for path, tensor in entries.items():
            if isinstance(tensor, LazyTensor):
                if sharded and filled and filled + tensor.nbytes > SHARD_BYTES:
                    shards.append({})
                    filled = 0
                filled += tensor.nbytes
                self.tensors[names[path]] = shards[-1][names[path]] = tensor
                self.shapes[names[path]] = fewest_runs(tensor, budget)

        # The widest dtypes go first, so that every tensor is aligned with no gaps, which the format forbids.
        self._files = {
            f"model-{number:05}-of-{len(shards):05}.safetensors" if sharded else "": dict(
                sorted(shard.items(), key=lambda item: -item[1].dtype.itemsize)
            )
            for number, shard in enumerate(shards, 1)
        }
        self._places: dict[str, tuple[str, int]] = {}
        for file, shard in self._files.items():
            at = len(self._header(shard, replace(self.manifest, checksums={name: [0] for name in self.tensors})))
            for name, tensor in shard.items():
                self._places[name] = file, at
                at += tensor.nbytes

    def _header(self, shard: Mapping[str, LazyTensor], manifest: Manifest) -> bytes:
        metadata = {"format": "pt", **manifest.notes.get(_METADATA, {})}
        header: dict[str, Any] = {_METADATA: metadata | ({} if self._sharded else {Manifest.FILE: manifest.dumps()})}
        at = 0
        for name, tensor in shard.items():
            span = [at, at := at + tensor.nbytes]
            header[name] = {
                "dtype": dtypes.SAFETENSORS[dtypes.name_of(tensor.dtype)],
                "shape": tensor.shape,
                "data_offsets": span,
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        if len(text) > _HEADER_BYTES:
            raise BridgeError("The values that are not tensors overflow a safetensors header. Exclude the largest.")
        text += b" " * (-(len(text) + 8) % 64)
        return len(text).to_bytes(8, "little") + text

    def prepare(self, path: Path) -> None:
        if self._sharded:
            path.mkdir()
        for file in self._files:
            (path / file).touch()

    def write(self, path: Path, rank: int, block: Block, data: np.ndarray) -> Receipt:
        file, start = self._places[block.name]
        return write_slab(path / file, start, block, data, self.shared)

    def finish(self, path: Path, receipts: Mapping[str, list[Receipt]]) -> None:
        manifest = replace(self.manifest, checksums={name: [combined(receipts[name])] for name in self.tensors})
        for file, shard in self._files.items():
            write_at(path / file, [0], self._header(shard, manifest), self.shared)
        if self._sharded:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in self.tensors.values())},
                "weight_map": {name: self._places[name][0] for name in self.tensors},
            }
            (path / INDEX).write_text(json.dumps(index, indent=2))
            (path / Manifest.FILE).write_text(manifest.dumps())
            for companion in self._companions:
                shutil.copyfile(companion, path / companion.name)
