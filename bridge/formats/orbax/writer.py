"""Writes an Orbax checkpoint that stock Orbax restores on any machine, with or without a target."""

import base64
import json
import re
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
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
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_paths
from bridge.formats.orbax import (
    ARRAYS,
    BOOKKEEPING,
    COMMITTED,
    DICT_KEY,
    ITEMS,
    SEQUENCE_KEY,
    SHARDINGS,
    STEP,
    TREE,
    ocdbt,
    zarr,
)
from bridge.formats.writer import Footprint, Receipt, Writer
from bridge.storage.store import Location

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_FILE_NAME = re.compile(r"[A-Za-z0-9][\w.~-]{0,199}(?<!\.__lock)", re.ASCII)
_TAKEN_IN_A_TREE = (Manifest.FILE, COMMITTED, ARRAYS, ocdbt.MANIFEST, "checkpoint", "orbax.checkpoint")
_TAKEN_IN_A_STEP = (Manifest.FILE, COMMITTED, *BOOKKEEPING)
_COMMITTED_TEXT = b"Committed by statebridge.\n"
_LONG_LIST = 64
# For a target that asks for a jax.Array and gives no sharding: whole, on however many devices there are.
_ON_ALL_DEVICES = json.dumps(
    {"sharding_type": "NamedSharding", "shape": [-1], "axis_names": ["all"], "partition_spec": []}
)


class TreeWriter(Writer):
    """Writes one pytree, with a Zarr chunk for each block. With `is_item`, the step around it has the step metadata."""

    def __init__(self, tree: Any, manifest: Manifest, budget: Budget, is_item: bool = False) -> None:
        leaves = _storable_leaves(tree)
        stored = stored_paths(leaves)
        names = {path: dotted(stored[path]) for path, leaf in leaves.items() if not is_empty(leaf)}
        super().__init__(tree, manifest.describing(tree, names), budget)
        self._is_item = is_item

        renamed = {stored[path]: leaf for path, leaf in leaves.items()}
        if not renamed:  # Orbax cannot restore a tree with no leaves at all
            renamed = {("value",): None}
        self._leaves = flatten(nest(renamed))  # nesting fills the gaps that text leaves in a list
        for path, leaf in self._leaves.items():
            array = _array(leaf)
            if array is not None:
                name = dotted(path)
                self.tensors[name] = array
                self.shapes[name] = block_shape(array, budget)

        # Plain files are faster, but a key becomes a folder's name. Keys that would be unsafe there need OCDBT.
        self._in_files = _are_folder_names(self.tensors)
        self._database = lru_cache(ocdbt.DatabaseWriter)

    def prepare(self, output: Location) -> None:
        """Create the folder, and each array's metadata."""
        output.make_folder()
        for name, tensor in self.tensors.items():
            if self._in_files:
                (output / name).make_folder()
            self._put(output, f"{zarr.key_prefix(name)}.zarray", zarr.array_metadata(tensor, self.shapes[name]))

    def write(self, output: Location, rank: int, block: Block, data: np.ndarray) -> Receipt:
        """Store a block as one chunk."""
        chunk = self.shapes[block.name]
        if data.shape != chunk:  # Zarr pads the chunks at the edge
            padded = np.zeros(chunk, data.dtype)
            copy_into(padded[Box.whole(data.shape).slices], data)
            data = padded
        crc = zlib_ng.crc32(raw(data))
        key = zarr.chunk_key(block.name, zarr.grid_position(block.box, chunk))
        self._put(output, key, raw(data))
        return Receipt(block.name, block.box, crc)

    def finish(self, output: Location, receipts: Mapping[str, list[Receipt]]) -> None:
        """Write Orbax's metadata, bridge.json, and the marks of a committed checkpoint."""
        documents = {TREE: self._tree_metadata(), SHARDINGS: self._shardings()}
        if any(tensor.role.is_key for tensor in self.tensors.values()):
            (output / ARRAYS).make_folder()
            documents[f"{ARRAYS}/process_0"] = self._array_metadata()
        files = {}
        for name, document in documents.items():
            data = json.dumps(document).encode()
            (output / name).put(data)
            files[name] = zlib_ng.crc32(data)

        checksums = {name: [receipt.crc for receipt in receipts[name]] for name in self.tensors}
        manifest = replace(self.manifest, checksums=checksums, files=files)
        (output / Manifest.FILE).put(manifest.dumps().encode())
        if not self._is_item:
            (output / STEP).put(_step_metadata(_HANDLER))
        (output / COMMITTED).put(_COMMITTED_TEXT)

    def _put(self, output: Location, key: str, data: bytes | memoryview) -> None:
        if self._in_files:
            (output / key).put(data)
        else:
            self._database(output).put(key, bytes(data))

    def _tree_metadata(self) -> dict[str, Any]:
        leaves = {}
        for path, leaf in self._leaves.items():
            label = str(tuple(map(str, path)))
            leaves[label] = {
                "key_metadata": [_key_metadata(key) for key in path],
                "value_metadata": {"value_type": _value_type(leaf), "skip_deserialize": is_empty(leaf)},
            }
        return {
            "tree_metadata": leaves,
            "use_ocdbt": not self._in_files,
            "use_zarr3": False,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": None,
        }

    def _shardings(self) -> dict[str, Any]:
        encoded = [base64.urlsafe_b64encode(name.encode()).decode() for name in self.tensors]
        return dict.fromkeys(encoded, _ON_ALL_DEVICES)

    def _array_metadata(self) -> dict[str, Any]:
        """The list of arrays, which is where Orbax learns that one is a typed PRNG key."""
        arrays = []
        for name, tensor in self.tensors.items():
            array = {
                "param_name": name,
                "write_shape": self.shapes[name],
                "chunk_shape": self.shapes[name],
                "ext_metadata": {"random_key_impl": tensor.role.key_impl} if tensor.role.is_key else None,
            }
            arrays.append({"array_metadata": array})
        return {"array_metadatas": arrays}


class StepWriter(Writer):
    """Writes a CheckpointManager's step: the whole tree as one item, or an item for each of its top-level keys."""

    def __init__(self, tree: Any, manifest: Manifest, budget: Budget, item: str | Sequence[str]) -> None:
        super().__init__(tree, manifest, budget)
        self._own_manifest = None
        if isinstance(item, str):
            _check_item_names([item])
            self._items = {item: TreeWriter(tree, manifest, budget, is_item=True)}
        else:
            keys = _top_level_keys(tree, list(item))
            self._items = {key: TreeWriter(tree[key], Manifest(), budget, is_item=True) for key in keys}
            self._own_manifest = replace(manifest, notes={**manifest.notes, ITEMS: keys})
        self.footprint = Footprint(items=tuple(self._items))
        for name, writer in self._items.items():
            for key, tensor in writer.tensors.items():
                self.tensors[f"{name}/{key}"] = tensor
                self.shapes[f"{name}/{key}"] = writer.shapes[key]

    def prepare(self, output: Location) -> None:
        """Create the step's folder, and each item's."""
        output.make_folder()
        for name, writer in self._items.items():
            writer.prepare(output / name)

    def write(self, output: Location, rank: int, block: Block, data: np.ndarray) -> Receipt:
        """Pass a block to its item's writer."""
        name, _, key = block.name.partition("/")
        receipt = self._items[name].write(output / name, rank, block._replace(name=key), data)
        return receipt._replace(name=block.name)

    def finish(self, output: Location, receipts: Mapping[str, list[Receipt]]) -> None:
        """Finish each item, and then mark the step as committed."""
        for name, writer in self._items.items():
            writer.finish(output / name, {key: receipts[f"{name}/{key}"] for key in writer.tensors})
        if self._own_manifest:
            (output / Manifest.FILE).put(self._own_manifest.dumps().encode())
        (output / STEP).put(_step_metadata(dict.fromkeys(self._items, _HANDLER)))
        (output / COMMITTED).put(_COMMITTED_TEXT)


def _check_item_names(names: Sequence[str]) -> None:
    for name in names:
        if not _FILE_NAME.fullmatch(name) or name in _TAKEN_IN_A_STEP:
            raise BridgeError(f"{name!r} cannot name an item. Use letters, digits, '_' and '-'.")


def _top_level_keys(tree: Any, items: list[str]) -> list[Any]:
    """The tree's keys in its own order, once they are found to be these items."""
    _check_item_names(items)
    keys = [key for key, _ in children(tree) or ()]
    if set(keys) != set(items):
        raise BridgeError(f"The items {items} must be the tree's top-level keys, which are {keys}.")
    return keys


def _are_folder_names(names: Collection[str]) -> bool:
    """Whether each can name a folder of its own, on a file system that ignores case too."""
    distinct = {name.lower() for name in names}.difference(_TAKEN_IN_A_TREE)
    return len(distinct) == len(names) and all(map(_FILE_NAME.fullmatch, names))


def _array(leaf: Any) -> LazyTensor | None:
    """The array that stores a leaf, if Orbax can hold it."""
    if isinstance(leaf, LazyTensor):
        return leaf if leaf.nbytes else None
    fits_64_bits = isinstance(leaf, int) and -(2**63) <= leaf < 2**64
    if fits_64_bits or isinstance(leaf, float | np.generic):
        return NumpyTensor(np.asarray(leaf))
    return None


def _storable_leaves(tree: Any) -> dict[tuple, Any]:
    """What goes in the Orbax tree. The rest stays in bridge.json."""
    leaves = {}
    for path, leaf in flatten(tree).items():
        can_be_held = is_empty(leaf) or _array(leaf) is not None
        if can_be_held and not _is_in_long_list(tree, path, leaf):
            leaves[path] = leaf
    return leaves


def _is_in_long_list(tree: Any, path: tuple, leaf: Any) -> bool:
    """Whether it is one of many plain values, such as Python's RNG state, that are not worth an array each."""
    if isinstance(leaf, LazyTensor) or not path or not isinstance(path[-1], Index):
        return False
    return len(branch(tree, path[:-1])) > _LONG_LIST


def _key_metadata(key: Index | str) -> dict[str, Any]:
    return {"key": str(key), "key_type": SEQUENCE_KEY if isinstance(key, Index) else DICT_KEY}


def _value_type(leaf: Any) -> str:
    if leaf is None:
        return "None"
    if is_empty(leaf):
        return "Dict" if isinstance(leaf, dict) else type(leaf).__name__.capitalize()
    if isinstance(leaf, LazyTensor) and leaf.role.is_key:
        return "jax.Array"
    if isinstance(leaf, LazyTensor | np.generic):
        return "np.ndarray"  # so that a restore with no target takes no device's memory
    return "scalar"


def _step_metadata(handlers: str | dict[str, str]) -> bytes:
    now = time.time_ns()
    metadata = {
        "item_handlers": handlers,
        "metrics": {},
        "performance_metrics": {},
        "init_timestamp_nsecs": now,
        "commit_timestamp_nsecs": now,
        "custom_metadata": {},
    }
    return json.dumps(metadata).encode()
