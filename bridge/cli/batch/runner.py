"""Plans all the jobs of a batch, and then runs those that are due."""

import glob
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bridge.cli.batch import fingerprints, job_files
from bridge.core.budget import parse_size
from bridge.core.errors import BridgeError, Problems, Unfinished
from bridge.core.ranks import Ranks
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines, listed
from bridge.core.tree import dotted, flatten
from bridge.pipeline.convert import Conversion, Prepared
from bridge.pipeline.staging import clear_abandoned, clear_all_abandoned
from bridge.reports.results import Batch, Outcome
from bridge.types import ProgressCallback

_SETTLE_SECONDS = 1.0


@dataclass
class _Job:
    conversion: Conversion
    outcome: Outcome  # "planned" while it is due

    @property
    def path(self) -> Path:
        return _output(self.conversion)

    def end(self, status: str, note: str = "", seconds: float = 0.0) -> None:
        self.outcome = replace(self.outcome, status=status, note=note, seconds=seconds)


def _output(job: Conversion) -> Path:
    return Path(os.path.realpath(Path(job.destination, "" if job.step is None else str(job.step))))


def run(
    file: Path, workers: int, dry_run: bool, max_memory: str | None, ranks: Ranks, progress: ProgressCallback | None
) -> Batch:
    """`workers` jobs run at once, and share the memory. The ranks of a team share each job instead."""
    jobs = ranks.run_on_root(lambda: _planned(file, dry_run))
    due = [] if dry_run else [job for job in jobs if job.outcome.status == "planned"]
    workers = max(min(workers if ranks.size == 1 else 1, len(due)), 1)
    budget = (
        parse_size(max_memory) if max_memory else max((parse_size(job.conversion.max_memory) for job in due), default=1)
    )
    done, stop = [0] * len(due), threading.Event()
    total = sum(job.outcome.nbytes for job in due)

    def convert(number: int) -> None:
        def report(written: int, of: int) -> None:
            if stop.is_set():
                raise KeyboardInterrupt
            done[number] = written * due[number].outcome.nbytes // of
            if progress:
                progress(sum(done), total)

        job = due[number]
        share = max(min(parse_size(job.conversion.max_memory) if not max_memory else budget, budget // workers), 1)
        _convert(job, replace(job.conversion, max_memory=share), ranks, report)

    with ThreadPoolExecutor(workers) as pool:
        try:
            list(map(convert, range(len(due))) if workers == 1 else pool.map(convert, range(len(due))))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    return Batch(all(job.outcome.status != "failed" for job in jobs), tuple(job.outcome for job in jobs))


def _planned(file: Path, dry_run: bool) -> list[_Job]:
    asked = job_files.read(file)
    _check_destinations(asked.conversions)
    jobs = [_Job(job, Outcome(job.source, str(_output(job)), "planned")) for job in asked.conversions]
    for job in jobs:
        _attempt(job, partial(_plan, job, dry_run))
    if not dry_run:  # a killed run's source may be gone by now, so that no job goes to its destination any more
        for parent in {found for outputs in asked.destinations for found in glob.glob(os.path.dirname(outputs))}:
            clear_all_abandoned(Path(parent))
    skipped = [_Job(Conversion(name, ""), Outcome(name, "", "skipped", note=why)) for name, why in asked.skipped]
    return jobs + skipped


def _check_destinations(conversions: Sequence[Conversion]) -> None:
    problems, owners = Problems(), {}  # type: ignore[var-annotated]
    for job in conversions:
        if (other := owners.setdefault(_output(job), job)) is not job:
            fault = f"both {other.source} and {job.source} would write it. Put {{name}} or {{step}} in the destination."
            if other.source == job.source:
                fault = f"two jobs would write it from {job.source}. Give them different destinations."
            problems.add(str(_output(job)), fault)
    sources = {Path(os.path.realpath(job.source)): job for job in conversions}
    holders = {parent: job for source, job in sources.items() for parent in source.parents} | sources
    for path, job in owners.items():
        reader = holders.get(path, job)
        if reader is not job and job.overwrite and path.exists() and not fingerprints.is_ours(path, _item(job)):
            problems.add(str(path), f"overwriting it would destroy {reader.source}, another job's source.")
    for path in owners:
        if outer := next((parent for parent in path.parents if parent in owners), None):
            problems.add(str(path), f"it is inside another job's destination, {outer}. Put them side by side.")
    problems.raise_any("No job was run.")


def _item(job: Conversion) -> str | Sequence[str]:
    return () if job.step is None else job.item


def _is_done(job: Conversion) -> bool:
    return fingerprints.is_up_to_date(fingerprints.export_at(_output(job), _item(job)), job)


def _plan(job: _Job, dry_run: bool) -> None:
    if not dry_run and clear_abandoned(job.path):
        return job.end("skipped", "another run is writing it")
    job.conversion = replace(job.conversion, notes=fingerprints.notes_for(job.conversion))
    if _is_done(job.conversion):
        return job.end("skipped", "up to date")
    if fingerprints.is_ours(job.path, _item(job.conversion)):
        job.conversion = replace(job.conversion, overwrite=True)
    prepared = job.conversion.prepare(Ranks())
    _check_is_no_worse(prepared)
    plan = prepared.checked_plan(Ranks())
    if prepared.source.checkpoint:
        job.conversion.notes[fingerprints.SOURCES] = fingerprints.sources_of(prepared.source.checkpoint)
    deleting = [f"Overwriting deletes {listed(plan.deletes, 20)}."] if plan.deletes else []
    job.outcome = replace(job.outcome, nbytes=plan.nbytes, note="\n".join([*plan.notes, *deleting]))
    return None


def _check_is_no_worse(prepared: Prepared) -> None:
    """A trainer deletes an old step one file at a time, and what is left of it may still open."""
    job, source = prepared.conversion, prepared.source.checkpoint
    if source is None or (export := fingerprints.export_at(_output(job), _item(job))) is None:
        return
    old, new = _sizes(export.tree), _sizes(prepared.writer.tree)
    lost = [name for name, size in old.items() if new.get(name, -1) < size]
    if lost and (not any(new.values()) or fingerprints.has_lost_files(export, source)):
        raise BridgeError(
            f"The export is kept, since {job.source} no longer has all that it was made from: a new one would lack "
            f"all or part of {listed(folded_lines(lost))}. If that is meant, remove {export.path}."
        )
    if fingerprints.is_stand_in(export, source):
        raise BridgeError(
            f"The export is kept, since {job.source} no longer has all that it was made from: a new one would be of "
            f"{listed(fingerprints.sources_of(source))}. If that is meant, remove {export.path}."
        )


def _sizes(tree: Any) -> dict[str, int]:
    return {dotted(path): leaf.nbytes for path, leaf in flatten(tree).items() if isinstance(leaf, LazyTensor)}


def _convert(job: _Job, conversion: Conversion, ranks: Ranks, progress: ProgressCallback) -> None:
    def is_wanted() -> bool:
        """Another run may have got here since the jobs were planned."""
        return not clear_abandoned(job.path) and not _is_done(conversion)

    def work() -> None:
        try:
            if ranks.run_on_root(is_wanted):
                prepared = conversion.prepare(ranks)
                ranks.run_on_root(partial(_check_is_no_worse, prepared))
                report = prepared.run(ranks, progress)
                return job.end("done", "\n".join(report.notes), report.seconds)
        except BridgeError:
            if not _is_done(conversion):
                raise
        return job.end("skipped", "another run has it")

    _attempt(job, work)


def _attempt(job: _Job, work: Callable[[], None]) -> None:
    """A job's failure is its own. If its source is changing, it is left for the next run."""
    source = job.conversion.source
    before = None if source.startswith("hf://") else fingerprints.files(source)
    try:
        work()
    except Exception as error:
        if before and not isinstance(error, Unfinished) and time.time_ns() - max(at for *_, at in before) < 60e9:
            time.sleep(_SETTLE_SECONDS)
        is_writing = isinstance(error, Unfinished) and str(error).startswith(source)
        if is_writing or (before is not None and fingerprints.files(source) != before):
            job.end("skipped", "it is still being written")
        else:
            job.end("failed", str(error) if isinstance(error, BridgeError) else f"{type(error).__name__}: {error}")
