"""What a source holds, from its metadata alone."""

from typing import Any

from bridge.core import dtypes
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Index, KeyPath, branch, dotted, flatten
from bridge.core.values import Refused, raise_faults
from bridge.pipeline.source import Source
from bridge.reports.results import Item, Summary


def _describe(value: Any) -> str:
    if isinstance(value, Refused):
        return f"refused: it {value.reason}"
    if isinstance(value, bytes | list | tuple) and len(repr(value)) > 40:
        return f"{type(value).__name__} of {len(value):,}"
    return text if len(text := repr(value)) <= 40 else f"{text[:39]}…"


def summarise(source: Source) -> Summary:
    raise_faults(source.tree)
    entries = flatten(source.tree)
    special = {path[:-1] for path, leaf in entries.items() if isinstance(leaf, LazyTensor | Refused)}
    items: dict[KeyPath, Item] = {}
    for path, leaf in entries.items():
        if isinstance(leaf, LazyTensor):
            items[path] = Item(dotted(path), leaf.shape, dtypes.name_of(leaf.dtype), leaf.nbytes, leaf.sharding)
            continue
        if path and isinstance(path[-1], Index) and path[:-1] not in special:  # a list of plain values is one entry
            siblings = branch(source.tree, path[:-1])
            if path[:-1] in items:
                continue
            if all((*path[:-1], position) in entries for position in range(len(siblings))):
                path, leaf = path[:-1], siblings
        items[path] = Item(dotted(path), value=_describe(leaf))
    tensors = [item for item in items.values() if item.shape is not None]
    origin = source.checkpoint and source.checkpoint.manifest.origin
    notes = source.notes
    if origin and origin.direction:
        notes += ("Its bridge.json has the way back to the checkpoint that it was made from.",)
    format = source.checkpoint.format if source.checkpoint else "memory"
    return Summary(
        source.label, format, len(tensors), sum(item.nbytes for item in tensors), tuple(items.values()), notes
    )
