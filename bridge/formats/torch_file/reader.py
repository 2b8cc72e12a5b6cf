"""Opens a torch.save file, or a folder with one file for each rank."""

import re
from collections.abc import Sequence
from typing import Any

from bridge.core.box import Box
from bridge.core.errors import BridgeError, InvalidValue, parsing
from bridge.core.sharding import MeshSpec, Sharding
from bridge.core.tensor import Assembled, LazyTensor
from bridge.core.tree import dotted, flatten, nest, walk
from bridge.core.values import Faulty, Opaque, Refused, entry_or_fault, raise_faults
from bridge.core.views import Sliced
from bridge.formats import side_files
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_tensors
from bridge.formats.pickles.objects import RankShards
from bridge.formats.rank_copies import agreed, agreed_now
from bridge.formats.recorded_tree import restore
from bridge.formats.torch_file import NAME, archive
from bridge.storage.decompress import Workspaces
from bridge.storage.several import read_each
from bridge.storage.store import Location

_ONLY_RANK = re.compile(r"world_size_1_rank_0\b")  # a job of one rank saves plain tensors
_NUMBERING = re.compile(r"[-_.]?(world_size|rank|shard)?[-_.]?[0-9]+")


def read_file(file: Location) -> Checkpoint:
    """The checkpoint that is this one file."""
    workspaces = Workspaces()
    saved = archive.read(file.open(), workspaces)
    manifest = saved.manifest or Manifest()
    tree = _Merger([saved.value], file).merged()
    stored = stored_tensors(tree)
    restored = restore(manifest, tree, stored)
    if manifest.tree:
        changed = _names_that_differ(tree, restored)
        if changed:
            raise manifest.mismatch(f"only one of them has {min(changed)}")
    notes = []
    if saved.trailing_bytes:
        notes.append(
            f"{file} has {saved.trailing_bytes:,} bytes after its value, perhaps of a second torch.save. "
            "They are not read."
        )
    files = frozenset([file.name])
    return Checkpoint(file, NAME, restored, stored, manifest, files, notes=tuple(notes), workspaces=workspaces)


def read_ranks(folder: Location, names: Sequence[str]) -> Checkpoint:
    """Files whose names differ only in their numbers are one tree. Several such families become top-level keys."""
    workspaces = Workspaces()
    families: dict[str, list[Any]] = {}
    used = set()
    files = read_each(folder, sorted(names, key=_numbers), lambda name: _archive_at(folder / name, workspaces))
    for name, saved in files.items():
        if saved is not None:
            family = _NUMBERING.sub("", (folder / name).path.stem)
            families.setdefault(family, []).append(saved if isinstance(saved, Faulty) else saved.value)
            used.add(name)

    trees = {}
    for family, ranks in families.items():
        prefix = (family,) if len(families) > 1 else ()
        trees[family] = _faulty_file(ranks) or _Merger(ranks, folder, prefix).merged()
    if not _are_one_state(families, used):
        raise_faults(trees)
        held = ", ".join(side_files.names_in(folder, used=frozenset()))
        raise BridgeError(f"{folder} holds several files that are not shards of one state: {held}. Name one of them.")
    tree = trees if len(trees) > 1 else next(iter(trees.values()))
    return Checkpoint(folder, NAME, tree, stored_tensors(tree), files=frozenset(used), workspaces=workspaces)


def _archive_at(location: Location, workspaces: Workspaces) -> archive.Archive | Faulty | None:
    """What a file holds, or None if torch.save did not write it."""
    file = location.open()
    return entry_or_fault(archive.read, file, workspaces) if archive.is_archive(file) else None


def _names_that_differ(tree: Any, restored: Any) -> set[str]:
    """An object that was carried unopened may be opened on reading, as Lightning's AttributeDict is."""
    leaves = flatten(restored)
    unopened = {path for path, leaf in leaves.items() if isinstance(leaf, Opaque)}
    names = set()
    for path in flatten(tree):
        holders = (path[:depth] for depth in range(len(path)) if path[:depth] in unopened)
        names.add(dotted(next(holders, path) if unopened else path))
    return names ^ set(map(dotted, leaves))


def _numbers(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", name)]


def _faulty_file(ranks: Sequence[Any]) -> Faulty | None:
    return next((tree for tree in ranks if isinstance(tree, Faulty)), None)


def _are_one_state(families: dict[str, list[Any]], names: set[str]) -> bool:
    """Whether the files hold shards, or are named as those of a job with one rank."""
    if any(isinstance(leaf, RankShards) for leaf in flatten(families).values()):
        return True
    one_of_each = all(len(ranks) == 1 for ranks in families.values())
    return one_of_each and any(map(_ONLY_RANK.search, names))


class _Merger:
    """Makes one tree of the ranks' trees. `prefix` is its path in the checkpoint, for messages."""

    def __init__(self, trees: Sequence[Any], where: Location, prefix: tuple = ()) -> None:
        self._first = trees[0]
        self._ranks = [flatten(tree) for tree in trees]
        self._where = where
        self._prefix = prefix
        self._ties: dict[tuple, LazyTensor | Refused] = {}

    def merged(self) -> Any:
        """The tree, in the first rank's own containers if all ranks have the same keys."""
        paths = self._ranks[0].keys()
        if all(rank.keys() == paths for rank in self._ranks):
            return walk(lambda path, _: self._entry(path), self._first)
        return nest({path: self._entry(path) for rank in self._ranks for path in rank})

    def _entry(self, path: tuple) -> Any:
        name = dotted((*self._prefix, *path))
        copies = [rank[path] for rank in self._ranks if path in rank]
        if not all(isinstance(copy, RankShards) for copy in copies):
            return agreed_now(name, copies)
        tensors = [tensor for copy in copies for tensor in copy.tensors]
        identity = (copies[0].shape, *tensors)
        if identity not in self._ties:
            with parsing(self._where):
                self._ties[identity] = _assembled(name, copies)
        return self._ties[identity]


def _assembled(name: str, ranks: Sequence[RankShards]) -> LazyTensor | Refused:
    first = ranks[0]
    if any((rank.shape, rank.dtype, rank.placements) != (first.shape, first.dtype, first.placements) for rank in ranks):
        return Refused("has different shapes, dtypes or placements on different ranks")
    copies = _copies_by_box(ranks)
    if isinstance(copies, Refused):
        return copies
    boxes = [box for box in copies if box.size]
    pieces = [agreed(name, copies[box]) for box in boxes]
    chunked = Assembled(first.shape, first.dtype, boxes, pieces)
    fault = chunked.fault()
    if fault:
        return Refused(f"lacks some rank's file: its shards {fault}. Give the folder that holds them all")
    chunked.sharding = chunked.describe("shard")
    return chunked


def _copies_by_box(ranks: Sequence[RankShards]) -> dict[Box, list[LazyTensor]] | Refused:
    """Each box of the whole tensor that some rank saved, with all its copies."""
    first = ranks[0]
    shards = [(at, tensor) for rank in ranks for at, tensor in zip(rank.starts, rank.tensors, strict=True)]
    copies: dict[Box, list[LazyTensor]] = {}
    if first.placements is None or not shards:
        for start, tensor in shards:
            copies.setdefault(Box.at(start, tensor.shape), []).append(tensor)
        return copies

    # How a mesh pickles its shape changes between releases, but the ranks' coordinates tell it as well.
    mesh = MeshSpec.spanning([coordinate for coordinate, _ in shards])
    local_shapes = {coordinate: tensor.shape for coordinate, tensor in shards}
    try:
        sharding = Sharding(first.shape, mesh, first.placements).fitted_to(local_shapes)
    except InvalidValue as error:
        return Refused(f"lacks some rank's file: {error}. Give the folder that holds them all")
    for coordinate, tensor in shards:
        for local, whole in sharding.shard_at(coordinate).boxes:
            copies.setdefault(whole, []).append(Sliced(tensor, local))
    return copies
