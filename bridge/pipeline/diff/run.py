"""Opens two sides, pairs their entries, and streams each pair of tensors."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bridge.core.ranks import Ranks, Reach
from bridge.core.text import folded_lines, listed
from bridge.pipeline.audit import absent_chunks_in
from bridge.pipeline.diff import verdicts
from bridge.pipeline.diff.matches import Match
from bridge.pipeline.diff.pairing import pair_sides
from bridge.pipeline.ends import in_whole_shape, open_ends, reading_beside
from bridge.pipeline.global_arrays import align_global_arrays
from bridge.pipeline.live_ranks import prefer_first_holders
from bridge.pipeline.measures import Gap, Tolerance, gap_between
from bridge.pipeline.participants import ranks_for
from bridge.pipeline.plan import Options
from bridge.pipeline.scanning import Group, Scan, scan
from bridge.pipeline.source import Source
from bridge.reports.difference import Delta, Difference, Verdict
from bridge.storage.urls import is_path
from bridge.types import ProgressCallback

_UNPAIRED = (Verdict.SHAPE, Verdict.ONLY_A, Verdict.ONLY_B)


def run_diff(
    a: Any, b: Any, options: Options, tolerance: Tolerance, progress: ProgressCallback | None, group: Any = None
) -> Difference:
    """Compare the values of `a` and `b`. Collective, if either is sharded live state."""
    started = time.perf_counter()
    ranks = ranks_for([side for side in (a, b) if not is_path(side)], group, reach=Reach.ROOT)
    options = ranks.run_checked(options.collected)
    first, second = _open_sides(a, b, options, ranks)
    try:
        options = ranks.run_checked(lambda: options.with_preset(first, second))
        matching = ranks.run_checked(lambda: pair_sides(first, second, options))
        matches = _by_key(matching.matches)
        pairs = ranks.run_checked(lambda: _tensor_pairs(matches, options))
        ranks.agree({key: repr(pair) for key, pair in pairs.items()})
        found = scan(pairs, lambda _, arrays: gap_between(arrays[0], arrays[1], tolerance), ranks, progress)
        # Plain values are the first rank's, as `convert` writes them.
        entries = ranks.run_on_root(lambda: [_entry(key, match, pairs, found) for key, match in matches.items()])
        notes = [*options.remarks, *_notes_on(first), *_notes_on(second), *matching.notes, *_non_finite_notes(entries)]
    finally:
        first.release()
        second.release()
    if any(entry.status in _UNPAIRED for entry in entries):
        notes += matching.advice
    return Difference(
        ok=all(entry.ok for entry in entries),
        a=first.label,
        b=second.label,
        atol=float(tolerance.atol),
        rtol=float(tolerance.rtol),
        tensors=len(pairs),
        nbytes=sum(tensor.nbytes for _, tensor in pairs.values()),
        seconds=time.perf_counter() - started,
        entries=tuple(entries),
        notes=tuple(dict.fromkeys(notes)),
    )


def _open_sides(a: Any, b: Any, options: Options, ranks: Ranks) -> tuple[Source, Source]:
    """Collective. Beside all that a trainer saved, a checkpoint that is only weights has them under "model"."""
    first, _ = open_ends(a, None, options, ranks, options.selection)
    beside = replace(options, reading=reading_beside(first, options.reading))
    second, _ = open_ends(b, None, beside, ranks, options.selection)
    for side, other in ((first, second), (second, first)):
        if other.run and side.checkpoint and not side.is_part_of_run:
            side.tree = in_whole_shape(side.checkpoint)
        side.tree = align_global_arrays(side.tree, ranks)
        prefer_first_holders(side, ranks)
    return first, second


def _by_key(matches: Sequence[Match]) -> dict[str, Match]:
    """The matches under keys that are the same on every rank. A name is not enough, since a tensor may be split."""
    keyed: dict[str, Match] = {}
    for match in matches:
        key = " → ".join(dict.fromkeys(half.label for half in match.halves))
        while key in keyed:
            key += "~"
        keyed[key] = match
    return keyed


def _tensor_pairs(matches: dict[str, Match], options: Options) -> dict[str, Group]:
    dtype = options.request().dtype
    pairs = {key: verdicts.tensors_of(match, dtype) for key, match in matches.items()}
    return {key: pair for key, pair in pairs.items() if pair}


def _entry(key: str, match: Match, pairs: dict[str, Group], found: Scan[Gap]) -> Delta:
    if key not in pairs:
        return verdicts.unmeasured(match)
    if key in found.faults:
        return verdicts.unreadable(match, found.faults[key].removeprefix(f"{key}: "))
    return verdicts.measured(match, pairs[key][0].box.size, found.tallies.get(key, Gap()))


def _notes_on(side: Source) -> list[str]:
    return [*side.notes, *absent_chunks_in(side)]


def _non_finite_notes(entries: Sequence[Delta]) -> list[str]:
    """A warning of what agrees, and is still not finite."""
    names = [entry.name for entry in entries if entry.ok and entry.b and (entry.b.nan or entry.b.inf)]
    if not names:
        return []
    return [f"Both sides have NaN or Inf, at the same places, in {listed(folded_lines(names), 10)}."]
