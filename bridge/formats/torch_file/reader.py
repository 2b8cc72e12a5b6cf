"""Opens a torch.save file, Hugging Face `.bin` shards, or a folder with one file for each rank."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bridge.core.box import Box
from bridge.core.errors import BridgeError, InvalidValue, parsing
from bridge.core.extents import Extent, File
from bridge.core.placements import holding, is_nested
from bridge.core.tensor import LazyTensor, Mosaic
from bridge.core.tree import dotted, flatten, nest, walk
from bridge.core.values import Refused
from bridge.core.views import Sliced
from bridge.formats import hub
from bridge.formats.checkpoint import Checkpoint, Folder
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_tensors
from bridge.formats.pickles.objects import Shards
from bridge.formats.replicas import agreed
from bridge.formats.torch_file import archive

SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def read_file(path: Path) -> Checkpoint:
    tree, manifest = archive.read(File(path))
    return _checkpoint(path, _merged([tree], path), manifest)


def read_shards(index: Path) -> Checkpoint:
    def tensors(file: Extent) -> Any:
        return archive.read(file)[0]

    return _checkpoint(index.parent, hub.read_index(Folder(index.parent), index.name, tensors), Manifest())


def read_ranks(path: Path, files: Sequence[Path]) -> Checkpoint:
    """Files whose names differ only in their numbers are one tree. Several such families become top-level keys."""
    families: dict[str, list[Any]] = {}
    for file in sorted(files, key=lambda file: [int(number) for number in re.findall(r"[0-9]+", file.name)]):
        family = re.sub(r"[-_.]?(world_size|rank|shard)?[-_.]?[0-9]+", "", file.stem)
        families.setdefault(family, []).append(archive.read(File(file))[0])
    if not any(isinstance(leaf, Shards) for leaf in flatten(families).values()):
        names = ", ".join(file.name for file in files[:3])
        raise BridgeError(f"{path} holds several files ({names}) that are not shards of one state. Name one of them.")
    trees = {family: _merged(ranks, path) for family, ranks in families.items()}
    return _checkpoint(path, trees if len(trees) > 1 else next(iter(trees.values())), Manifest())


def _checkpoint(path: Path, tree: Any, manifest: Manifest) -> Checkpoint:
    stored = stored_tensors(tree)
    return Checkpoint(path, "torch", manifest.restore(tree, stored), stored, manifest)


def _merged(trees: Sequence[Any], where: Path) -> Any:
    ranks = [flatten(tree) for tree in trees]
    ties: dict[tuple, Any] = {}

    def merge(path: tuple, _: object = None) -> Any:
        copies = [rank[path] for rank in ranks if path in rank]
        if not all(isinstance(copy, Shards) for copy in copies):
            return agreed(dotted(path), copies)
        key = (copies[0].shape, *(tensor for copy in copies for tensor in copy.tensors))
        if key not in ties:
            with parsing(where):
                ties[key] = _assembled(dotted(path), copies)
        return ties[key]

    if all(rank.keys() == ranks[0].keys() for rank in ranks):
        return walk(merge, trees[0])
    return nest({path: merge(path) for rank in ranks for path in rank})


def _assembled(name: str, ranks: Sequence[Shards]) -> LazyTensor | Refused:
    first = ranks[0]
    if any((rank.shape, rank.dtype, rank.cuts) != (first.shape, first.dtype, first.cuts) for rank in ranks):
        return Refused("has different shapes, dtypes or placements on different ranks")
    shards = [(at, tensor) for rank in ranks for at, tensor in zip(rank.starts, rank.tensors, strict=True)]
    copies: dict[Box, list[LazyTensor]] = {}
    if first.cuts is None:
        for at, tensor in shards:
            copies.setdefault(Box.at(at, tensor.shape), []).append(tensor)
    elif shards:
        # How a mesh pickles its shape changes between releases, but the ranks' coordinates tell it as well.
        mesh = tuple(max(column) + 1 for column in zip(*(at for at, _ in shards), strict=True))
        try:
            nested = is_nested(first.shape, mesh, first.cuts, {at: tensor.shape for at, tensor in shards})
        except InvalidValue as error:
            return Refused(f"lacks some rank's file: {error}. Give the folder that holds them all")
        for at, tensor in shards:
            for local, whole in holding(first.shape, mesh, first.cuts, at, nested).boxes:
                copies.setdefault(whole, []).append(Sliced(tensor, local))
    boxes = [box for box in copies if box.size]
    pieces = [agreed(name, copies[box]) for box in boxes]
    starts, sizes = [box.start for box in boxes], [box.shape for box in boxes]
    mosaic = Mosaic(first.shape, first.dtype, starts, sizes, pieces.__getitem__)
    if fault := mosaic.fault():
        return Refused(f"lacks some rank's file: its shards {fault}. Give the folder that holds them all")
    mosaic.sharding = mosaic.describe("shard")
    return mosaic
