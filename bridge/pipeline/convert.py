"""A whole conversion to a file: open, plan, write."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bridge.core.budget import Budget
from bridge.core.overflow import overflow_notes
from bridge.core.ranks import Ranks
from bridge.formats.writer import Writer
from bridge.pipeline import write
from bridge.pipeline.commit import preview_output
from bridge.pipeline.destination import Destination, side_of
from bridge.pipeline.ends import open_ends
from bridge.pipeline.live_ranks import align_replicas
from bridge.pipeline.plan import Options, plan_for, summarised
from bridge.pipeline.source import Source
from bridge.reports.results import Plan, Report
from bridge.rules.rule_lists import sections_of
from bridge.types import ProgressCallback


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

    def prepare(self, ranks: Ranks) -> "Prepared":
        """Everything short of writing. Collective."""
        started = time.perf_counter()
        options = ranks.run_checked(self.options.collected)
        source, like = open_ends(self.source, self.like, options, ranks, options.selection)
        replicas_differ = align_replicas(source, ranks)
        return ranks.run_checked(lambda: self._plan(source, like, options, replicas_differ, started))

    def _plan(
        self, source: Source, like: Source | None, options: Options, replicas_differ: bool, started: float
    ) -> "Prepared":
        destination = Destination.of(self.destination, source, like, self.to, self.step, self.item)
        planned = plan_for(source, side_of(destination.format), like, options, written=True)
        planned.notes.extend(self._step_notes(planned.count, sections_of(options.rules).step_offset))
        planned.notes.extend(destination.notes(planned, source, like))
        writer = destination.writer(planned, source, like, Budget.of(self.max_memory), self.notes)
        return Prepared(
            conversion=self,
            source=source,
            destination=destination,
            writer=writer,
            plan=summarised(planned, destination.kind),
            replicas_differ=replicas_differ,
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
        destination: Where the output goes, and in which format.
        writer: The planned tensors, as that format lays them out.
        plan: The plan as the user sees it.
        replicas_differ: Whether some entry that is not sharded differs between the ranks.
        started: When the work began, by `time.perf_counter`.
        warnings: The notes that do more than repeat what the user asked for. `run` adds its own.
    """

    conversion: Conversion
    source: Source
    destination: Destination
    writer: Writer
    plan: Plan
    replicas_differ: bool
    started: float
    warnings: list[str]

    def checked_plan(self, ranks: Ranks) -> Plan:
        """The plan, with what it would delete. Raises if the destination cannot be written over. Collective."""
        location = self.destination.location
        overwrite = self.conversion.overwrite
        replacement = ranks.run_on_root(lambda: preview_output(location, overwrite, self.writer.footprint))
        return replace(self.plan, notes=(*self.plan.notes, *replacement.notes), deletes=replacement.deleted_paths)

    def run(self, ranks: Ranks, progress: ProgressCallback | None = None) -> Report:
        """Write the output. Collective."""
        location = self.destination.location
        plan = self.checked_plan(ranks)
        try:
            write.write(self.writer, location, self.conversion.overwrite, ranks, progress, self.replicas_differ)
        finally:
            self.source.release()
        seconds = time.perf_counter() - self.started
        overwrite_notes = plan.notes[len(self.plan.notes) :]
        overflows = overflow_notes(self.writer.tensors, ranks)
        self.warnings.extend([*overwrite_notes, *overflows])
        return Report(
            ok=True,
            source=self.source.label,
            destination=str(location),
            format=plan.format,
            tensors=plan.tensors,
            nbytes=plan.nbytes,
            seconds=seconds,
            notes=(*plan.notes, *overflows),
            plan=plan,
        )
