"""safetensors as torch's HuggingFaceStorageWriter leaves them: whole tensors, or each rank's shards with offsets."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bridge.core.box import Box
from bridge.core.errors import BridgeError, Unfinished, parsing
from bridge.core.tensor import ChunkedTensor, LazyTensor
from bridge.core.text import counted
from bridge.core.values import Refused, refusal_in
from bridge.formats import safetensors
from bridge.formats.checkpoint import Checkpoint, Folder
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_tensors
from bridge.formats.rank_copies import agreed

OFFSETS = "DCP_SHARDING_INFO"
_NAME = re.compile(r"shard-(\d+)-model-\d+-of-\d+\.safetensors")


def is_rank_file(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def _offsets(metadata: dict[str, str], where: object) -> dict[str, tuple[int, ...]]:
    with parsing(where):
        return {key: tuple(info["saved_offsets"]) for key, info in json.loads(metadata.get(OFFSETS, "{}")).items()}


def read_file(path: Path) -> Checkpoint:
    """Open one safetensors file, unless it holds only parts of its tensors."""
    offsets = _offsets(safetensors.metadata_of(path), path)
    if offsets and (is_rank_file(path.name) or any(map(any, offsets.values()))):
        raise BridgeError(f"{path} holds one rank's shards. Name the folder that holds every rank's file.")
    return safetensors.read_file(path)


def check_whole(index: Path, files: Sequence[safetensors.Contents], total_size: Any) -> None:
    """Without `save_distributed`, the ranks write over each other's files, and only the index's total shows it."""
    tensors = [tensor for file in files for tensor in file.tensors.values()]
    is_offset = any(any(start) for file in files for start in _offsets(file.metadata, file.name).values())
    is_short = not refusal_in(tensors) and isinstance(total_size, int) and sum(t.nbytes for t in tensors) < total_size
    if is_offset or is_short:
        raise BridgeError(
            f"The files of {index} hold only one rank's shards. Save it again with save_distributed=True, or as DCP."
        )


def read_ranks(path: Path, names: Sequence[str]) -> Checkpoint:
    """Put each tensor together from the ranks' files."""
    ranks = {int(name.split("-")[1]) for name in names}
    if missing := set(range(1, len(ranks) + 1)) - ranks:
        raise Unfinished(path, f"the files of shard-{min(missing):05} are missing")
    folder = Folder(path)
    shards: dict[str, list[tuple[tuple[int, ...], Any]]] = {}
    for name in names:
        file = safetensors.contents(folder[name], Manifest())
        offsets = _offsets(file.metadata, file.name)
        with parsing(file.name):
            for key, tensor in file.tensors.items():
                shards.setdefault(key, []).append((offsets[key], tensor))
    with parsing(path):
        tree = {key: _assembled(key, parts) for key, parts in shards.items()}
    note = (
        f"{path} holds the shards of {counted(len(ranks), 'rank')}, and records neither how many ranks saved nor the "
        "whole shapes. If the last ranks' files are lost, the tensors are cut short: check the number."
    )
    return Checkpoint(path, "safetensors", tree, stored_tensors(tree), files=folder.used, notes=(note,))


def _assembled(key: str, parts: Sequence[tuple[tuple[int, ...], Any]]) -> LazyTensor | Refused:
    if refused := refusal_in([tensor for _, tensor in parts]):
        return refused
    if len({(tensor.dtype, len(tensor.shape)) for _, tensor in parts}) > 1:
        return Refused("has different dtypes or axes on different ranks")
    copies: dict[Box, list[LazyTensor]] = {}
    for start, tensor in parts:
        copies.setdefault(Box.at(start, tensor.shape), []).append(tensor)
    shape = tuple(map(max, zip(*(box.stop for box in copies), strict=True)))
    pieces = [agreed(key, tensors) for tensors in copies.values()]
    starts = [box.start for box in copies]
    chunked = ChunkedTensor(shape, pieces[0].dtype, starts, [box.shape for box in copies], pieces.__getitem__)
    if fault := chunked.fault():
        return Refused(f"lacks some rank's file: its shards {fault}")
    chunked.sharding = chunked.describe("shard")
    return chunked
