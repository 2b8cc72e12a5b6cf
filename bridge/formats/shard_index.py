"""Weights in several safetensors or torch.save files, with a JSON index that says which file holds each."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bridge.core.errors import BridgeError, Damaged, NotACheckpoint, parsing
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines, listed
from bridge.core.values import Faulty, entry_or_fault
from bridge.formats import safetensors, safetensors_ranks
from bridge.formats.checkpoint import Checkpoint, Folder, read_json
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_tensors
from bridge.formats.recorded_tree import restore
from bridge.formats.torch_file import archive
from bridge.storage.byte_sources import ByteSource, File

_NAME = re.compile(r".*\.index(\.[\w-]+)?\.json")  # a variant, such as fp16, may follow "index"


def is_index(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def shard_names(index: Path) -> list[str]:
    """The files that an index names."""
    return list(dict.fromkeys(_weight_map(read_json(File(index)), index).values()))


def read(index: Path) -> Checkpoint:
    """Open the shards of an index. An entry whose shard is missing or damaged is faulty."""
    folder = Folder(index.parent)
    manifest = folder.manifest() if index.name == safetensors.INDEX else Manifest()
    with parsing(index):
        document = read_json(folder[index.name])
        weight_map = _weight_map(document, index)
        shards = {name: entry_or_fault(_shard, folder, name, manifest) for name in dict.fromkeys(weight_map.values())}
        tree, notes = _joined(index, weight_map, shards)
        metadata = dict(document.get("metadata") or {})

    readable = [shard for shard in shards.values() if isinstance(shard, safetensors.Contents)]
    if any(safetensors_ranks.OFFSETS in shard.metadata for shard in readable):
        safetensors_ranks.check_whole(index, readable, metadata.get("total_size"))
    if manifest.tree is None:
        for shard in readable:
            metadata |= shard.metadata
        notes += safetensors.add_aliases(tree, metadata, index)[1]
    is_torch = any(isinstance(shard, Mapping) for shard in shards.values()) or ".bin." in index.name
    if is_torch:
        stored = stored_tensors(tree)
    else:
        stored = {name: tensor for name, tensor in tree.items() if isinstance(tensor, LazyTensor)}
    format = "torch" if is_torch and not readable else "safetensors"
    checkpoint = Checkpoint(index.parent, format, restore(manifest, tree, stored), stored, manifest)
    return replace(checkpoint, files=folder.used, notes=tuple(notes))


def _weight_map(document: Any, index: Path) -> dict[str, str]:
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise NotACheckpoint(f"{index} has no weight_map, so it is not an index of shards. Name a checkpoint.")
    return weight_map


def _shard(folder: Folder, name: str, manifest: Manifest) -> safetensors.Contents | Mapping[str, Any]:
    file: ByteSource = folder[name]
    if not archive.is_archive(file):
        return safetensors.contents(file, manifest)
    entries = archive.read(file)[0]
    if not isinstance(entries, Mapping):
        raise BridgeError(f"{file.name} holds no state dict, so it cannot be a shard. Correct the index.")
    return entries


def _joined(index: Path, weight_map: Mapping[str, str], shards: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The entries of all the shards, and a warning of those that are there twice."""
    tree: dict[str, Any] = {}
    holders: dict[str, list[str]] = {}
    for name, shard in shards.items():
        if isinstance(shard, Faulty):
            continue
        for key, value in (shard.tensors if isinstance(shard, safetensors.Contents) else shard).items():
            holders.setdefault(key, []).append(name)
            if key not in tree or weight_map.get(key) == name:
                tree[key] = value
    for key, name in weight_map.items():
        if isinstance(shards[name], Faulty):
            tree[key] = shards[name]
        elif key not in tree:
            tree[key] = Faulty.of(Damaged(index.parent, f"{index.name} puts {key} in {name}, which lacks it"))

    repeated = []
    for key, names in holders.items():
        if len(names) > 1 and weight_map.get(key) in names:
            others = [name for name in names if name != weight_map[key]]
            repeated.append(f"{key} in {listed(others)}")
        elif len(names) > 1:
            tree[key] = Faulty.of(BridgeError(f"{key} is in {listed(names)}. Say in {index.name} which holds it."))
    if not repeated:
        return tree, []
    return tree, [
        f"These second copies are not read, since {index.name} names others: {'; '.join(folded_lines(repeated))}."
    ]
