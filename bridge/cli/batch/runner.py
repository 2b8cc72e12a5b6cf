"""Plans all the jobs of a batch, and then runs those that are due."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bridge.cli.batch import fingerprints, job_files, leftovers
from bridge.cli.batch.inputs import Input, Inputs, Listing
from bridge.core.budget import parse_size
from bridge.core.errors import BridgeError, Problems, StoreFailure, Unfinished
from bridge.core.ranks import Ranks
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines, listed
from bridge.core.tree import dotted, flatten
from bridge.formats.hub import is_on_hub
from bridge.pipeline.convert import Conversion, Prepared
from bridge.reports.results import Batch, Outcome
from bridge.storage.locate import is_url, locate
from bridge.storage.store import Location
from bridge.storage.urls import redacted
from bridge.types import PathLike, ProgressCallback

_SETTLE_SECONDS = 1.0  # how long to watch a source that failed, to see whether it is still changing
_RECENT_NANOSECONDS = 60 * 10**9  # a source that is older than this is not watched
_CHECKS_AT_ONCE = 16  # in a bucket, where telling that a job is up to date is a dozen requests in a row


@dataclass
class _Job:
    """One conversion of a batch, and how it has gone so far. Its outcome is "planned" while it is due."""

    conversion: Conversion
    outcome: Outcome

    def end(self, status: str, note: str = "", seconds: float = 0.0) -> None:
        """Record how the job ended."""
        self.outcome = replace(self.outcome, status=status, note=note, seconds=seconds)


def _output(job: Conversion) -> Location:
    """Where the output goes. Each call gives a location that has listed nothing yet."""
    location = locate(job.destination)
    if job.step is not None:
        location /= job.orbax.step_name(job.step)
    return location.resolve()


def run(
    file: PathLike,
    workers: int,
    dry_run: bool,
    max_memory: str | None,
    ranks: Ranks,
    progress: ProgressCallback | None,
) -> Batch:
    """Run the jobs in `file` that are due. Collective.

    `workers` jobs run at once, and share the memory. Several ranks share each job instead.
    """
    jobs = ranks.run_on_root(lambda: _planned(file, dry_run))
    due = [] if dry_run else [job for job in jobs if job.outcome.status == "planned"]
    if ranks.size > 1:
        workers = 1
    _Run(due, workers, max_memory, ranks, progress).convert_all()

    outcomes = tuple(job.outcome for job in jobs)
    ok = all(outcome.status != "failed" for outcome in outcomes)
    return Batch(ok, outcomes)


class _Run:
    """The jobs that are due, with the threads, the memory and the progress bar that they share."""

    def __init__(
        self,
        jobs: Sequence[_Job],
        workers: int,
        max_memory: str | None,
        ranks: Ranks,
        progress: ProgressCallback | None,
    ) -> None:
        self._jobs = jobs
        self._workers = max(min(workers, len(jobs)), 1)
        if max_memory:
            self._memory_limits = [parse_size(max_memory)] * len(jobs)
        else:
            self._memory_limits = [parse_size(job.conversion.max_memory) for job in jobs]
        self._memory_per_worker = max(self._memory_limits, default=1) // self._workers
        self._ranks = ranks
        self._progress = progress
        self._bytes_done = [0] * len(jobs)
        self._total_bytes = sum(job.outcome.nbytes for job in jobs)
        self._stop = threading.Event()

    def convert_all(self) -> None:
        """Run every job. If this thread is interrupted, the others stop at their next block."""
        numbers = range(len(self._jobs))
        if self._workers == 1:
            for number in numbers:
                self._run_job(number)
            return
        with ThreadPoolExecutor(self._workers) as pool:
            try:
                list(pool.map(self._run_job, numbers))
            finally:
                self._stop.set()
                pool.shutdown(cancel_futures=True)

    def _run_job(self, number: int) -> None:
        job = self._jobs[number]
        memory = min(self._memory_limits[number], self._memory_per_worker)
        conversion = replace(job.conversion, max_memory=max(memory, 1))
        progress = partial(self._report, number)
        _attempt(job, lambda _: _convert(job, conversion, self._ranks, progress))

    def _report(self, number: int, written: int, total: int) -> None:
        if self._stop.is_set():
            raise KeyboardInterrupt
        planned_bytes = self._jobs[number].outcome.nbytes
        self._bytes_done[number] = written * planned_bytes // total
        if self._progress:
            self._progress(sum(self._bytes_done), self._total_bytes)


def _planned(file: PathLike, dry_run: bool) -> list[_Job]:
    """Every job in `file`. Those that are not due have ended already."""
    asked = job_files.read(file)
    _check_destinations(asked.conversions)
    jobs = []
    for conversion in asked.conversions:
        outcome = Outcome(redacted(conversion.source), str(_output(conversion)), "planned")
        jobs.append(_Job(conversion, outcome))
    _end_those_not_due(jobs, dry_run)
    for job in jobs:
        if job.outcome.status == "planned":
            _attempt(job, partial(_plan, job))
    if not dry_run:
        leftovers.clear_orphans(asked.destinations, set(map(_output, asked.conversions)), asked.sources)
    for source, reason in asked.skipped:
        jobs.append(_Job(Conversion(source, ""), Outcome(source, "", "skipped", note=reason)))
    return jobs


def _end_those_not_due(jobs: Sequence[_Job], dry_run: bool) -> None:
    def check(job: _Job) -> None:
        _attempt(job, partial(_end_unless_due, job, dry_run))

    if not any(is_url(job.conversion.source) or is_url(job.conversion.destination) for job in jobs):
        for job in jobs:
            check(job)
        return
    with ThreadPoolExecutor(_CHECKS_AT_ONCE) as pool:
        list(pool.map(check, jobs))


def _parents(location: Location) -> list[Location]:
    return [Location(location.store, parent) for parent in location.path.parents]


def _check_destinations(conversions: Sequence[Conversion]) -> None:
    """Raise if jobs would write over one another's outputs or sources."""
    problems = Problems()
    writers: dict[Location, Conversion] = {}
    for job in conversions:
        output = _output(job)
        first = writers.setdefault(output, job)
        if first is not job:
            problems.add(str(output), _clash(first, job))

    _check_sources_survive(conversions, writers, problems)
    for output in writers:
        enclosing = [parent for parent in _parents(output) if parent in writers]
        if enclosing:
            problems.add(str(output), f"it is inside another job's destination, {enclosing[0]}. Put them side by side.")
    problems.raise_any("No job was run.")


def _clash(first: Conversion, second: Conversion) -> str:
    one = redacted(first.source)
    other = redacted(second.source)
    if one == other:
        return f"two jobs would write it from {one}. Give them different destinations."
    return f"both {one} and {other} would write it. Put {{name}} or {{step}} in the destination."


def _check_sources_survive(
    conversions: Sequence[Conversion], writers: Mapping[Location, Conversion], problems: Problems
) -> None:
    sources = {locate(job.source).resolve(): job for job in conversions if not is_on_hub(job.source)}
    readers: dict[Location, Conversion] = {}  # of each source, and of each folder that holds one
    for source, job in sources.items():
        readers.update(dict.fromkeys(_parents(source), job))
    readers.update(sources)

    for output, job in writers.items():
        reader = readers.get(output, job)
        if reader is job or not job.overwrite:
            continue
        if output.exists() and not fingerprints.is_ours(output, _item(job)):
            problems.add(str(output), f"overwriting it would destroy {redacted(reader.source)}, another job's source.")


def _item(job: Conversion) -> str | Sequence[str]:
    return job.orbax.items(job.item, job.step) or ()


def _is_done(job: Conversion) -> bool:
    export = fingerprints.export_at(_output(job), _item(job))
    return fingerprints.is_up_to_date(export, job)


def _end_unless_due(job: _Job, dry_run: bool, inputs: Inputs) -> None:
    """End a job that is up to date, or that another run has. Give any other its stamp."""
    output = _output(job.conversion)
    if not dry_run and leftovers.is_another_run_writing(output):
        job.end("skipped", "another run is writing it")
        return
    job.conversion = replace(job.conversion, notes=fingerprints.notes_for(job.conversion, inputs))
    item = _item(job.conversion)
    if fingerprints.is_up_to_date(fingerprints.export_at(output, item), job.conversion):
        if not dry_run:
            leftovers.clear_at_finished(output)
        job.end("skipped", "up to date")
    elif fingerprints.is_ours(output, item):
        job.conversion = replace(job.conversion, overwrite=True)


def _plan(job: _Job, inputs: Inputs) -> None:
    """Check a job that is due, and record its size and its warnings."""
    prepared = job.conversion.prepare(Ranks())
    _check_is_no_worse(prepared)
    try:
        plan = prepared.checked_plan(Ranks())
    except BridgeError:
        if not _is_done(job.conversion):
            raise
        job.end("skipped", "another run has it")
        return
    source = prepared.source.checkpoint
    if source:
        job.conversion.notes.update(fingerprints.notes_on_source(source, inputs.source, prepared.destination.location))

    notes = list(plan.notes)
    if plan.deletes:
        notes.append(f"Overwriting deletes {listed(plan.deletes, 20)}.")
    job.outcome = replace(job.outcome, nbytes=plan.nbytes, note="\n".join(notes))


def _check_is_no_worse(prepared: Prepared) -> None:
    """A trainer deletes an old step one file at a time, and what is left of it may still open."""
    job = prepared.conversion
    source = prepared.source.checkpoint
    if source is None:
        return
    export = fingerprints.export_at(_output(job), _item(job))
    if export is None:
        return

    old_sizes = _sizes(export.tree)
    new_sizes = _sizes(prepared.writer.tree)
    lost = [name for name, size in old_sizes.items() if new_sizes.get(name, -1) < size]
    is_empty = not any(new_sizes.values())
    if lost and (is_empty or fingerprints.has_lost_files(export, source)):
        outcome = f"lack all or part of {listed(folded_lines(lost))}"
    elif fingerprints.is_stand_in(export, source):
        outcome = f"be of {listed(fingerprints.sources_of(source))}"
    else:
        return
    raise BridgeError(
        f"The export is kept, since {prepared.source.label} no longer has all that it was made from: a new one would "
        f"{outcome}. If that is meant, remove {export.location}."
    )


def _sizes(tree: Any) -> dict[str, int]:
    return {dotted(path): leaf.nbytes for path, leaf in flatten(tree).items() if isinstance(leaf, LazyTensor)}


def _convert(job: _Job, conversion: Conversion, ranks: Ranks, progress: ProgressCallback) -> None:
    """Run one job, unless another run has got to it since it was planned. Collective."""
    try:
        if ranks.run_on_root(partial(_is_still_due, conversion)):
            prepared = conversion.prepare(ranks)
            ranks.run_on_root(partial(_check_is_no_worse, prepared))
            report = prepared.run(ranks, progress)
            job.end("done", "\n".join(report.notes), report.seconds)
            return
    except StoreFailure:
        raise
    except BridgeError:
        if _is_still_due(conversion):
            raise
    job.end("skipped", "another run has it")


def _is_still_due(conversion: Conversion) -> bool:
    return not leftovers.is_another_run_writing(_output(conversion)) and not _is_done(conversion)


def _attempt(job: _Job, work: Callable[[Inputs], None]) -> None:
    """A job's failure is its own. If its source is changing, it is left for the next run."""
    inputs = Inputs.of(job.conversion)
    files_before = None
    try:
        if not is_on_hub(job.conversion.source):
            files_before = inputs.source.files
        work(inputs)
    except Exception as error:
        if _is_being_written(job.conversion.source, files_before, error):
            job.end("skipped", "it is still being written")
        elif isinstance(error, BridgeError):
            job.end("failed", str(error))
        else:
            job.end("failed", f"{type(error).__name__}: {error}")


def _is_being_written(source: str, files_before: Listing | None, error: Exception) -> bool:
    """Whether `error` came of reading a source that its trainer had not finished."""
    if isinstance(error, Unfinished):
        unfinished_file, _ = error.args
        if str(unfinished_file).startswith(redacted(source)):
            return True
    elif files_before and not isinstance(error, StoreFailure) and _may_be_recent(files_before):
        time.sleep(_SETTLE_SECONDS)
    with suppress(StoreFailure):
        return files_before is not None and Input(source).files != files_before
    return False


def _may_be_recent(files: Listing) -> bool:
    """An object's version does not tell its age."""
    now = time.time_ns()
    return any(isinstance(modified, str) or now - modified < _RECENT_NANOSECONDS for _, _, modified in files)
