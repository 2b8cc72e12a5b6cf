"""Checks a checkpoint against its checksums, or two against each other."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bridge.core import executor
from bridge.core.dtypes import bits
from bridge.core.errors import BridgeError, InvalidValue
from bridge.core.executor import Block, Budget, Meter, Progress
from bridge.core.extents import Extent
from bridge.core.stored import Stored
from bridge.core.team import Team
from bridge.core.tensor import LazyTensor, Mosaic
from bridge.core.text import counted
from bridge.core.tree import dotted, flatten, is_empty
from bridge.core.unpacking import release_workspaces
from bridge.core.values import Refused
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.codec import same_value
from bridge.jobs.destinations import storable
from bridge.jobs.planning import Options, plan_for
from bridge.jobs.sources import Source, open_source
from bridge.mapping.draft import number
from bridge.mapping.rules import from_data
from bridge.reports.results import Report


def _extents(tensor: LazyTensor) -> Iterator[Extent]:
    if isinstance(tensor, Stored):
        yield tensor.extent
    for part in map(tensor.piece, range(len(tensor.starts))) if isinstance(tensor, Mosaic) else tensor.inputs:
        yield from _extents(part)


def audit(checkpoint: Checkpoint, options: Options, progress: Progress | None) -> tuple[list[str], list[str]]:
    """The faults in a checkpoint's stored bytes, and remarks."""
    tensors = {name: tensor for name, tensor in checkpoint.stored.items() if options.selection.wants(name)}
    meter = Meter(progress, sum(tensor.nbytes for tensor in tensors.values()))
    unchecked: set[str] = set()
    seen: set[Extent] = set()

    def check(name: str) -> str | None:
        try:
            for extent in _extents(tensors[name]):
                if extent not in seen:
                    seen.add(extent)
                    extent.audit()
                if not extent.checked:
                    unchecked.add(name)
        except BridgeError as error:
            return f"{name}: {error}"
        finally:
            meter.add(tensors[name].nbytes)
        return None

    faults = [fault for fault in executor.run(check, tensors, Budget.of()) if fault]
    notes = [f"No checksums are stored for {counted(len(unchecked), 'tensor')}, so a flipped bit there would not show."]
    refused = [dotted(path) for path, leaf in flatten(checkpoint.tree).items() if isinstance(leaf, Refused)]
    return faults, notes * bool(unchecked) + [
        f"{name} cannot be read, and was not checked." for name in refused if options.selection.wants(name)
    ]


def _by_name(tree: Any) -> dict[Any, Any]:
    """Entries by dotted name, so that a flat key matches a nested path. Alike names are told apart by their order."""
    entries: dict[str, Any] = {}
    for path, leaf in flatten(tree).items():
        name = dotted(path)
        while name in entries:
            name += "~"
        if not is_empty(leaf):
            entries[name] = leaf
    return entries


def compare(expected: Any, actual: Any, options: Options, progress: Progress | None) -> list[str]:
    """Every difference between two trees, by the bits of their tensors."""
    first, second = _by_name(expected), _by_name(actual)
    faults = [f"{name}: it is missing from the converted checkpoint." for name in first if name not in second]
    unwanted = replace(options.selection, subtree=None)
    faults += [
        f"{name}: the source has nothing for it." for name in second if name not in first and unwanted.wants(name)
    ]
    pairs: dict[str, LazyTensor] = {}
    for name in (name for name in first if name in second):
        one, other = first[name], second[name]
        if isinstance(one, LazyTensor) and isinstance(other, LazyTensor):
            if repr(one) == repr(other):
                pairs[name] = one
                continue
        elif isinstance(one, LazyTensor) or isinstance(other, LazyTensor):
            if number(one) is not None and number(one) == number(other):
                continue
        elif not isinstance(other, Refused) and same_value(one, other):
            continue
        faults.append(f"{name}: it should be {one!r:.60}, and is {other!r:.60}.")

    budget = Budget.of()
    blocks = executor.blocks(pairs, {name: executor.block_shape(tensor, budget) for name, tensor in pairs.items()})
    meter = Meter(progress, sum(block.nbytes for block in blocks))

    def check(block: Block) -> str | None:
        try:
            differs = bits(block.load()) != bits(block._replace(tensor=second[block.name]).load(slot=1))
        except BridgeError as error:
            return str(error)
        meter.add(block.nbytes)
        if not differs.any():
            return None
        at = np.add(np.unravel_index(differs.argmax(), differs.shape), block.box.start).astype(int).tolist()
        return f"{block.name}: the bits differ, first at {at}."

    found = {
        block.name: fault
        for block, fault in reversed(list(zip(blocks, executor.run_blocks(check, blocks, budget), strict=True)))
        if fault
    }
    return faults + list(reversed(found.values()))


def verify(given: Any, converted: Any, like: Any, options: Options, progress: Progress | None) -> Report:
    started, team = time.perf_counter(), Team()
    source = open_source(given, team)
    other = None if converted is None else open_source(converted, team)
    subject = other or source
    try:
        if other is None and source.checkpoint is None:
            raise InvalidValue("A state in memory has no checksums. Give a path, or a second state to compare it with.")
        faults, notes = (
            audit(subject.checkpoint, Options() if other else options, progress) if subject.checkpoint else ([], [])
        )
        if other and not faults:
            expected, actual = _expected(
                source, other, None if like is None else open_source(like, team, "like"), options
            )
            faults, notes = compare(expected, actual, options, progress), []
    finally:
        release_workspaces()
    tensors = [leaf for leaf in flatten(subject.tree).values() if isinstance(leaf, LazyTensor)]
    format = subject.checkpoint.format if subject.checkpoint else "memory"
    amount = len(tensors), sum(tensor.nbytes for tensor in tensors), time.perf_counter() - started
    return Report(
        not faults, source.label, other.label if other else None, format, *amount, tuple(faults), tuple(notes)
    )


def _expected(source: Source, other: Source, like: Source | None, options: Options) -> tuple[Any, Any]:
    """What converting `source` would give, and what `other` has. Its bridge.json supplies what is not given."""
    origin = other.checkpoint and other.checkpoint.manifest.origin
    own = source.checkpoint and source.checkpoint.manifest.origin
    if origin and not (own and own.rules == origin.rules and source.side == other.side):
        options = replace(
            options, rules=options.rules or from_data(origin.rules), direction=options.direction or origin.direction
        )
        like = like or (other if origin.had_like else None)
    planned = plan_for(source, other.side or source.side, like, options)
    return storable(planned.tree, "orbax"), other.tree if other.checkpoint else storable(other.tree, "orbax")
