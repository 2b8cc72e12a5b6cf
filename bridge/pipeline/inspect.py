"""What a source holds: from its metadata alone, or with statistics of its values."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bridge.core import dtypes
from bridge.core.errors import Problems
from bridge.core.ranks import Ranks
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines, listed
from bridge.core.tree import Index, branch, dotted, flatten, labels
from bridge.core.values import Refused, raise_faults
from bridge.pipeline.audit import absent_chunks_in
from bridge.pipeline.global_arrays import align_global_arrays
from bridge.pipeline.measures import Spread, spread_of
from bridge.pipeline.scanning import scan
from bridge.pipeline.source import Source
from bridge.reports.results import Item, Statistics, Summary
from bridge.types import ProgressCallback

_LONGEST_VALUE = 40


def summarise(source: Source) -> Summary:
    """The entries of a source. Raises if one of them is damaged."""
    raise_faults(source.tree)
    items = _items(source.tree).values()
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


def summarise_values(source: Source, ranks: Ranks, progress: ProgressCallback | None) -> Summary:
    """The entries of a source, with statistics of each tensor. Collective. Raises if one of them is damaged."""
    summary = summarise(source)
    statistics = _statistics(source, ranks, progress)
    items = [replace(item, stats=statistics.get(path)) for path, item in _items(source.tree).items()]

    notes = [*summary.notes, *absent_chunks_in(source)]
    unsound = [item.name for item in items if item.stats and (item.stats.nan or item.stats.inf)]
    if unsound:
        notes.append(f"There is NaN or Inf in {listed(folded_lines(unsound), 10)}.")
    return replace(summary, entries=tuple(items), notes=tuple(dict.fromkeys(notes)))


def _statistics(source: Source, ranks: Ranks, progress: ProgressCallback | None) -> dict[tuple, Statistics]:
    """Those of every tensor that has values, by its path. Collective."""
    entries = flatten(align_global_arrays(source.tree, ranks))
    tensors = {path: leaf for path, leaf in entries.items() if isinstance(leaf, LazyTensor) and not leaf.abstract}
    names = labels(tensors)
    groups = {names[path]: (tensor,) for path, tensor in tensors.items()}
    try:
        found = scan(groups, lambda _, arrays: spread_of(arrays[0]), ranks, progress)
    finally:
        source.release()

    problems = Problems()
    for name, fault in found.faults.items():
        problems.add(name, fault.removeprefix(f"{name}: "))
    problems.raise_any("The statistics need every tensor's data.")

    statistics = {}
    for path, name in names.items():
        spread = found.tallies.get(name, Spread())
        statistics[path] = Statistics(spread.minimum, spread.maximum, spread.norm, *spread.non_finite)
    return statistics


def _items(tree: Any) -> dict[tuple, Item]:
    """An item for each leaf, but only one for a list of plain values."""
    entries = flatten(tree)
    plain_lists = _plain_lists(tree, entries)
    items: dict[tuple, Item] = {}
    for path, leaf in entries.items():
        parent = path[:-1]
        if isinstance(leaf, LazyTensor):
            items[path] = Item(dotted(path), leaf.shape, dtypes.name_of(leaf.dtype), leaf.nbytes, leaf.sharding)
        elif not path or parent not in plain_lists:
            items[path] = Item(dotted(path), value=describe_value(leaf))
        elif parent not in items:
            items[parent] = Item(dotted(parent), value=describe_value(branch(tree, parent)))
    return items


def _plain_lists(tree: Any, entries: Mapping[tuple, Any]) -> set[tuple]:
    """The paths of the lists and tuples that hold nothing but plain values."""
    counts: Counter[tuple] = Counter()
    for path, leaf in entries.items():
        if path and isinstance(path[-1], Index) and not isinstance(leaf, LazyTensor | Refused):
            counts[path[:-1]] += 1
    return {path for path, count in counts.items() if count == len(branch(tree, path))}


def describe_value(value: Any) -> str:
    """A plain value in a few words."""
    if isinstance(value, Refused):
        return f"refused: it {value.reason}"
    text = repr(value)
    if len(text) <= _LONGEST_VALUE:
        return text
    if isinstance(value, bytes | list | tuple):
        return f"{type(value).__name__} of {len(value):,}"
    return f"{text[: _LONGEST_VALUE - 1]}…"
