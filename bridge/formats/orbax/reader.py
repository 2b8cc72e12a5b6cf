"""Opens an Orbax pytree folder, or a step folder of several items."""

import base64
import copy
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from bridge.core.errors import Damaged, Unfinished, parsing
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Index, dotted, nest
from bridge.core.values import Refused
from bridge.formats.checkpoint import Checkpoint, Folder, read_json
from bridge.formats.orbax import ARRAYS, EMPTY, SEQUENCE_KEY, SHARDINGS, STEP, TREE, stores, zarr

_BOOKKEEPING = ("metrics", "descriptor")  # a CheckpointManager's own folders


def items(path: Path) -> list[Path]:
    return sorted(item for item in path.iterdir() if item.is_dir() and item.name not in _BOOKKEEPING)


def read(path: Path) -> Checkpoint:
    folder = Folder(path)
    if any(".orbax-checkpoint-tmp" in part for part in path.resolve().parts[-2:]):
        raise Unfinished(path, "it is Orbax's temporary folder, so the save did not finish")
    with parsing(path / STEP):
        if STEP in folder and read_json(folder[STEP]).get("commit_timestamp_nsecs", 0) is None:
            raise Unfinished(path, "it was never committed, so the save did not finish")
    return _read_tree(folder) if TREE in folder else _read_step(folder)


def _read_step(folder: Folder) -> Checkpoint:
    found = {item.name: _read_item(item) for item in items(folder.path)}
    with parsing(folder.path / STEP):
        listed = read_json(folder[STEP]).get("item_handlers") if STEP in folder else None
    if isinstance(listed, str) or not found:
        raise Damaged(folder.path, f"{TREE} is missing")
    if missing := set(listed or ()) - found.keys() - set(_BOOKKEEPING):
        raise Damaged(folder.path, f"the item {min(missing)} is missing")
    manifest = folder.manifest()
    if len(found) == 1 and "items" not in manifest.notes:
        return replace(next(iter(found.values())), path=folder.path)
    if (names := manifest.notes.get("items", list(found))) and set(names) != found.keys():
        raise manifest.mismatch("it has other items")
    stored = {f"{name}.{key}": tensor for name, item in found.items() for key, tensor in item.stored.items()}
    return Checkpoint(folder.path, "orbax", {name: found[name].tree for name in names}, stored, manifest)


def _read_item(path: Path) -> Checkpoint:
    folder = Folder(path)
    if TREE in folder:
        return _read_tree(folder)
    if "manifest.ocdbt" in folder or "bridge.json" in folder:
        raise Damaged(path, f"{TREE} is missing")
    for name in ("metadata", "data.json"):  # JsonSave in v0 and v1
        if name in folder:
            return Checkpoint(path, "orbax", read_json(folder[name]), {})
    return Checkpoint(path, "orbax", Refused("is an Orbax item that is neither a pytree nor JSON"), {})


def _read_tree(folder: Folder) -> Checkpoint:
    manifest = folder.manifest()
    entries: dict[tuple, Any] = {}
    stored: dict[str, LazyTensor] = {}
    with parsing(folder.path / TREE):
        metadata = read_json(folder[TREE])
        in_database = metadata.get("use_ocdbt", "manifest.ocdbt" in folder)
        store = stores.read_database(folder) if in_database else stores.read_files(folder)
        sparse = not metadata.get("store_array_data_equal_to_fill_value", False)
        values = {
            tuple(Index(k["key"]) if k["key_type"] == SEQUENCE_KEY else str(k["key"]) for k in entry["key_metadata"]): (
                entry["value_metadata"]
            )
            for entry in metadata["tree_metadata"].values()
        }
        uses = Counter(zarr.folder(dotted(path)) for path, value in values.items() if not value["skip_deserialize"])
        strings = read_json(folder["_strings.json"]) if "_strings.json" in folder else {}
        keys, shardings = _random_keys(folder), _shardings(folder)

        for path, value in values.items():
            name, kind = dotted(path), value["value_type"]
            if value["skip_deserialize"]:
                aggregated = Refused("is in the msgpack file of an early Orbax. Restore and save it again")
                entries[path] = None if kind == "NamedTuple" else copy.copy(EMPTY.get(kind, aggregated))
            elif uses[zarr.folder(name)] > 1:
                entries[path] = Refused("shares its name on disk with another leaf, so Orbax kept only one of them")
            elif kind == "string":
                entries[path] = strings[name]
            else:
                leaf = entries[path] = zarr.read(store, name, folder.path, manifest, sparse)
                if isinstance(leaf, LazyTensor):
                    stored[name] = leaf
                    leaf.role, leaf.sharding = keys.get(name, leaf.role), shardings.get(name) or leaf.sharding
                    if kind == "scalar" and not leaf.shape and manifest.tree is None:
                        entries[path] = leaf.load().item()
        tree = nest(entries)
    return Checkpoint(folder.path, "orbax", manifest.restore(tree, stored), stored, manifest)


def _random_keys(folder: Folder) -> dict[str, str]:
    """The role of each typed PRNG key."""
    if f"{ARRAYS}/process_0" not in folder:
        return {}
    arrays = [entry["array_metadata"] for entry in read_json(folder[f"{ARRAYS}/process_0"])["array_metadatas"]]
    kinds = {array["param_name"]: (array.get("ext_metadata") or {}).get("random_key_impl") for array in arrays}
    return {name: f"key:{kind}" for name, kind in kinds.items() if kind}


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
