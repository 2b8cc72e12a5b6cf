"""Opens an Orbax folder: one pytree, or a CheckpointManager's step of several items."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from bridge.core.errors import BridgeError, Damaged, Unfinished, parsing
from bridge.core.text import printable
from bridge.core.values import Faulty, Refused, entry_or_fault
from bridge.formats import hub
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.dcp import METADATA as DCP_METADATA
from bridge.formats.folder import CheckpointFolder, read_json
from bridge.formats.manifest import Manifest
from bridge.formats.orbax import (
    ALL_LEAVES,
    BOOKKEEPING,
    COMMITTED,
    CUSTOM,
    ITEMS,
    NAME,
    STEP,
    STEP_CUSTOM,
    TEMPORARY,
    TREE,
    ocdbt,
    random_keys,
)
from bridge.formats.orbax.pytree import MARKERS, is_tree, read_tree, step_metadata, uncarried, with_custom
from bridge.storage.store import Location

_JSON_FILES = ("metadata", "data.json")  # JsonSave in v0 and v1
_PARTIAL = re.compile(r"\.partial_save($|\.pending_)")  # in the names of a partial save and of its parts
_PROTO_FILE = "proto.pbtxt"
_UNKNOWN_ITEM = "is neither a pytree nor JSON, nor what any other handler of Orbax's own writes"
_TREE_HANDLERS = ("StandardCheckpointHandler", "PyTreeCheckpointHandler", "ArrayCheckpointHandler", "PyTreeHandler")


class _Unmarked(Unfinished):
    """A folder in a bucket that lacks Orbax's marker. Older releases wrote none on a disk, so it may yet be whole."""

    def __str__(self) -> str:
        folder, fault = self.args
        return printable(
            f"{folder} is incomplete: {fault}, so its save or its upload did not finish, or is still going on. If you "
            f"know it to be a whole copy of what an older Orbax saved on a disk, add an empty {COMMITTED} to it, as "
            "Orbax itself needs in a bucket, or download it."
        )


def is_partial(folder: Location) -> bool:
    """Whether the folder is a save that v1 builds up in parts, or one of those parts. Finalizing renames it."""
    return bool(_PARTIAL.search(folder.name))


def read(location: Location) -> Checkpoint:
    """The checkpoint in this folder. A step with one item is that item's tree."""
    folder = CheckpointFolder(location)
    resolved = location.resolve()
    if TEMPORARY in resolved.name or TEMPORARY in resolved.parent.name:
        raise Unfinished(location, "it is Orbax's temporary folder, so the save did not finish")
    if is_partial(resolved) or is_partial(resolved.parent):
        raise Unfinished(location, "it belongs to a partial save, for which `partial.finalize` has not been called")
    location.survey()
    with parsing(location / STEP):
        if step_metadata(folder).get("commit_timestamp_nsecs", 0) is None:
            raise Unfinished(location, "it was never committed, so the save did not finish")
    if _needs_marker(location) and COMMITTED not in folder:
        raise _Unmarked(location, f"it has no {COMMITTED}")
    if is_tree(location):
        return read_tree(folder)
    return _read_step(folder)


def _needs_marker(location: Location) -> bool:
    """A bucket shows a save object by object. A rename on a disk, or a commit on the Hub, shows it whole."""
    return location.store.is_remote and not hub.is_on_hub(str(location))


def is_step(folder: Location) -> bool:
    """Whether a folder has a step's metadata or pytrees for items, and is no pytree itself."""
    if is_tree(folder):
        return False
    return (folder / STEP).is_file() or any(is_tree(folder / name) for name in folder.folders())


def read_item(step: CheckpointFolder, name: str) -> Checkpoint:
    """One item of a step."""
    location = step.locate(name)
    if not location.is_folder():
        raise Damaged(step.location, f"the item {name} is missing")
    folder = CheckpointFolder(location, step.workspaces)
    if is_tree(location):
        return read_tree(folder)
    return _read_other(folder) or Checkpoint(location, NAME, Refused(f"is an Orbax item that {_UNKNOWN_ITEM}"), {})


def _read_other(folder: CheckpointFolder) -> Checkpoint | None:
    """What Orbax's handlers for anything but a pytree have written here, if it is one of theirs."""
    location = folder.location
    if ocdbt.MANIFEST in folder or Manifest.FILE in folder:
        raise Damaged(location, f"{TREE} is missing")
    folder.claim(*MARKERS)
    for file in _JSON_FILES:
        if file in folder:
            return Checkpoint(location, NAME, read_json(folder[file]), {}, files=folder.used)
    if _PROTO_FILE in folder:  # only the program has the message's class, so it stays text
        with parsing(location / _PROTO_FILE):
            return Checkpoint(location, NAME, folder[_PROTO_FILE].take().decode(), {}, files=folder.used)
    names = location.folders()
    if not names or not all(_is_item(location / name) for name in names):
        return None
    items = {name: entry_or_fault(read_item, folder, name) for name in names}
    composite = _with_items_custom(_joined(folder, Manifest(), items, []), items)
    return random_keys.as_restored(replace(composite, items=()))


def _read_lone_item(folder: CheckpointFolder, handler: str, metadata: dict[str, Any]) -> Checkpoint:
    """What a Checkpointer saved with one handler and no items, where that has left no pytree."""
    location = folder.location
    if handler.endswith(_TREE_HANDLERS):
        raise Damaged(location, f"{TREE} is missing")
    item = _read_other(folder)
    if item is None:
        raise BridgeError(f"{location} was saved by {handler:.200}, and {_UNKNOWN_ITEM}. Restore it with that handler.")
    notes = (*item.notes, *uncarried(location / STEP, metadata))
    return replace(item, manifest=with_custom(item.manifest, STEP_CUSTOM, metadata), notes=notes)


def _read_step(folder: CheckpointFolder) -> Checkpoint:
    location = folder.location
    with parsing(location / STEP):
        metadata = step_metadata(folder)
        listed = metadata.get("item_handlers") or {}
    if isinstance(listed, str):
        return _read_lone_item(folder, listed, metadata)
    if not isinstance(listed, dict):
        raise Damaged(location / STEP, "its item_handlers are neither a name nor an object")
    if ocdbt.MANIFEST in folder:  # then it is a pytree
        raise Damaged(location, f"{TREE} is missing")
    manifest = folder.manifest()
    folder.claim(*MARKERS)
    subfolders = [name for name in location.folders() if not name.startswith(".") and TEMPORARY not in name]
    candidates = [name for name in dict.fromkeys([*subfolders, *listed]) if name not in BOOKKEEPING]
    names = manifest.notes.get(ITEMS) or _item_names(folder, candidates, listed, subfolders)

    items = {name: entry_or_fault(read_item, folder, name) for name in names}
    step = _joined(folder, manifest, items, uncarried(location / STEP, metadata))
    if len(names) > 1 or ITEMS in manifest.notes:
        return _with_items_custom(replace(step, manifest=with_custom(manifest, STEP_CUSTOM, metadata)), items)
    (item,) = items.values()
    if isinstance(item, Faulty):
        raise item.error
    manifest = with_custom(item.manifest, STEP_CUSTOM, metadata)
    return replace(step, tree=item.tree, stored=item.stored, manifest=manifest, beside_strays=len(candidates) > 1)


def _with_items_custom(step: Checkpoint, items: dict[str, Checkpoint | Faulty]) -> Checkpoint:
    """`step` with the custom metadata that its pytrees agree on, or else with warnings. A tree has a place for one."""
    trees = [item for item in items.values() if isinstance(item, Checkpoint) and TREE in item.files]
    customs = [tree.manifest.notes.get(CUSTOM) for tree in trees]
    if customs and all(custom == customs[0] for custom in customs):
        return replace(step, manifest=with_custom(step.manifest, CUSTOM, {CUSTOM: customs[0]}))
    warnings = [
        f"{tree.location / TREE} holds custom_metadata, which is not carried: {custom!r:.200}. The items differ "
        "in it, so to keep it, convert that item by itself."
        for tree, custom in zip(trees, customs, strict=True)
        if custom is not None
    ]
    return replace(step, notes=(*step.notes, *warnings))


def _item_names(
    step: CheckpointFolder, candidates: list[str], listed: Collection[str], subfolders: list[str]
) -> list[str]:
    """The candidates that are items. Failing those, a pytree counts even under a name that a manager keeps."""
    names = [name for name in candidates if name in listed or _is_item(step.locate(name))]
    if not names:
        names = [name for name in subfolders if is_tree(step.location / name)]
    if not names:
        raise Damaged(step.location, f"{TREE} is missing")
    return names


def _is_item(folder: Location) -> bool:
    """Whether a folder that the step's metadata does not list holds a pytree or JSON all the same."""
    if is_tree(folder):
        return True
    signs = (ocdbt.MANIFEST, Manifest.FILE, *_JSON_FILES)
    has_sign = any((folder / sign).is_file() for sign in signs)
    return has_sign and not (folder / DCP_METADATA).exists()


def _joined(
    folder: CheckpointFolder, manifest: Manifest, items: dict[str, Checkpoint | Faulty], notes: list[str]
) -> Checkpoint:
    """The step as one checkpoint, with a top-level key for each item."""
    tree = {}
    stored = {}
    files = set(folder.used)
    for name, item in items.items():
        if isinstance(item, Faulty):
            tree[name] = item
            continue
        tree[name] = item.tree
        for key, tensor in item.stored.items():
            stored[f"{name}.{key}"] = tensor
        files.update(f"{name}/{file}" for file in item.files)
        notes = [*notes, *item.notes]
        if ALL_LEAVES in item.manifest.notes:
            manifest = replace(manifest, notes={**manifest.notes, ALL_LEAVES: True})
    return Checkpoint(
        folder.location,
        NAME,
        tree,
        stored,
        manifest,
        files=frozenset(files),
        notes=tuple(notes),
        items=tuple(items),
        workspaces=folder.workspaces,
    )
