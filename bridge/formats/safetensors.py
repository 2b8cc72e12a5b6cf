"""safetensors: one file, or Hugging Face's shards with an index."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge.core import dtypes
from bridge.core.blocks import Block, fewest_runs
from bridge.core.budget import Budget
from bridge.core.errors import BridgeError, Damaged, parsing
from bridge.core.tensor import LazyTensor
from bridge.core.tree import flatten
from bridge.core.values import Refused, entry_or_fault
from bridge.formats.checkpoint import Checkpoint, Outline, Receipt, Writer, combined, read_json
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_names
from bridge.formats.recorded_tree import restore
from bridge.storage.byte_sources import ByteSource, Checked, File, Window
from bridge.storage.regions import write_at, write_region
from bridge.storage.strided import StridedTensor

INDEX = "model.safetensors.index.json"
COPIED = "copied"  # in bridge.json's notes: the checksum of each file that was copied from `like`
SHARD_BYTES = 5 * 10**9
_HEADER_BYTES = 10**8  # the stock reader's limit
_METADATA = "__metadata__"
_WRITERS_OWN = ("format", "DCP_SHARDING_INFO", "DCP_VERSION")  # metadata that says how the file was written
_DTYPES = {code: name for name, code in dtypes.SAFETENSORS.items()}


def _header(file: ByteSource) -> tuple[dict[str, Any], dict[str, str], ByteSource]:
    """The tensors' entries, the metadata, and the data."""
    with parsing(file.name):
        length = int.from_bytes(file.take(0, 8), "little")
        if length > _HEADER_BYTES:
            raise Damaged(file.name, f"it claims a header of {length:,} bytes, above the format's limit of 100 MB")
        header = read_json(Window(file, 8, length))
        return header, dict(header.pop(_METADATA, None) or {}), Window(file, 8 + length, file.size - 8 - length)


class Contents(NamedTuple):
    """What one file holds."""

    name: str
    tensors: dict[str, Any]
    metadata: dict[str, str]


def is_safetensors(file: ByteSource) -> bool:
    return file.take(0, min(file.size, 9))[4:] == b"\0\0\0\0{"


def contents(file: ByteSource, manifest: Manifest) -> Contents:
    """The tensors of a file, checked against the checksums in `manifest`."""
    return _contents(*_header(file), manifest)


def _contents(header: dict[str, Any], metadata: dict[str, str], data: ByteSource, manifest: Manifest) -> Contents:
    tensors: dict[str, Any] = {}
    with parsing(data.name):
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if manifest.tree and name not in manifest.checksums:
                raise manifest.mismatch(f"{name} is new")
            tensors[name] = entry_or_fault(_tensor, data, name, entry, end, manifest)
            end = entry["data_offsets"][1]
        if end < data.size:
            raise Damaged(data.name, f"{data.size - end:,} bytes follow its last tensor")
    return Contents(data.name, {name: tensors[name] for name in header}, metadata)


def _tensor(data: ByteSource, name: str, entry: dict[str, Any], expected_start: int, manifest: Manifest) -> Any:
    start, stop = entry["data_offsets"]
    if stop > data.size:
        raise Damaged(data.name, "it is cut short, so that its last tensors are missing")
    extent: ByteSource = Window(data, start, stop - start)
    if (crc := manifest.checksum(name, 0)) is not None:
        extent = Checked(extent, crc, mismatch=manifest.mismatch)
    if entry["dtype"] not in _DTYPES:
        return Refused(f"has the dtype {entry['dtype']}, which is not supported")
    tensor = StridedTensor(extent, entry["shape"], dtypes.by_name(_DTYPES[entry["dtype"]]))
    if start != expected_start or tensor.nbytes != extent.size:
        raise Damaged(data.name, f"{name} does not fill the space between its neighbours")
    return tensor


def add_aliases(tensors: dict[str, Any], metadata: Mapping[str, Any], where: Path) -> tuple[list[str], list[str]]:
    """Give tied tensors their other names, which `save_model` keeps only as metadata: `{dropped: kept}`.

    Returns:
        The names that were added, and warnings of metadata that may or may not be such a name.
    """
    pairs = {key: kept for key, kept in metadata.items() if isinstance(kept, str) and kept in tensors}
    added, notes = [], []
    for key, kept in pairs.items():
        if key in tensors or key == "format":
            continue
        if "." in key:
            tensors[key] = tensors[kept]
            added.append(key)
        else:
            notes.append(
                f"The metadata of {where} gives {key} as {kept}. It is taken as text, and not as a second name of "
                "that tensor. If the two are tied, add a Tie to the rules."
            )
    return added, notes


def read_file(path: Path) -> Checkpoint:
    header, metadata, data = _header(File(path))
    manifest = _manifest_in(metadata, path)
    found = _contents(header, metadata, data, manifest)
    tree = found.tensors
    stored = {name: tensor for name, tensor in tree.items() if isinstance(tensor, LazyTensor)}
    notes: list[str] = []
    if manifest.tree is None:
        aliases, notes = add_aliases(tree, metadata, path)
        carried = {key: text for key, text in metadata.items() if key not in (*aliases, *_WRITERS_OWN)}
        manifest = Manifest(notes={_METADATA: carried} if carried else {})
    tree = restore(manifest, tree, stored)
    return Checkpoint(path, "safetensors", tree, stored, manifest, frozenset([path.name]), notes=tuple(notes))


def metadata_of(path: Path) -> dict[str, str]:
    return _header(File(path))[1]


def _manifest_in(metadata: dict[str, str], path: Path) -> Manifest:
    if Manifest.FILE in metadata:
        manifest = Manifest.parse(metadata.pop(Manifest.FILE), f"The {Manifest.FILE} in the metadata of {path}")
        if metadata != {"format": "pt", **manifest.notes.get(_METADATA, {})}:
            raise manifest.mismatch("the rest of the metadata has changed")
        return manifest
    if any(Manifest.SIGN.match(str(value)) for value in metadata.values()):
        raise Damaged(path, f"the {Manifest.FILE} in its metadata has lost its name")
    return Manifest()


class SafetensorsWriter(Writer):
    """With `sharded`, a folder, which also gets copies of the files in `companions`."""

    def __init__(
        self, tree: Any, manifest: Manifest, budget: Budget, sharded: bool, companions: Sequence[Path] = ()
    ) -> None:
        entries = flatten(tree)
        names = stored_names(entries, reserved=[_METADATA])
        super().__init__(tree, manifest.describing(tree, names), budget)
        self._sharded = sharded
        self.outline = Outline(sharded, companions=tuple(companions) if sharded else ())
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
        crc = write_region(path / file, start, block, data, self.shared)
        return Receipt(block.name, block.box, crc)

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
            copied = {}
            for companion in self.outline.companions:
                copied[companion.name] = File(shutil.copyfile(companion, path / companion.name)).crc()
            if copied:
                manifest = replace(manifest, notes={**manifest.notes, COPIED: copied})
            (path / Manifest.FILE).write_text(manifest.dumps())
