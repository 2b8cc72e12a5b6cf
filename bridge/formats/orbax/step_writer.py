"""Writes a folder of items: a CheckpointManager's step, or a checkpoint in the layout of Orbax's v1."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bridge.core.blocks import Block
from bridge.core.errors import BridgeError
from bridge.core.tree import children
from bridge.formats.base import WriteRequest
from bridge.formats.manifest import Manifest
from bridge.formats.orbax import ALL_LEAVES, BOOKKEEPING, COMMITTED, CUSTOM, ITEMS, TEMPORARY, V1_MARK, marks
from bridge.formats.orbax.writer import FILE_NAME, TreeWriter
from bridge.formats.writer import (
    Content,
    Edition,
    Encoded,
    Footprint,
    Place,
    Receipts,
    Room,
    Switch,
    Writer,
    joined,
    receipts_within,
)

_TAKEN_IN_A_STEP = (Manifest.FILE, COMMITTED, V1_MARK, *BOOKKEEPING)


class StepWriter(Writer):
    """Writes the whole tree as one item, or an item for each of its top-level keys."""

    def __init__(self, request: WriteRequest, item: str | Sequence[str]) -> None:
        manifest = request.manifest
        self._is_v1 = request.orbax.is_v1
        self._own_manifest = None
        if isinstance(item, str):
            _check_item_names([item])
            self._items = {item: TreeWriter(request, is_item=True)}
        else:
            keys = _top_level_keys(request.tree, list(item))
            self._items = {key: TreeWriter(_branch(request, key), is_item=True) for key in keys}
            self._own_manifest = replace(manifest, notes={**manifest.notes, ITEMS: keys})

        # An attempt that resumes must agree with the earlier one on what the items note, too.
        of_items = {name: writer.manifest.notes for name, writer in self._items.items()}
        super().__init__(request.tree, replace(manifest, notes={**manifest.notes, ITEMS: of_items}), request.budget)
        self.warnings = [warning for writer in self._items.values() for warning in writer.warnings]
        self.footprint = Footprint(items=tuple(self._items), switch=self._switch())
        for name, writer in self._items.items():
            for key, tensor in writer.tensors.items():
                self.tensors[f"{name}/{key}"] = tensor
                self.shapes[f"{name}/{key}"] = writer.shapes[key]

    def place(self, block: Block, edition: Edition) -> Place | Room:
        """Where its item puts it."""
        name, _, key = block.name.partition("/")
        return self._items[name].place(block._replace(name=key), edition).under(name)

    def encode(self, block: Block, data: np.ndarray) -> Encoded:
        """What its item stores for it."""
        name, _, key = block.name.partition("/")
        return self._items[name].encode(block._replace(name=key), data)

    def finish(self, receipts: Receipts, edition: Edition) -> Iterator[Content]:
        """Each item's metadata, and then the marks of a committed step."""
        for name, writer in self._items.items():
            own = {key: receipts_within(name, receipts[f"{name}/{key}"]) for key in writer.tensors}
            for content in writer.finish(own, edition):
                yield content.under(name)
        if self._own_manifest:
            yield Content(Manifest.FILE, self._own_manifest.dumps().encode())
        if self._is_v1:
            yield marks.V1
        handler = marks.V1_HANDLER if self._is_v1 else marks.STANDARD_HANDLER
        yield marks.step_metadata(dict.fromkeys(self._items, handler), self.manifest)
        yield marks.COMMIT

    def _switch(self) -> Switch | None:
        """That of the item, if the whole tree is one. Several would each need a write."""
        if self._own_manifest:
            return None
        ((name, writer),) = self._items.items()
        switch = writer.footprint.switch
        if switch is None:
            return None
        return Switch(joined(name, switch.file), {joined(name, file): data for file, data in switch.same.items()})


def _branch(request: WriteRequest, key: str) -> WriteRequest:
    """The request for the item of one top-level key. Only a pytree has a place for a pytree's custom metadata."""
    notes = {name: note for name, note in request.manifest.notes.items() if name in (CUSTOM, ALL_LEAVES)}
    shards = {path[1:]: shard for path, shard in request.shards.items() if path[0] == key}
    return replace(request, tree=request.tree[key], manifest=Manifest(notes=notes), shards=shards)


def _check_item_names(names: Sequence[str]) -> None:
    for name in names:
        if name in _TAKEN_IN_A_STEP or TEMPORARY in name:
            raise BridgeError(f"{name!r} cannot name an item, since it has a meaning in a step. Choose another name.")
        if not FILE_NAME.fullmatch(name):
            raise BridgeError(f"{name!r} cannot name an item. Use letters, digits, '_' and '-'.")


def _top_level_keys(tree: Any, items: list[str]) -> list[Any]:
    """The tree's keys in its own order, once they are found to be these items."""
    _check_item_names(items)
    keys = [key for key, _ in children(tree) or ()]
    if set(keys) != set(items):
        raise BridgeError(f"The items {items} must be the tree's top-level keys, which are {keys}.")
    return keys
