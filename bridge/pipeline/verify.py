"""Checks a checkpoint against its checksums, or two against each other."""

import itertools
import time
from dataclasses import dataclass, field, replace
from typing import Any

from bridge.core.errors import InvalidValue
from bridge.core.ranks import Ranks, Reach
from bridge.core.tensor import LazyTensor, roots
from bridge.core.text import counted, folded_lines, listed
from bridge.core.tree import dotted, flatten
from bridge.core.values import Refused, raise_faults
from bridge.formats.checkpoint import Checkpoint
from bridge.pipeline.audit import absent_chunk_notes, absent_chunks_in, audit
from bridge.pipeline.differences import Pairs, by_name, differences, pair_up
from bridge.pipeline.ends import open_adapter_whole, open_ends, reading_beside
from bridge.pipeline.global_arrays import align_global_arrays
from bridge.pipeline.live_ranks import prefer_first_holders
from bridge.pipeline.output_config import changed_copy_notes
from bridge.pipeline.participants import ranks_for
from bridge.pipeline.plan import Options, plan_for
from bridge.pipeline.source import Source, open_source
from bridge.pipeline.storable import storable, storable_plan
from bridge.planning.builder import has_value
from bridge.planning.provenance import Provenance
from bridge.planning.result import Planned
from bridge.planning.selection import Selection
from bridge.reports.results import Report
from bridge.rules.rule_lists import from_data
from bridge.storage.urls import is_path
from bridge.types import ProgressCallback


@dataclass
class _Findings:
    """The tensors that a check covered, what is wrong, and what it could not cover."""

    checked: list[LazyTensor]
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def run_verification(
    given: Any, converted: Any, like: Any, options: Options, progress: ProgressCallback | None, group: Any = None
) -> Report:
    """Check `given` against its checksums, or against `converted`. Collective, if either is sharded live state."""
    started = time.perf_counter()
    ranks = ranks_for([side for side in (given, converted) if not is_path(side)], group, reach=Reach.ROOT)
    options = ranks.run_checked(options.collected)
    live_selection = None if is_path(given) else options.selection
    source, template = open_ends(given, None if converted is None else like, options, ranks, live_selection)
    other = None
    try:
        if converted is not None:
            other = _open_converted(converted, source, template, ranks)
            open_adapter_whole(other, source, options, ranks)
            findings = _check_conversion(source, other, template, options, ranks, progress)
        elif source.checkpoint:
            findings = _check_stored(replace(source.checkpoint, tree=source.tree), options.selection, progress)
        else:
            raise InvalidValue("A state in memory has no checksums. Give a path, or a second state to compare it with.")
    finally:
        source.release()
        if other:
            other.release()
    subject = other or source
    if subject.checkpoint:
        findings.notes += changed_copy_notes(subject.checkpoint)
    return Report(
        ok=not findings.faults,
        source=source.label,
        destination=other.label if other else None,
        format=subject.format,
        tensors=len(findings.checked),
        nbytes=sum(tensor.nbytes for tensor in findings.checked),
        seconds=time.perf_counter() - started,
        problems=tuple(findings.faults),
        notes=tuple(dict.fromkeys(findings.notes)),
    )


def _open_converted(converted: Any, source: Source, like: Source | None, ranks: Ranks) -> Source:
    """An output is read as the `like` that it was modelled on, and else as its source."""
    reading = like.reading if like and like.run else reading_beside(source, source.reading)
    return open_source(converted, ranks, reading=reading)


def _tensors(tree: Any) -> list[LazyTensor]:
    return [leaf for leaf in flatten(tree).values() if isinstance(leaf, LazyTensor)]


def _check_stored(checkpoint: Checkpoint, selection: Selection, progress: ProgressCallback | None) -> _Findings:
    tree, left_out, idle_globs = selection.apply(checkpoint.tree)
    raise_faults(tree)
    selected = set(_tensors(tree))
    stored = {name: t for name, t in checkpoint.stored.items() if name not in left_out or t in selected}
    result = audit(stored, progress)
    notes = [*checkpoint.notes, *idle_globs, *absent_chunk_notes(stored, str(checkpoint.location))]
    if result.unchecked:
        count = counted(len(result.unchecked), "tensor")
        notes.append(f"No checksums are stored for {count}, so a flipped bit there would not show.")
    refused = {dotted(path): leaf for path, leaf in flatten(tree).items() if isinstance(leaf, Refused)}
    unread = [f"{name or 'The checkpoint'} was not checked: it {leaf.reason}." for name, leaf in refused.items()]
    if refused and not selected:  # so no tensor was checked at all
        return _Findings([], [*result.faults, *unread], notes)
    return _Findings(_tensors(tree), result.faults, notes + folded_lines(unread))


def _check_conversion(
    source: Source,
    other: Source,
    like: Source | None,
    options: Options,
    ranks: Ranks,
    progress: ProgressCallback | None,
) -> _Findings:
    """Check `other` against its checksums, and then against what converting `source` gives."""
    for side in (source, other):
        side.tree = align_global_arrays(side.tree, ranks)
        prefer_first_holders(side, ranks)
    notes = [*source.notes, *other.notes]
    if other.checkpoint:
        damage = _audit_together(other.checkpoint, ranks, progress)
        if damage:
            return _Findings(_tensors(other.tree), damage, notes)
        notes += absent_chunks_in(other)

    pairs, findings = ranks.run_checked(lambda: _match(source, other, like, options))
    faults = ranks.all_gather(findings.faults)[0]  # `convert` writes the first rank's plain values
    faults += differences(pairs, ranks, progress)
    return _Findings(findings.checked, faults, notes + findings.notes)


def _audit_together(checkpoint: Checkpoint, ranks: Ranks, progress: ProgressCallback | None) -> list[str]:
    """The damage in a checkpoint, of which each rank reads a part. Collective."""
    raise_faults(checkpoint.tree)
    own = dict(list(checkpoint.stored.items())[ranks.rank :: ranks.size])
    faults_by_rank = ranks.run_and_gather(lambda: audit(own, progress).faults)
    return list(itertools.chain(*faults_by_rank))


def _match(source: Source, other: Source, like: Source | None, options: Options) -> tuple[Pairs, _Findings]:
    """The tensors to compare, and all that can be found without reading them."""
    planned = _expected(source, other, like, options)
    expected, origin = storable_plan(planned, "orbax")
    actual = other.tree if other.checkpoint else storable(other.tree, "orbax")
    is_selected = replace(options.selection, subtree=None).wants
    pairs, faults = pair_up(by_name(expected), by_name(actual), is_selected)
    checked = [tensor for tensor, _ in pairs.values()]

    notes = list(planned.notes)
    if source.checkpoint and source.checkpoint.format == "orbax":
        used = {root for tensor in checked for root in roots(tensor)}
        arrays = {name: tensor for name, tensor in source.checkpoint.stored.items() if tensor in used}
        notes += absent_chunk_notes(arrays, source.label)
    kept = _check_kept(planned, origin, other)
    return pairs, _Findings(checked, faults + kept.faults, notes + kept.notes)


def origin_of(source: Source) -> Provenance | None:
    """What a checkpoint remembers of the one that it was converted from."""
    return source.checkpoint.manifest.origin if source.checkpoint else None


def _expected(source: Source, other: Source, like: Source | None, options: Options) -> Planned:
    """What converting `source` would give. The bridge.json of `other` supplies what is not given."""
    origin = origin_of(other)
    options = options.with_preset(source, like or other)
    if origin and not is_copy(source, other):
        rules = options.rules or from_data(origin.rules)
        options = replace(options, rules=rules, direction=options.direction or origin.direction)
        if like is None and origin.had_like:
            like = other
    elif like is None and other.run and not source.run:
        like = other
    return plan_for(source, other.side or source.side, like, options, written=True)


def is_copy(source: Source, other: Source) -> bool:
    """Whether `other` has only kept the source's own way back, so that its rules were applied already."""
    own = origin_of(source)
    copied = origin_of(other)
    if own is None or copied is None:
        return False
    return own.rules == copied.rules and source.side == other.side


def _check_kept(planned: Planned, origin: Provenance | None, other: Source) -> _Findings:
    """Compare the entries that have no place in the converted tree, and that only its bridge.json holds."""
    names = {entry.source.replace("/", ".") for entry in planned.entries if entry.status == "stored" and entry.source}
    if not names or origin is None:
        return _Findings([])
    recorded = origin_of(other)
    if not recorded:
        unchecked = listed(folded_lines(sorted(names)), 10)
        return _Findings([], notes=[f"{other.label} has no place for {unchecked}, which were not checked."])

    expected = _values_in(origin)
    actual = _values_in(recorded)
    wanted = [name for name in expected if name in actual or _is_under(name.replace("/", "."), names)]
    pairs, faults = pair_up({name: expected[name] for name in wanted}, actual, lambda name: False)
    return _Findings([], [f"In bridge.json, {fault}" for fault in faults + differences(pairs, Ranks(), None)])


def _values_in(origin: Provenance) -> dict[str, Any]:
    return {name: leaf for name, leaf in by_name(origin.tree).items() if has_value(leaf)}


def _is_under(name: str, branches: set[str]) -> bool:
    steps = name.split(".")
    return any(".".join(steps[:depth]) in branches for depth in range(1, len(steps) + 1))
