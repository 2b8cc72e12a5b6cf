"""Opens one safetensors file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from bridge.core import dtypes
from bridge.core.errors import Damaged, parsing
from bridge.core.tensor import LazyTensor
from bridge.core.values import Refused, entry_or_fault
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.folder import read_json
from bridge.formats.manifest import Manifest
from bridge.formats.recorded_tree import restore
from bridge.formats.safetensors import METADATA, MOST_HEADER_BYTES, NAME
from bridge.storage.byte_sources import ByteSource, Checked, Window
from bridge.storage.store import Location
from bridge.storage.strided import StridedTensor

_WRITERS_OWN = ("format", "DCP_SHARDING_INFO", "DCP_VERSION")  # metadata that says how the file was written
_DTYPES = {code: name for name, code in dtypes.SAFETENSORS.items()}


class Header(NamedTuple):
    """A file's header: each tensor's entry, the free text, and the bytes that follow."""

    entries: dict[str, Any]
    metadata: dict[str, str]
    data: ByteSource


class Contents(NamedTuple):
    """What one file holds."""

    name: str
    tensors: dict[str, Any]
    metadata: dict[str, str]


class Aliases(NamedTuple):
    """The second names that tensors were given, and warnings of metadata that may or may not be such a name."""

    names: list[str]
    notes: list[str]


def is_safetensors(file: ByteSource) -> bool:
    """Whether it begins with a length of under 4 GiB, and then a JSON object."""
    return file.head(9)[4:] == b"\0\0\0\0{"


def read_header(file: ByteSource) -> Header:
    """Parse the header, and check nothing but its length."""
    with parsing(file.name):
        length = int.from_bytes(file.take(0, 8), "little")
        if length > MOST_HEADER_BYTES:
            raise Damaged(file.name, f"it claims a header of {length:,} bytes, above the format's limit of 100 MB")
        entries = read_json(Window(file, 8, length))
        metadata = dict(entries.pop(METADATA, None) or {})
        data_start = 8 + length
        return Header(entries, metadata, Window(file, data_start, file.size - data_start))


def contents(file: ByteSource, manifest: Manifest) -> Contents:
    """The tensors of a file, checked against the checksums in `manifest`."""
    header = read_header(file)
    return Contents(file.name, _tensors(header, manifest), header.metadata)


def read(file: Location, header: Header) -> Checkpoint:
    """The checkpoint that is this one file."""
    manifest = _pop_manifest(header.metadata, file)
    tree = _tensors(header, manifest)
    stored = readable_tensors(tree)
    notes: list[str] = []
    if manifest.tree is None:
        aliases, notes = add_aliases(tree, header.metadata, file)
        left_out = {*aliases, *_WRITERS_OWN}
        carried = {key: text for key, text in header.metadata.items() if key not in left_out}
        manifest = Manifest(notes={METADATA: carried} if carried else {})
    tree = restore(manifest, tree, stored)
    return Checkpoint(file, NAME, tree, stored, manifest, files=frozenset([file.name]), notes=tuple(notes))


def readable_tensors(entries: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """The entries that are neither refused nor faulty."""
    return {name: tensor for name, tensor in entries.items() if isinstance(tensor, LazyTensor)}


def add_aliases(tensors: dict[str, Any], metadata: Mapping[str, Any], where: Location) -> Aliases:
    """Give tied tensors their other names, which `save_model` keeps only as metadata: `{dropped: kept}`."""
    pairs = {key: kept for key, kept in metadata.items() if isinstance(kept, str) and kept in tensors}
    aliases = Aliases(names=[], notes=[])
    for key, kept in pairs.items():
        if key in tensors or key == "format":
            continue
        if "." in key:
            tensors[key] = tensors[kept]
            aliases.names.append(key)
        else:
            aliases.notes.append(
                f"The metadata of {where} gives {key} as {kept}. It is taken as text, and not as a second name of "
                "that tensor. If the two are tied, add a Tie to the rules."
            )
    return aliases


def _tensors(header: Header, manifest: Manifest) -> dict[str, Any]:
    """Each tensor, or why it cannot be read, in the header's order."""
    entries, _, data = header
    tensors = dict.fromkeys(entries)
    with parsing(data.name):
        end = 0
        for name in sorted(entries, key=lambda name: entries[name]["data_offsets"]):
            if manifest.tree and name not in manifest.checksums:
                raise manifest.mismatch(f"{name} is new")
            tensors[name] = entry_or_fault(_tensor, data, name, entries[name], end, manifest)
            end = entries[name]["data_offsets"][1]
        if end < data.size:
            raise Damaged(data.name, f"{data.size - end:,} bytes follow its last tensor")
    return tensors


def _tensor(
    data: ByteSource, name: str, entry: dict[str, Any], expected_start: int, manifest: Manifest
) -> LazyTensor | Refused:
    start, stop = entry["data_offsets"]
    if stop > data.size:
        raise Damaged(data.name, "it is cut short, so that its last tensors are missing")
    own_bytes: ByteSource = Window(data, start, stop - start)
    crc = manifest.checksum(name, 0)
    if crc is not None:
        own_bytes = Checked(own_bytes, crc, mismatch=manifest.mismatch)
    if entry["dtype"] not in _DTYPES:
        return Refused(f"has the dtype {entry['dtype']}, which is not supported")
    dtype = dtypes.by_name(_DTYPES[entry["dtype"]])
    tensor = StridedTensor(own_bytes, entry["shape"], dtype)
    if start != expected_start or tensor.nbytes != own_bytes.size:
        raise Damaged(data.name, f"{name} does not fill the space between its neighbours")
    return tensor


def _pop_manifest(metadata: dict[str, str], file: Location) -> Manifest:
    """Take the bridge.json out of a single file's metadata."""
    if Manifest.FILE in metadata:
        manifest = Manifest.parse_inside(metadata.pop(Manifest.FILE), file)
        if metadata != {"format": "pt", **manifest.notes.get(METADATA, {})}:
            raise manifest.mismatch("the rest of the metadata has changed")
        return manifest
    if any(Manifest.SIGN.match(str(value)) for value in metadata.values()):
        raise Damaged(file, f"the {Manifest.FILE} in its metadata has lost its name")
    return Manifest()
