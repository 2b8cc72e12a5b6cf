"""What a source holds, from its metadata alone."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from bridge.core import dtypes
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Index, branch, dotted, flatten
from bridge.core.values import Refused, raise_faults
from bridge.pipeline.source import Source
from bridge.reports.results import Item, Summary

_LONGEST_VALUE = 40


def summarise(source: Source) -> Summary:
    """The entries of a source. Raises if one of them is damaged."""
    raise_faults(source.tree)
    items = _items(source.tree)
    tensors = [item for item in items if item.shape is not None]
    notes = source.notes
    if source.checkpoint:
        origin = source.checkpoint.manifest.origin
        if origin and origin.direction:
            notes += ("Its bridge.json has the way back to the checkpoint that it was made from.",)
    return Summary(
        source=source.label,
        format=source.format,
        tensors=len(tensors),
        nbytes=sum(item.nbytes for item in tensors),
        entries=tuple(items),
        notes=notes,
    )


def _items(tree: Any) -> list[Item]:
    """An item for each leaf, but only one for a list of plain values."""
    entries = flatten(tree)
    plain_lists = _plain_lists(tree, entries)
    items: dict[tuple, Item] = {}
    for path, leaf in entries.items():
        parent = path[:-1]
        if isinstance(leaf, LazyTensor):
            items[path] = Item(dotted(path), leaf.shape, dtypes.name_of(leaf.dtype), leaf.nbytes, leaf.sharding)
        elif not path or parent not in plain_lists:
            items[path] = Item(dotted(path), value=_describe(leaf))
        elif parent not in items:
            items[parent] = Item(dotted(parent), value=_describe(branch(tree, parent)))
    return list(items.values())


def _plain_lists(tree: Any, entries: Mapping[tuple, Any]) -> set[tuple]:
    """The paths of the lists and tuples that hold nothing but plain values."""
    counts: Counter[tuple] = Counter()
    for path, leaf in entries.items():
        if path and isinstance(path[-1], Index) and not isinstance(leaf, LazyTensor | Refused):
            counts[path[:-1]] += 1
    return {path for path, count in counts.items() if count == len(branch(tree, path))}


def _describe(value: Any) -> str:
    if isinstance(value, Refused):
        return f"refused: it {value.reason}"
    text = repr(value)
    if len(text) <= _LONGEST_VALUE:
        return text
    if isinstance(value, bytes | list | tuple):
        return f"{type(value).__name__} of {len(value):,}"
    return f"{text[: _LONGEST_VALUE - 1]}…"
