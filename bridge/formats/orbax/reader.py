"""Opens an Orbax pytree folder, or a step folder of several items."""

import base64
import copy
import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from bridge.core.errors import Damaged, Unfinished, parsing
from bridge.core.roles import Role
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Index, dotted, flatten, nest
from bridge.core.values import Faulty, Refused, entry_or_fault
from bridge.formats.checkpoint import Checkpoint, Folder, read_json
from bridge.formats.manifest import Manifest
from bridge.formats.orbax import ARRAYS, COMMITTED, EMPTY, SEQUENCE_KEY, SHARDINGS, STEP, TREE, aggregate, stores, zarr
from bridge.formats.recorded_tree import restore
from bridge.storage.byte_sources import File

_BOOKKEEPING = ("metrics", "descriptor")  # a CheckpointManager's own folders
_JSON_FILES = ("metadata", "data.json")  # JsonSave in v0 and v1
_STRINGS = "_strings.json"
_MARKERS = (STEP, COMMITTED, "orbax.checkpoint")
_ARRAY_LIST = re.compile(r"process_\d+")
TEMPORARY = ".orbax-checkpoint-tmp"


def is_tree(path: Path) -> bool:
    """Whether a folder holds one pytree, as Orbax saves it now or did before it had `_METADATA`."""
    early = path / aggregate.FILE
    return (path / TREE).is_file() or (early.is_file() and aggregate.is_aggregate(File(early)))


def read(path: Path) -> Checkpoint:
    folder = Folder(path)
    if any(TEMPORARY in part for part in path.resolve().parts[-2:]):
        raise Unfinished(path, "it is Orbax's temporary folder, so the save did not finish")
    with parsing(path / STEP):
        if step_metadata(folder).get("commit_timestamp_nsecs", 0) is None:
            raise Unfinished(path, "it was never committed, so the save did not finish")
    return _read_tree(folder) if is_tree(path) else _read_step(folder)


def step_metadata(folder: Folder) -> dict[str, Any]:
    return read_json(folder[STEP]) if STEP in folder else {}


def _uncarried(file: Path, metadata: dict[str, Any]) -> list[str]:
    """Warnings of what the user had Orbax save in its metadata."""
    fields = [name for name in ("custom_metadata", "custom", "metrics") if metadata.get(name)]
    return [f"{file} holds {name}, which is not carried: {metadata[name]!r:.200}." for name in fields]


def _read_step(folder: Folder) -> Checkpoint:
    with parsing(folder.path / STEP):
        metadata = step_metadata(folder)
        listed = metadata.get("item_handlers") or {}
    if isinstance(listed, str) or stores.MANIFEST in folder:
        raise Damaged(folder.path, f"{TREE} is missing")
    manifest = folder.manifest()
    folder.claim(*_MARKERS)
    folders = sorted(entry.name for entry in folder.path.iterdir() if entry.is_dir())
    folders = [name for name in folders if not name.startswith(".") and TEMPORARY not in name]
    candidates = [name for name in dict.fromkeys([*folders, *listed]) if name not in _BOOKKEEPING]
    names = manifest.notes.get("items") or [name for name in candidates if name in listed or _is_item(folder, name)]
    names = names or [name for name in folders if is_tree(folder.path / name)]
    if not names:
        raise Damaged(folder.path, f"{TREE} is missing")

    trees: dict[str, Any] = {}
    stored: dict[str, LazyTensor] = {}
    files, notes = set(folder.used), _uncarried(folder.path / STEP, metadata)
    for name in names:
        item = entry_or_fault(read_item, folder, name)
        if isinstance(item, Faulty):
            trees[name] = item
            continue
        trees[name] = item.tree
        stored |= {f"{name}.{key}": tensor for key, tensor in item.stored.items()}
        files |= {f"{name}/{file}" for file in item.files}
        notes += item.notes
    step = Checkpoint(folder.path, "orbax", trees, stored, manifest, frozenset(files), notes=tuple(notes))
    step = replace(step, items=tuple(names))
    if len(names) > 1 or "items" in manifest.notes:
        return step
    if isinstance(item, Faulty):
        raise item.error
    return replace(step, tree=item.tree, stored=item.stored, manifest=item.manifest, beside_strays=len(candidates) > 1)


def _is_item(step: Folder, name: str) -> bool:
    """Whether a folder that the step's metadata does not list holds a pytree or JSON all the same."""
    signs = (stores.MANIFEST, Manifest.FILE, *_JSON_FILES)
    path = step.locate(name)
    return is_tree(path) or (any((path / sign).is_file() for sign in signs) and not (path / ".metadata").exists())


def read_item(step: Folder, name: str) -> Checkpoint:
    """One item of a step."""
    if not (path := step.locate(name)).is_dir():
        raise Damaged(step.path, f"the item {name} is missing")
    folder = Folder(path)
    if is_tree(path):
        return _read_tree(folder)
    if stores.MANIFEST in folder or Manifest.FILE in folder:
        raise Damaged(path, f"{TREE} is missing")
    for file in _JSON_FILES:
        if file in folder:
            folder.claim(*_MARKERS)
            return Checkpoint(path, "orbax", read_json(folder[file]), {}, files=folder.used)
    return Checkpoint(path, "orbax", Refused("is an Orbax item that is neither a pytree nor JSON"), {})


class _Arrays:
    """Opens the arrays of one pytree folder."""

    def __init__(self, folder: Folder, metadata: dict[str, Any], manifest: Manifest) -> None:
        self.stored: dict[str, LazyTensor] = {}
        self._folder, self._manifest = folder, manifest
        self._in_database = metadata.get("use_ocdbt")
        if self._in_database is None:
            self._in_database = stores.MANIFEST in folder
        self._store = stores.read_database(folder) if self._in_database else stores.read_files(folder)
        self._sparse = not metadata.get("store_array_data_equal_to_fill_value", False)
        self._roles, self._shardings = _random_keys(folder), _shardings(folder)

    def open(self, name: str) -> LazyTensor | Refused:
        if not self._in_database:
            self._folder.claim_under(name, zarr.FILES)
        array = entry_or_fault(zarr.read, self._store, name, self._folder.path, self._manifest, self._sparse)
        if isinstance(array, LazyTensor):
            self.stored[name] = array
            array.role = self._roles.get(name, array.role)
            array.sharding = self._shardings.get(name) or array.sharding
        return array

    def number(self, name: str) -> Any:
        """A leaf that was a Python number. Where there is a bridge.json, that has its type."""
        array = self.open(name)
        if not isinstance(array, LazyTensor) or array.shape or self._manifest.tree:
            return array
        return entry_or_fault(lambda: array.load().item())


def _read_tree(folder: Folder) -> Checkpoint:
    manifest = folder.manifest()
    folder.claim(*_MARKERS)
    folder.claim_under(ARRAYS, _ARRAY_LIST)
    with parsing(folder.path / TREE):
        notes = _uncarried(folder.path / STEP, step_metadata(folder))
        metadata = read_json(folder[TREE]) if TREE in folder else {}
        notes += _uncarried(folder.path / TREE, metadata)
        arrays = _Arrays(folder, metadata, manifest)
        if TREE in folder:
            tree = nest(_leaves(folder, metadata["tree_metadata"], arrays))
        else:
            tree = aggregate.read(folder[aggregate.FILE], arrays.open)
    tree = restore(manifest, tree, arrays.stored)
    return Checkpoint(folder.path, "orbax", tree, arrays.stored, manifest, folder.used, notes=tuple(notes))


def _leaves(folder: Folder, tree_metadata: dict[str, Any], arrays: _Arrays) -> dict[tuple, Any]:
    values = {tuple(map(_key, entry["key_metadata"])): entry["value_metadata"] for entry in tree_metadata.values()}
    uses = Counter(zarr.folder(dotted(path)) for path, value in values.items() if not value["skip_deserialize"])
    strings = read_json(folder[_STRINGS]) if _STRINGS in folder else {}
    aggregated = _aggregated(folder)
    leaves: dict[tuple, Any] = {}
    for path, value in values.items():
        name, kind = dotted(path), value["value_type"]
        if value["skip_deserialize"] and kind in (*EMPTY, "NamedTuple"):
            leaves[path] = copy.copy(EMPTY.get(kind))
        elif value["skip_deserialize"]:
            leaves[path] = entry_or_fault(aggregated, name)
        elif uses[zarr.folder(name)] > 1:
            leaves[path] = Refused("shares its name on disk with another leaf, so Orbax kept only one of them")
        elif kind == "string":
            leaves[path] = strings[name] if name in strings else Faulty.of(Damaged(folder.path, f"{name} is missing"))
        else:
            leaves[path] = arrays.number(name) if kind == "scalar" else arrays.open(name)
    return leaves


def _key(metadata: dict[str, Any]) -> Index | str:
    return Index(metadata["key"]) if metadata["key_type"] == SEQUENCE_KEY else str(metadata["key"])


def _aggregated(folder: Folder) -> Callable[[str], Any]:
    """A function that finds a leaf in the msgpack file, which is read only if one is asked for."""
    if aggregate.FILE in folder and aggregate.is_aggregate(File(folder.locate(aggregate.FILE))):
        folder.claim(aggregate.FILE)

    @cache
    def leaves() -> dict[str, Any]:
        tree = aggregate.read(folder[aggregate.FILE], lambda name: None)
        return {dotted(path): leaf for path, leaf in flatten(tree).items()}

    def find(name: str) -> Any:
        if name not in leaves():
            raise Damaged(folder.path, f"{name} is missing from {aggregate.FILE}")
        return leaves()[name]

    return find


def _random_keys(folder: Folder) -> dict[str, Role]:
    """The role of each typed PRNG key."""
    if f"{ARRAYS}/process_0" not in folder:
        return {}
    arrays = [entry["array_metadata"] for entry in read_json(folder[f"{ARRAYS}/process_0"])["array_metadatas"]]
    kinds = {array["param_name"]: (array.get("ext_metadata") or {}).get("random_key_impl") for array in arrays}
    return {name: Role.prng_key(str(kind)) for name, kind in kinds.items() if kind}


def _shardings(folder: Folder) -> dict[str, str]:
    """How each array was sharded when it was saved, in words."""
    described = {}
    if SHARDINGS in folder:
        with parsing(folder.path / SHARDINGS):
            for name, text in read_json(folder[SHARDINGS]).items():
                sharding = json.loads(text)
                if any(spec := sharding.get("partition_spec", ())):
                    mesh = "×".join(map(str, sharding["shape"]))
                    described[name] = f"P({', '.join(map(repr, spec))}) on {mesh}"
    try:
        return {base64.urlsafe_b64decode(name).decode(): text for name, text in described.items()}
    except ValueError:  # early releases did not encode the names
        return described
