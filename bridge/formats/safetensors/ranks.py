"""safetensors as torch's HuggingFaceStorageWriter leaves them: whole tensors, or each rank's shards with offsets."""

import json
import re
from collections.abc import Sequence
from typing import Any

from bridge.core.box import Box, Shape
from bridge.core.errors import BridgeError, Unfinished, parsing
from bridge.core.tensor import Assembled, LazyTensor
from bridge.core.text import counted, listed
from bridge.core.values import Refused, refusal_in
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.folder import CheckpointFolder
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_tensors
from bridge.formats.rank_copies import agreed
from bridge.formats.safetensors import NAME
from bridge.formats.safetensors.reader import Contents, contents
from bridge.storage.several import read_each
from bridge.storage.store import Location

OFFSETS = "DCP_SHARDING_INFO"
_RANK_FILE = re.compile(r"shard-(?P<rank>\d+)-model-(?P<number>\d+)-of-(?P<count>\d+)\.safetensors")


def is_rank_file(name: str) -> bool:
    """Whether a file is named as one that a single rank wrote."""
    return bool(_RANK_FILE.fullmatch(name))


def check_whole_file(file: Location, metadata: dict[str, str]) -> None:
    """Raise if a file that is read by itself holds only parts of its tensors."""
    starts = chunk_starts(metadata, file)
    if starts and (is_rank_file(file.name) or _any_is_offset(starts)):
        raise BridgeError(f"{file} holds one rank's shards. Name the folder that holds every rank's file.")


def check_whole(index: Location, files: Sequence[Contents], total_size: object) -> None:
    """Raise if the files of an index hold only parts of their tensors.

    Without `save_distributed`, the ranks write over each other's files, and only the index's total shows it.
    """
    tensors = [tensor for file in files for tensor in file.tensors.values()]
    is_offset = any(_any_is_offset(chunk_starts(file.metadata, file.name)) for file in files)
    is_short = False
    if isinstance(total_size, int) and not refusal_in(tensors):
        is_short = sum(tensor.nbytes for tensor in tensors) < total_size
    if is_offset or is_short:
        raise BridgeError(
            f"The files of {index} hold only one rank's shards. Save it again with save_distributed=True, or as DCP."
        )


def read(location: Location, names: Sequence[str]) -> Checkpoint:
    """Put each tensor together from the ranks' files."""
    notes = _check_names(location, names)
    folder = CheckpointFolder(location)
    shards: dict[str, list[tuple[Shape, Any]]] = {}
    for file in read_each(location, names, lambda name: contents(folder[name], Manifest())).values():
        starts = chunk_starts(file.metadata, file.name)
        with parsing(file.name):
            for key, tensor in file.tensors.items():
                shards.setdefault(key, []).append((starts[key], tensor))
    with parsing(location):
        tree = {key: _assembled(key, parts) for key, parts in shards.items()}
    return Checkpoint(location, NAME, tree, stored_tensors(tree), files=folder.used, notes=notes)


def _check_names(location: Location, names: Sequence[str]) -> tuple[str, ...]:
    """Raise unless the files can be all those of one save. Returns warnings of what their names leave open."""
    matches = list(filter(None, map(_RANK_FILE.fullmatch, names)))
    by_count = {int(match["count"]): match[0] for match in matches}
    if len(by_count) > 1:
        raise BridgeError(
            f"{location} holds the files of several saves, such as {listed(list(by_count.values()))}. Remove those of "
            "the older ones."
        )
    present = {(int(match["rank"]), int(match["number"])) for match in matches}
    ranks = {rank for rank, _ in present}
    missing = set(range(1, len(ranks) + 1)) - ranks
    if missing:
        raise Unfinished(location, f"the files of shard-{min(missing):05} are missing")

    notes = [
        f"{location} holds the shards of {counted(len(ranks), 'rank')}, and records neither how many ranks saved nor "
        "the whole shapes. If the last ranks' files are lost, the tensors are cut short: check the number."
    ]
    (count,) = by_count
    expected = ((rank, number) for rank in sorted(ranks) for number in range(1, count + 1))
    absent = next((pair for pair in expected if pair not in present), None)
    if absent:
        rank, number = absent
        notes.append(
            f"{location} has {len(present):,} of {len(ranks) * count:,} possible files, and no "
            f"shard-{rank:05}-model-{number:05}-of-{count:05}.safetensors. A rank writes no file that it has nothing "
            "for. But if one is lost, tensors are missing or cut short: check them against the model."
        )
    return tuple(notes)


def chunk_starts(metadata: dict[str, str], where: object) -> dict[str, Shape]:
    """Where each of a file's tensors starts in the whole one."""
    with parsing(where):
        records = json.loads(metadata.get(OFFSETS, "{}"))
        return {key: tuple(record["saved_offsets"]) for key, record in records.items()}


def _any_is_offset(starts: dict[str, Shape]) -> bool:
    return any(any(start) for start in starts.values())


def _assembled(key: str, parts: Sequence[tuple[Shape, Any]]) -> LazyTensor | Refused:
    tensors = [tensor for _, tensor in parts]
    refused = refusal_in(tensors)
    if refused:
        return refused
    if len({(tensor.dtype, len(tensor.shape)) for tensor in tensors}) > 1:
        return Refused("has different dtypes or axes on different ranks")
    if any(len(start) != len(tensor.shape) for start, tensor in parts):
        return Refused("has saved_offsets that do not fit its axes")
    copies: dict[Box, list[LazyTensor]] = {}
    for start, tensor in parts:
        copies.setdefault(Box.at(start, tensor.shape), []).append(tensor)
    stops = [box.stop for box in copies]
    shape = tuple(max(along_axis) for along_axis in zip(*stops, strict=True))
    pieces = [agreed(key, replicas) for replicas in copies.values()]
    chunked = Assembled(shape, pieces[0].dtype, list(copies), pieces)
    fault = chunked.fault()
    if fault:
        return Refused(f"lacks some rank's file: its shards {fault}")
    chunked.sharding = chunked.describe("shard")
    return chunked
