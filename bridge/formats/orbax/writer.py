"""Writes an Orbax checkpoint that stock Orbax restores on any machine, with or without a target."""

import base64
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from bridge.core.blocks import Block, block_shape
from bridge.core.box import Box
from bridge.core.budget import Budget
from bridge.core.copy import copy_into
from bridge.core.dtypes import raw
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor, NumpyTensor
from bridge.core.tree import Index, branch, children, dotted, flatten, is_empty, nest
from bridge.formats.checkpoint import Outline, Receipt, Writer
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_paths
from bridge.formats.orbax import ARRAYS, COMMITTED, DICT_KEY, SEQUENCE_KEY, SHARDINGS, STEP, TREE, stores, zarr

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_FILE_NAME = re.compile(r"[A-Za-z0-9][\w.~-]{0,199}(?<!\.__lock)", re.ASCII)
_OWN_FILES = (Manifest.FILE, COMMITTED, ARRAYS, "manifest.ocdbt", "checkpoint", "orbax.checkpoint")
_LONG_LIST = 64
# For a target that asks for a jax.Array and gives no sharding: whole, on however many devices there are.
_ON_ALL_DEVICES = json.dumps(
    {"sharding_type": "NamedSharding", "shape": [-1], "axis_names": ["all"], "partition_spec": []}
)


def _array(leaf: Any) -> LazyTensor | None:
    """The array that stores a leaf, if Orbax can hold it."""
    if isinstance(leaf, LazyTensor):
        return leaf if leaf.nbytes else None
    if isinstance(leaf, bool | float | np.generic) or (isinstance(leaf, int) and -(2**63) <= leaf < 2**64):
        return NumpyTensor(np.asarray(leaf))
    return None


def _leaves(tree: Any) -> dict[tuple, Any]:
    """What goes in the Orbax tree. A long list of plain values, such as Python's RNG state, stays in bridge.json."""

    def is_listed(path: tuple, leaf: Any) -> bool:
        in_list = path and isinstance(path[-1], Index) and not isinstance(leaf, LazyTensor)
        return bool(in_list) and len(branch(tree, path[:-1])) > _LONG_LIST

    entries = flatten(tree)
    kept = {p: leaf for p, leaf in entries.items() if (is_empty(leaf) or _array(leaf)) and not is_listed(p, leaf)}
    stored = stored_paths(kept)
    return {stored[path]: (path, leaf) for path, leaf in kept.items()}


def _commit(path: Path, handlers: Any) -> None:
    now = time.time_ns()
    fields = {"metrics": {}, "performance_metrics": {}, "init_timestamp_nsecs": now, "commit_timestamp_nsecs": now}
    (path / STEP).write_text(json.dumps({"item_handlers": handlers, **fields, "custom_metadata": {}}))
    (path / COMMITTED).write_text("Committed by statebridge.\n")


class TreeWriter(Writer):
    def __init__(self, tree: Any, manifest: Manifest, budget: Budget) -> None:
        leaves = _leaves(tree)
        names = {path: dotted(stored) for stored, (path, leaf) in leaves.items() if not is_empty(leaf)}
        super().__init__(tree, manifest.describing(tree, names), budget)
        # Nesting fills the gaps that text leaves in a list. Orbax cannot restore a tree with no leaves at all.
        self._leaves = flatten(nest({stored: leaf for stored, (_, leaf) in leaves.items()} or {("value",): None}))
        self.tensors = {dotted(path): array for path, leaf in self._leaves.items() if (array := _array(leaf))}
        self.shapes = {name: block_shape(tensor, budget) for name, tensor in self.tensors.items()}
        # Plain files are faster, but a key becomes a folder's name. Keys that would be unsafe there need OCDBT.
        lowered = {name.lower() for name in self.tensors}.difference(_OWN_FILES)
        self._in_files = len(lowered) == len(self.tensors) and all(map(_FILE_NAME.fullmatch, self.tensors))
        self._database: Callable[[Path], Callable[[str, bytes], None]] = lru_cache(stores.write_database)

    def _put(self, path: Path, key: str, data: bytes | memoryview) -> None:
        if self._in_files:
            (path / key).write_bytes(data)
        else:
            self._database(path)(key, bytes(data))

    def prepare(self, path: Path) -> None:
        path.mkdir()
        for name, tensor in self.tensors.items():
            if self._in_files:
                (path / name).mkdir()
            self._put(path, f"{zarr.folder(name)}.zarray", zarr.array_metadata(tensor, self.shapes[name]))

    def write(self, path: Path, rank: int, block: Block, data: np.ndarray) -> Receipt:
        chunk = self.shapes[block.name]
        if data.shape != chunk:  # Zarr pads the chunks at the edge
            padded = np.zeros(chunk, data.dtype)
            copy_into(padded[Box.whole(data.shape).slices], data)
            data = padded
        crc = zlib_ng.crc32(raw(data))
        position = [low // size for low, size in zip(block.box.start, chunk, strict=True)]
        self._put(path, zarr.chunk_key(block.name, position), raw(data))
        return Receipt(block.name, block.box, crc)

    def finish(self, path: Path, receipts: Mapping[str, list[Receipt]]) -> None:
        metadata = {
            "tree_metadata": {str(tuple(map(str, at))): _leaf_metadata(at, leaf) for at, leaf in self._leaves.items()},
            "use_ocdbt": not self._in_files,
            "use_zarr3": False,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": None,
        }
        shardings = {base64.urlsafe_b64encode(name.encode()).decode(): _ON_ALL_DEVICES for name in self.tensors}
        files = {TREE: json.dumps(metadata).encode(), SHARDINGS: json.dumps(shardings).encode()}
        if keys := {name: tensor for name, tensor in self.tensors.items() if tensor.role.is_key}:
            (path / ARRAYS).mkdir()
            arrays = [
                {"param_name": name, "write_shape": self.shapes[name], "chunk_shape": self.shapes[name]}
                | {"ext_metadata": {"random_key_impl": keys[name].role.key_impl} if name in keys else None}
                for name in self.tensors
            ]
            listing = {"array_metadatas": [{"array_metadata": array} for array in arrays]}
            files[f"{ARRAYS}/process_0"] = json.dumps(listing).encode()
        for name, data in files.items():
            (path / name).write_bytes(data)
        manifest = replace(
            self.manifest,
            checksums={name: [receipt.crc for receipt in receipts[name]] for name in self.tensors},
            files={name: zlib_ng.crc32(data) for name, data in files.items()},
        )
        (path / Manifest.FILE).write_text(manifest.dumps())
        _commit(path, _HANDLER)


def _leaf_metadata(path: tuple, leaf: Any) -> dict[str, Any]:
    if is_empty(leaf):
        kind = "None" if leaf is None else "Dict" if isinstance(leaf, dict) else type(leaf).__name__.capitalize()
    elif isinstance(leaf, LazyTensor) and leaf.role.is_key:
        kind = "jax.Array"
    else:  # so that a restore with no target takes no device's memory
        kind = "np.ndarray" if isinstance(leaf, LazyTensor | np.generic) else "scalar"
    keys = [{"key": str(key), "key_type": SEQUENCE_KEY if isinstance(key, Index) else DICT_KEY} for key in path]
    return {"key_metadata": keys, "value_metadata": {"value_type": kind, "skip_deserialize": is_empty(leaf)}}


class StepWriter(Writer):
    """A CheckpointManager's step folder: the whole tree as one item, or an item for each of its top-level keys."""

    def __init__(self, tree: Any, manifest: Manifest, budget: Budget, item: str | Sequence[str]) -> None:
        super().__init__(tree, manifest, budget)
        names = [item] if isinstance(item, str) else list(item)
        for name in names:
            if not _FILE_NAME.fullmatch(name) or name in (*_OWN_FILES[:2], "metrics", "descriptor"):
                raise BridgeError(f"{name!r} cannot name an item. Use letters, digits, '_' and '-'.")
        if isinstance(item, str):
            self._items, self._own = {item: TreeWriter(tree, manifest, budget)}, None
        else:
            keys = [key for key, _ in children(tree) or ()]
            if set(keys) != set(names):
                raise BridgeError(f"The items {names} must be the tree's top-level keys, which are {keys}.")
            self._items = {key: TreeWriter(tree[key], Manifest(), budget) for key in keys}
            self._own = replace(manifest, notes={**manifest.notes, "items": keys})
        self.outline = Outline(items=tuple(self._items))
        for name, writer in self._items.items():
            self.tensors |= {f"{name}/{key}": tensor for key, tensor in writer.tensors.items()}
            self.shapes |= {f"{name}/{key}": shape for key, shape in writer.shapes.items()}

    def prepare(self, path: Path) -> None:
        path.mkdir()
        for name, writer in self._items.items():
            writer.prepare(path / name)

    def write(self, path: Path, rank: int, block: Block, data: np.ndarray) -> Receipt:
        name, _, key = block.name.partition("/")
        return self._items[name].write(path / name, rank, block._replace(name=key), data)._replace(name=block.name)

    def finish(self, path: Path, receipts: Mapping[str, list[Receipt]]) -> None:
        for name, writer in self._items.items():
            writer.finish(path / name, {key: receipts[f"{name}/{key}"] for key in writer.tensors})
            (path / name / STEP).unlink()
        if self._own:
            (path / Manifest.FILE).write_text(self._own.dumps())
        _commit(path, dict.fromkeys(self._items, _HANDLER))
