"""Opens the folder of one Orbax pytree."""

import base64
import copy
import json
import re
from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

from bridge.core import limits
from bridge.core.errors import Damaged, parsing
from bridge.core.roles import Role
from bridge.core.tensor import LazyTensor
from bridge.core.tree import KeyPath, dotted, flatten, nest
from bridge.core.values import Faulty, Refused, entry_or_fault
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.flax_msgpack.parser import begins_as_state
from bridge.formats.folder import CheckpointFolder, read_json
from bridge.formats.manifest import Manifest
from bridge.formats.orbax import (
    ALL_LEAVES,
    ARRAYS,
    COMMITTED,
    CUSTOM,
    EMPTY,
    NAME,
    SHARDINGS,
    STEP,
    STEP_CUSTOM,
    TREE,
    V1_MARK,
    aggregate,
    ocdbt,
    plain_leaves,
    zarr,
)
from bridge.formats.orbax.schema import LeafType, Schema
from bridge.formats.recorded_tree import restore
from bridge.storage.byte_sources import ByteSource
from bridge.storage.store import Location

MARKERS = (STEP, COMMITTED, V1_MARK)
_ARRAY_KINDS = ("jax.Array", "np.ndarray")
_ARRAY_LIST = re.compile(r"process_\d+")


def is_tree(folder: Location) -> bool:
    """Whether a folder holds one pytree, as Orbax saves it now or did before it had `_METADATA`."""
    return (folder / TREE).is_file() or _has_aggregate(folder)


def read_tree(folder: CheckpointFolder) -> Checkpoint:
    """The pytree in this folder."""
    location = folder.location
    manifest = folder.manifest()
    folder.claim(*MARKERS)
    folder.claim_under(ARRAYS, _ARRAY_LIST)
    with parsing(location / TREE):
        step = step_metadata(folder)
        metadata = _json_in(folder, TREE)
        notes = [*uncarried(location / STEP, step), *uncarried(location / TREE, metadata)]
        manifest = with_custom(manifest, STEP_CUSTOM, step)
        manifest = with_custom(manifest, CUSTOM, metadata)
        leaves = _Leaves(folder, _schema(folder, metadata), manifest)
        tree = leaves.tree()
    if manifest.tree is None and plain_leaves.has_any(tree):
        manifest = replace(manifest, notes={**manifest.notes, ALL_LEAVES: True})
    tree = restore(manifest, tree, leaves.stored)
    return Checkpoint(
        location, NAME, tree, leaves.stored, manifest, folder.used, notes=tuple(notes), workspaces=folder.workspaces
    )


def step_metadata(folder: CheckpointFolder) -> dict[str, Any]:
    """What the folder's `_CHECKPOINT_METADATA` says, if it has one."""
    return _json_in(folder, STEP)


def with_custom(manifest: Manifest, note: str, metadata: dict[str, Any]) -> Manifest:
    """`manifest`, with the user's part of a pytree's or a step's `metadata` under `note`, if there is any."""
    custom = metadata.get("custom_metadata")
    if custom is None or custom == {}:
        custom = metadata.get("custom") or None  # its name in earlier releases
    if custom is None:
        return manifest
    return replace(manifest, notes={**manifest.notes, note: custom})


def uncarried(file: Location, metadata: dict[str, Any]) -> list[str]:
    """A warning of the metrics that Orbax saved in its metadata."""
    metrics = metadata.get("metrics")
    return [f"{file} holds metrics, which is not carried: {metrics!r:.200}."] if metrics else []


def _schema(folder: CheckpointFolder, metadata: Any) -> Schema:
    if TREE not in folder:
        return Schema()
    try:
        schema = Schema.parse(metadata)
    except (LookupError, TypeError, AttributeError, ValueError):
        from bridge.formats.orbax import fallback

        return fallback.read_schema(folder.location / TREE, metadata)
    entries = metadata["tree_metadata"]
    has_lost_path = () in schema.leaves and "()" not in entries
    if has_lost_path or len(schema.leaves) < len(entries):
        raise Damaged(folder.location / TREE, "a leaf has no path of its own")
    return schema


class _Leaves:
    """Opens the leaves of one pytree, and keeps its arrays by name in `stored`."""

    def __init__(self, folder: CheckpointFolder, schema: Schema, manifest: Manifest) -> None:
        self.stored: dict[str, LazyTensor] = {}
        self._folder = folder
        self._manifest = manifest
        if schema.in_database is None:
            schema = replace(schema, in_database=ocdbt.MANIFEST in folder)
        self._schema = schema
        get = ocdbt.DatabaseReader(folder).get if schema.in_database else self._file
        self._group = zarr.Group(folder, get, manifest, schema.is_sparse)
        self._roles = _random_keys(folder)
        self._shardings = _shardings(folder)

    def tree(self) -> Any:
        """The pytree, as `_METADATA` describes it or, before there was one, the msgpack file."""
        if TREE in self._folder:
            return nest(self._open_all())
        return aggregate.read(self._folder[aggregate.FILE], self._open_array)

    def _open_all(self) -> dict[tuple, Any]:
        """Every leaf that `_METADATA` lists, by its path."""
        described = _without_outgrown(self._schema.leaves)
        stored_paths = [path for path, leaf_type in described.items() if leaf_type.is_stored]
        uses = Counter(zarr.key_prefix(dotted(path)) for path in stored_paths)
        zarr.prefetch_metadata(self._group, map(dotted, stored_paths))
        strings = _json_in(self._folder, plain_leaves.STRINGS)
        if _has_aggregate(self._folder.location):
            self._folder.claim(aggregate.FILE)

        leaves: dict[tuple, Any] = {}
        for path, (kind, is_stored) in described.items():
            name = dotted(path)
            if not is_stored:
                leaves[path] = self._unstored(name, kind)
            elif uses[zarr.key_prefix(name)] > 1:
                leaves[path] = Refused("shares its name on disk with another leaf, so Orbax kept only one of them")
            elif kind == "string":
                text = plain_leaves.find_text(strings, name)
                leaves[path] = self._missing(name) if text is None else text
            elif kind == "scalar":
                leaves[path] = self._number(name)
            elif kind in _ARRAY_KINDS:
                leaves[path] = self._open_array(name)
            else:
                leaves[path] = self._of_unknown_kind(name, kind)
        return leaves

    def _open_array(self, name: str) -> LazyTensor | Refused:
        """The Zarr array of this name."""
        if not self._schema.in_database:
            self._folder.claim_under(name, zarr.FILES)
        array = entry_or_fault(zarr.read, self._group, name)
        if isinstance(array, LazyTensor):
            self.stored[name] = array
            array.role = self._roles.get(name, array.role)
            array.sharding = self._shardings.get(name) or array.sharding
        return array

    def _file(self, key: str) -> ByteSource | None:
        file = self._folder.locate(key)
        return file.open() if file.is_file() else None

    def _missing(self, name: str) -> Faulty:
        return Faulty.of(Damaged(self._folder.location, f"{name} is missing"))

    def _number(self, name: str) -> Any:
        """A leaf that was a Python number. Where there is a bridge.json, that has its type."""
        array = self._open_array(name)
        if not isinstance(array, LazyTensor) or array.shape or self._manifest.tree:
            return array
        return entry_or_fault(lambda: array.load().item())

    def _of_unknown_kind(self, name: str, kind: str) -> Any:
        """The array of this name if there is one, and otherwise whatever Orbax makes of the leaf."""
        array = self._open_array(name)
        return self._through_orbax(name, kind) if isinstance(array, Faulty) else array

    def _through_orbax(self, name: str, kind: str) -> Any:
        from bridge.formats.orbax import fallback

        return entry_or_fault(fallback.read_leaf, self._folder, self._schema, name, kind)

    def _unstored(self, name: str, kind: str) -> Any:
        """A leaf that has no array: an empty container, or a value in the msgpack file."""
        if kind in (*EMPTY, "NamedTuple"):
            return copy.copy(EMPTY.get(kind))
        if kind not in (*_ARRAY_KINDS, "scalar", "string") and aggregate.FILE not in self._folder:
            return self._through_orbax(name, kind)
        return entry_or_fault(self._aggregated_leaf, name)

    def _aggregated_leaf(self, name: str) -> Any:
        if name not in self._aggregated:
            raise Damaged(self._folder.location, f"{name} is missing from {aggregate.FILE}")
        return self._aggregated[name]

    @cached_property
    def _aggregated(self) -> dict[str, Any]:
        tree = aggregate.read(self._folder[aggregate.FILE], lambda name: None)
        return {dotted(path): leaf for path, leaf in flatten(tree).items()}


def _json_in(folder: CheckpointFolder, name: str) -> Any:
    return read_json(folder[name]) if name in folder else {}


def _has_aggregate(folder: Location) -> bool:
    file = folder / aggregate.FILE
    return file.is_file() and begins_as_state(file.open())


def _without_outgrown(leaves: dict[KeyPath, LeafType]) -> dict[KeyPath, LeafType]:
    """A container that was empty in one part of a partial save stays listed when a later part fills it."""
    parents = {path[:length] for path in leaves for length in range(min(len(path), limits.DEPTH))}
    return {path: leaf for path, leaf in leaves.items() if leaf.is_stored or path not in parents}


def _random_keys(folder: CheckpointFolder) -> dict[str, Role]:
    """The role of each typed PRNG key."""
    listing = f"{ARRAYS}/process_0"
    if listing not in folder:
        return {}
    roles = {}
    with parsing(folder.location / listing):
        for entry in read_json(folder[listing])["array_metadatas"]:
            array = entry["array_metadata"]
            name = array["param_name"]
            extension = array.get("ext_metadata") or {}
            if extension.get("random_key_impl"):
                roles[name] = Role.prng_key(str(extension["random_key_impl"]))
    return roles


def _shardings(folder: CheckpointFolder) -> dict[str, str]:
    """How each array was sharded when it was saved, in words."""
    if SHARDINGS not in folder:
        return {}
    described = {}
    with parsing(folder.location / SHARDINGS):
        for name, text in read_json(folder[SHARDINGS]).items():
            sharding = json.loads(text)
            spec = sharding.get("partition_spec", ())
            if any(spec):
                axes = ", ".join(map(repr, spec))
                mesh = "×".join(map(str, sharding["shape"]))
                described[name] = f"P({axes}) on {mesh}"
    try:
        return {base64.urlsafe_b64decode(name).decode(): text for name, text in described.items()}
    except ValueError:  # early releases did not encode the names
        return described
