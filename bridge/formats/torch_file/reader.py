"""Opens a torch.save file, or a folder with one file for each rank."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bridge.core.box import Box
from bridge.core.errors import BridgeError, InvalidValue, parsing
from bridge.core.sharding import MeshSpec, Sharding
from bridge.core.tensor import ChunkedTensor, LazyTensor
from bridge.core.tree import dotted, flatten, nest, walk
from bridge.core.values import Faulty, Refused, entry_or_fault, raise_faults
from bridge.core.views import Sliced
from bridge.formats import side_files
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.names import stored_tensors
from bridge.formats.pickles.objects import RankShards
from bridge.formats.rank_copies import agreed, agreed_now
from bridge.formats.recorded_tree import restore
from bridge.formats.torch_file import archive, deepspeed
from bridge.storage.byte_sources import ByteSource, File

SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_ONLY_RANK = re.compile(r"world_size_1_rank_0\b")  # a job of one rank saves plain tensors


def read_file(path: Path) -> Checkpoint:
    tree, manifest = archive.read(File(path))
    tree = deepspeed.without_placeholders(_merged([tree], path))
    stored = stored_tensors(tree)
    restored = restore(manifest, tree, stored)
    if manifest.tree and (changed := _names(tree) ^ _names(restored)):
        raise manifest.mismatch(f"only one of them has {min(changed)}")
    notes = []
    if trailing := archive.trailing_bytes(File(path)):
        notes.append(
            f"{path} has {trailing:,} bytes after its value, perhaps of a second torch.save. They are not read."
        )
    return Checkpoint(path, "torch", restored, stored, manifest, frozenset([path.name]), notes=tuple(notes))


def _names(tree: Any) -> set[str]:
    return set(map(dotted, flatten(tree)))


def read_ranks(path: Path, files: Sequence[Path]) -> Checkpoint:
    """Files whose names differ only in their numbers are one tree. Several such families become top-level keys."""
    deepspeed.refuse_partitions(path, files)
    families: dict[str, list[Any]] = {}
    used = set()
    for file in sorted(files, key=lambda file: [int(number) for number in re.findall(r"[0-9]+", file.name)]):
        if archive.is_archive(opened := File(file)):
            family = re.sub(r"[-_.]?(world_size|rank|shard)?[-_.]?[0-9]+", "", file.stem)
            families.setdefault(family, []).append(entry_or_fault(_value_in, opened))
            used.add(file.name)
    trees = {}
    for family, ranks in families.items():
        trees[family] = _faulty_file(ranks) or _merged(ranks, path, (family,) if len(families) > 1 else ())
    is_sharded = any(isinstance(leaf, RankShards) for leaf in flatten(families).values())
    is_one_rank = any(_ONLY_RANK.search(name) for name in used) and all(len(r) == 1 for r in families.values())
    if not (is_sharded or is_one_rank):
        raise_faults(trees)
        names = ", ".join(side_files.names_in(path, used=frozenset()))
        raise BridgeError(f"{path} holds several files that are not shards of one state: {names}. Name one of them.")
    tree = trees if len(trees) > 1 else next(iter(trees.values()))
    return Checkpoint(path, "torch", tree, stored_tensors(tree), files=frozenset(used))


def _value_in(file: ByteSource) -> Any:
    return archive.read(file)[0]


def _faulty_file(ranks: Sequence[Any]) -> Faulty | None:
    return next((tree for tree in ranks if isinstance(tree, Faulty)), None)


def _merged(trees: Sequence[Any], where: Path, prefix: tuple = ()) -> Any:
    """One tree from the ranks' trees. `prefix` is its path in the checkpoint, for messages."""
    ranks = [flatten(tree) for tree in trees]
    ties: dict[tuple, Any] = {}

    def merge(path: tuple, _: object = None) -> Any:
        copies = [rank[path] for rank in ranks if path in rank]
        if not all(isinstance(copy, RankShards) for copy in copies):
            return agreed_now(dotted((*prefix, *path)), copies)
        key = (copies[0].shape, *(tensor for copy in copies for tensor in copy.tensors))
        if key not in ties:
            with parsing(where):
                ties[key] = _assembled(dotted((*prefix, *path)), copies)
        return ties[key]

    if all(rank.keys() == ranks[0].keys() for rank in ranks):
        return walk(merge, trees[0])
    return nest({path: merge(path) for rank in ranks for path in rank})


def _assembled(name: str, ranks: Sequence[RankShards]) -> LazyTensor | Refused:
    first = ranks[0]
    if any((rank.shape, rank.dtype, rank.placements) != (first.shape, first.dtype, first.placements) for rank in ranks):
        return Refused("has different shapes, dtypes or placements on different ranks")
    shards = [(at, tensor) for rank in ranks for at, tensor in zip(rank.starts, rank.tensors, strict=True)]
    copies: dict[Box, list[LazyTensor]] = {}
    if first.placements is None:
        for at, tensor in shards:
            copies.setdefault(Box.at(at, tensor.shape), []).append(tensor)
    elif shards:
        # How a mesh pickles its shape changes between releases, but the ranks' coordinates tell it as well.
        mesh = MeshSpec.spanning([at for at, _ in shards])
        try:
            sharding = Sharding(first.shape, mesh, first.placements).fitted_to(
                {at: tensor.shape for at, tensor in shards}
            )
        except InvalidValue as error:
            return Refused(f"lacks some rank's file: {error}. Give the folder that holds them all")
        for at, tensor in shards:
            for local, whole in sharding.shard_at(at).boxes:
                copies.setdefault(whole, []).append(Sliced(tensor, local))
    boxes = [box for box in copies if box.size]
    pieces = [agreed(name, copies[box]) for box in boxes]
    starts, sizes = [box.start for box in boxes], [box.shape for box in boxes]
    chunked = ChunkedTensor(first.shape, first.dtype, starts, sizes, pieces.__getitem__)
    if fault := chunked.fault():
        return Refused(f"lacks some rank's file: its shards {fault}. Give the folder that holds them all")
    chunked.sharding = chunked.describe("shard")
    return chunked
