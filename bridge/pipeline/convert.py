"""A whole conversion to a file: open, plan, write."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from bridge.core.budget import Budget
from bridge.core.gc_pause import paused_collector
from bridge.core.overflow import overflow_notes
from bridge.core.ranks import Ranks
from bridge.formats.orbax.misplaced import name_warnings
from bridge.formats.orbax.options import OrbaxOptions
from bridge.formats.pretrained import stale_shard_warnings
from bridge.formats.writer import Footprint, Writer
from bridge.pipeline import resuming, write
from bridge.pipeline.authors import Author, author_of, blaming_other_stages
from bridge.pipeline.commit import clear_leftovers, is_written_in_place, preview_output
from bridge.pipeline.destination import Destination, format_for, implied_format, side_of, stated_format
from bridge.pipeline.ends import open_ends
from bridge.pipeline.finished import holds_output
from bridge.pipeline.live_ranks import align_replicas
from bridge.pipeline.plan import Options, plan_for, summarised
from bridge.pipeline.source import Source
from bridge.reports.results import Plan, Report
from bridge.storage.locate import locate_destination
from bridge.storage.store import Location
from bridge.types import ProgressCallback

T = TypeVar("T")


@dataclass(frozen=True)
class Conversion:
    """The arguments of `convert`."""

    source: Any
    destination: Any
    to: str | None = None
    like: Any = None
    options: Options = field(default_factory=Options)
    step: int | None = None
    item: str | Sequence[str] = "default"
    max_memory: int | str = "512MiB"
    overwrite: bool = False
    notes: dict[str, Any] = field(default_factory=dict)  # for bridge.json
    resume: bool = False
    orbax: OrbaxOptions = field(default_factory=OrbaxOptions)

    @paused_collector()
    def prepare(self, ranks: Ranks) -> "Prepared":
        """Everything short of writing. Collective."""
        started = time.perf_counter()
        options = ranks.run_checked(self.options.collected)
        source, like = open_ends(self.source, self.like, options, ranks, options.selection)
        replicas_differ = align_replicas(source, ranks)
        author = author_of(source, self.destination, self.step, ranks)
        return ranks.run_checked(lambda: self._plan(source, like, options, replicas_differ, author, started))

    def _plan(
        self,
        source: Source,
        like: Source | None,
        options: Options,
        replicas_differ: bool,
        author: Author | None,
        started: float,
    ) -> "Prepared":
        location = locate_destination(self.destination)
        to = self.to or implied_format(location, self.step, self.orbax)
        format, options = format_for(source, like, options, stated_format(like, to, location.suffix))
        destination = Destination.of(location, format, source, like, self.step, self.item, self.orbax)
        if self.overwrite and self.to is None:
            destination.check_format_is_meant()
        planned = plan_for(source, side_of(destination.format), like, options, written=True)
        planned.notes.extend(self._step_notes(planned.count, planned.step_offset))
        planned.notes.extend(destination.notes(planned, source, like))

        def writer_for(in_place: bool) -> Writer:
            notes = self.notes | author.notes if author else self.notes
            return destination.writer(planned, source, like, Budget.of(self.max_memory, in_place), notes)

        writer = writer_for(destination.location.store.is_remote)
        planned.notes.extend(writer.warnings)
        return Prepared(
            conversion=replace(self, options=options),
            source=source,
            like=like,
            destination=destination,
            writer=writer,
            writer_for=writer_for,
            plan=summarised(planned, destination.kind),
            replicas_differ=replicas_differ,
            author=None if author and author.is_whole_job else author,
            started=started,
            warnings=list(planned.notes),
        )

    def _step_notes(self, count: int | None, offset: int | None) -> list[str]:
        """A warning if `step` is not the number that the JAX trainer gives its folder after `count` steps."""
        if count is None or offset is None or self.step in (None, count + offset):
            return []
        return [f"After {count} steps, this trainer numbers the folder {count + offset}, not {self.step}."]


@dataclass(frozen=True)
class Prepared:
    """A conversion that is planned, and has written nothing yet.

    Attributes:
        conversion: What was asked for.
        source: The opened source.
        like: The opened template, if there is one.
        destination: Where the output goes, and in which format.
        writer: The planned tensors, as that format lays them out.
        writer_for: Lays them out for an output that is written in place, or for one that is staged.
        plan: The plan as the user sees it.
        replicas_differ: Whether some entry that is not sharded differs between the ranks.
        author: Who writes it, if that is only a part of a job.
        started: When the work began, by `time.perf_counter`.
        warnings: The notes that do more than repeat what the user asked for. `run` adds its own.
    """

    conversion: Conversion
    source: Source
    like: Source | None
    destination: Destination
    writer: Writer
    writer_for: Callable[[bool], Writer]
    plan: Plan
    replicas_differ: bool
    author: Author | None
    started: float
    warnings: list[str]

    def checked_plan(self, ranks: Ranks) -> Plan:
        """The plan, with what it would delete. Raises if the destination cannot be written over. Collective."""
        return self._checked_plan(self.writer, ranks)

    def run(self, ranks: Ranks, progress: ProgressCallback | None = None) -> Report:
        """Write the output. Collective."""
        try:
            writer = self._writer(ranks)
            fingerprint = ranks.run_on_root(lambda: self._fingerprint(writer)) if self.conversion.resume else None
            if fingerprint and self._is_written_already(writer, ranks, progress):
                return self._report(self.plan, [f"{self.destination.location} was complete already."])
            plan = self._checked_plan(writer, ranks)
            location = self.destination.location
            overwrite = self.conversion.overwrite
            outcome = write.write(
                writer,
                location,
                overwrite,
                ranks,
                progress,
                self.replicas_differ,
                fingerprint,
                self.source.label,
                self.author,
                self.conversion.options.rules,
            )
        finally:
            self.source.release()
        warnings = [*outcome.warnings, *overflow_notes(writer.tensors, ranks, outcome.overflows)]
        if self.conversion.resume and not fingerprint:
            warnings.append("Nothing shows whether tensors in memory have changed, so this could not be resumed.")
        self.warnings.extend([*plan.notes[len(self.plan.notes) :], *warnings])
        return self._report(plan, [*warnings, *self._resume_notes(outcome)])

    def _writer(self, ranks: Ranks) -> Writer:
        """The planned writer, unless the destination's file system turns out to be a mounted bucket. Collective."""
        in_place = self._on_root(is_written_in_place, ranks)
        if in_place == self.writer.budget.for_upload:
            return self.writer
        return ranks.run_checked(lambda: self.writer_for(in_place))

    def _on_root(self, step: Callable[[Location, Footprint], T], ranks: Ranks) -> T:
        """Have the first rank do something at the destination. Collective."""
        location = self.destination.location
        return ranks.run_on_root(write.writing_to(location)(lambda: step(location, self.writer.footprint)))

    def _checked_plan(self, writer: Writer, ranks: Ranks) -> Plan:
        def preview() -> tuple[tuple[str, ...], tuple[str, ...]]:
            replacement = preview_output(self.destination.location, self.conversion.overwrite, writer.footprint)
            return (*replacement.notes, *self._name_warnings()), replacement.deleted_paths

        blaming = blaming_other_stages(self.author, self.destination.location, writer.footprint)
        notes, deletes = ranks.run_on_root(blaming(preview))
        return replace(self.plan, notes=(*self.plan.notes, *notes), deletes=deletes)

    def _name_warnings(self) -> list[str]:
        step = self.conversion.step
        if step is None:
            return stale_shard_warnings(self.destination.location)
        return name_warnings(self.destination.location, step, self.destination.orbax)

    def _fingerprint(self, writer: Writer) -> str | None:
        return resuming.fingerprint(self.source, self.like, self.conversion.options, self.plan, writer)

    def _is_written_already(self, writer: Writer, ranks: Ranks, progress: ProgressCallback | None) -> bool:
        """Whether an earlier attempt was killed only after its commit. With `overwrite`, that is no matter."""
        if self.conversion.overwrite or not holds_output(self.destination, writer, self.like, ranks, progress):
            return False
        self._on_root(clear_leftovers, ranks)
        return True

    def _resume_notes(self, outcome: write.Outcome) -> list[str]:
        if outcome.resumed_bytes:
            return [f"Resumed with {outcome.resumed_bytes:,} of {self.plan.nbytes:,} bytes stored."]
        if outcome.started_again:
            return ["Started again, since the source or the options are not those of the earlier attempt."]
        return []

    def _report(self, plan: Plan, notes: Sequence[str]) -> Report:
        return Report(
            ok=True,
            source=self.source.label,
            destination=str(self.destination.location),
            format=plan.format,
            tensors=plan.tensors,
            nbytes=plan.nbytes,
            seconds=time.perf_counter() - self.started,
            notes=(*plan.notes, *notes),
            plan=plan,
        )
