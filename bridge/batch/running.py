"""Plans all the jobs of a batch, and then runs those that are due."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from bridge.batch import job_files, stamps
from bridge.core.errors import BridgeError, Problems, Unfinished
from bridge.core.executor import Progress, parse_size
from bridge.core.team import Team
from bridge.formats.staging import clear_abandoned
from bridge.jobs.converting import Conversion
from bridge.reports.results import Batch, Outcome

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
    file: Path, workers: int, dry_run: bool, max_memory: str | None, team: Team, progress: Progress | None
) -> Batch:
    """`workers` jobs run at once, and share the memory. The ranks of a team share each job instead."""
    jobs = team.leader(lambda: _planned(file, dry_run))
    due = [] if dry_run else [job for job in jobs if job.outcome.status == "planned"]
    workers = max(min(workers if team.size == 1 else 1, len(due)), 1)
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
        _convert(job, replace(job.conversion, max_memory=share), team, report)

    with ThreadPoolExecutor(workers) as pool:
        try:
            list(map(convert, range(len(due))) if workers == 1 else pool.map(convert, range(len(due))))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    return Batch(all(job.outcome.status != "failed" for job in jobs), tuple(job.outcome for job in jobs))


def _planned(file: Path, dry_run: bool) -> list[_Job]:
    conversions, idle = job_files.read(file)
    _check_destinations(conversions)
    jobs = [_Job(job, Outcome(job.source, str(_output(job)), "planned")) for job in conversions]
    for job in jobs:
        _attempt(job, lambda job=job: _plan(job, dry_run))  # type: ignore[misc]
    return jobs + [
        _Job(Conversion(glob, ""), Outcome(glob, "", "skipped", note="nothing matches it yet")) for glob in idle
    ]


def _check_destinations(conversions: Sequence[Conversion]) -> None:
    problems, owners = Problems(), {}  # type: ignore[var-annotated]
    for job in conversions:
        if (other := owners.setdefault(_output(job), job)) is not job:
            problems.add(
                str(_output(job)),
                f"both {other.source} and {job.source} would write it. Put {{name}} or {{step}} in the destination.",
            )
    for path in owners:
        if outer := next((parent for parent in path.parents if parent in owners), None):
            problems.add(str(path), f"it is inside another job's destination, {outer}. Put them side by side.")
    problems.raise_any("No job was run.")


def _plan(job: _Job, dry_run: bool) -> None:
    if not dry_run and clear_abandoned(job.path):
        return job.end("skipped", "another run is writing it")
    stamp, found = stamps.stamp_of(job.conversion), stamps.stamp_at(job.path)
    if found == stamp:
        return job.end("skipped", "up to date")
    job.conversion = replace(
        job.conversion, overwrite=job.conversion.overwrite or found is not None, notes={stamps.NOTE: stamp}
    )
    prepared = job.conversion.prepare(Team())
    prepared.check()
    job.outcome = replace(job.outcome, nbytes=prepared.plan.nbytes)
    return None


def _convert(job: _Job, conversion: Conversion, team: Team, progress: Progress) -> None:
    def is_wanted() -> bool:
        """Another run may have got here since the jobs were planned."""
        return not clear_abandoned(job.path) and stamps.stamp_at(job.path) != conversion.notes[stamps.NOTE]

    def work() -> None:
        try:
            if team.leader(is_wanted):
                report = conversion.prepare(team).run(team, progress)
                return job.end("done", " ".join(report.notes), report.seconds)
        except BridgeError:
            if stamps.stamp_at(job.path) != conversion.notes[stamps.NOTE]:
                raise
        return job.end("skipped", "another run has it")

    _attempt(job, work)


def _attempt(job: _Job, work: Callable[[], None]) -> None:
    """A job's failure is its own. If its source is changing, it is left for the next run."""
    source = job.conversion.source
    before = None if source.startswith("hf://") else stamps.files(source)
    try:
        work()
    except Exception as error:
        if before and not isinstance(error, Unfinished) and time.time_ns() - max(at for *_, at in before) < 60e9:
            time.sleep(_SETTLE_SECONDS)
        is_writing = isinstance(error, Unfinished) and str(error).startswith(source)
        if is_writing or (before is not None and stamps.files(source) != before):
            job.end("skipped", "it is still being written")
        else:
            job.end("failed", str(error) if isinstance(error, BridgeError) else f"{type(error).__name__}: {error}")
