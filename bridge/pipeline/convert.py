"""A whole conversion to a file: open, plan, write."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bridge.core.budget import Budget
from bridge.core.errors import BridgeError
from bridge.core.overflow import overflow_notes
from bridge.core.ranks import Ranks
from bridge.core.replicas import differing, warn_differing
from bridge.core.tensor import LazyTensor
from bridge.core.tree import children, flatten, labels, walk
from bridge.formats.checkpoint import Writer
from bridge.pipeline import write
from bridge.pipeline.destination import Destination, side_of
from bridge.pipeline.overwrite import plan_replacement
from bridge.pipeline.plan import Options, plan_for, summarised
from bridge.pipeline.source import Source, open_source
from bridge.reports.results import Plan, Report
from bridge.rules.statements import collect, sections_of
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
        source = open_source(self.source, ranks, selection=self.options.selection)
        like = None if self.like is None else open_source(self.like, ranks, "like")
        replicas_differ = _align_replicas(source, ranks)

        def plan() -> Prepared:
            options = replace(self.options, rules=collect(self.options.rules))
            destination = Destination.of(self.destination, source, like, self.to, self.step, self.item)
            planned = plan_for(source, side_of(destination.format), like, options, written=True)
            offset = sections_of(options.rules).step_offset
            if None not in (offset, planned.count, self.step) and self.step != (
                number := (planned.count or 0) + (offset or 0)
            ):
                planned.notes.append(
                    f"After {planned.count} steps, this trainer numbers the folder {number}, not {self.step}."
                )
            writer = destination.writer(planned, source, like, Budget.of(self.max_memory), self.notes)
            summary = summarised(planned, destination.format)
            return Prepared(self, source, destination, writer, summary, replicas_differ, started, list(planned.notes))

        return ranks.run_checked(plan)


@dataclass(frozen=True)
class Prepared:
    conversion: Conversion
    source: Source
    destination: Destination
    writer: Writer
    plan: Plan
    replicas_differ: bool
    started: float
    warnings: list[str]  # those of the notes that the user did not ask for; `run` adds its own

    def checked_plan(self, ranks: Ranks) -> Plan:
        """The plan, with what it would delete. Raises if the destination cannot be written over. Collective."""
        path, overwrite = self.destination.path, self.conversion.overwrite
        replacement = ranks.run_on_root(lambda: plan_replacement(path, overwrite, self.writer.outline))
        return replace(self.plan, notes=(*self.plan.notes, *replacement.notes), deletes=replacement.deleted_paths)

    def run(self, ranks: Ranks, progress: ProgressCallback | None = None) -> Report:
        """Write the output. Collective."""
        path = self.destination.path
        plan = self.checked_plan(ranks)
        write.write(self.writer, path, self.conversion.overwrite, ranks, progress, self.replicas_differ)
        seconds = time.perf_counter() - self.started
        late = (*plan.notes[len(self.plan.notes) :], *overflow_notes(self.writer.tensors, ranks))
        self.warnings.extend(late)
        notes = (*self.plan.notes, *late)
        return Report(
            True, self.source.label, str(path), plan.format, plan.tensors, plan.nbytes, seconds, (), notes, plan
        )


class _Tensor(str):
    """A tensor's name, in its place."""


def _align_replicas(source: Source, ranks: Ranks) -> bool:
    """Give every rank the first rank's order and plain values, and say whether anything unsharded differed."""
    if source.checkpoint:
        return False
    entries = flatten(source.tree)
    names = labels(entries)
    check_processes(entries, ranks)
    if ranks.size == 1:
        return False
    values = {names[path]: leaf for path, leaf in entries.items() if not isinstance(leaf, LazyTensor)}
    ranks.agree(dict.fromkeys(values, "a plain value"))
    whole = {
        names[path]: leaf
        for path, leaf in entries.items()
        if not (isinstance(leaf, LazyTensor) and leaf.is_distributed) and children(leaf) is None
    }
    warn_differing(found := differing(whole, ranks), "The first rank's are written.")
    outline = ranks.run_on_root(
        lambda: walk(lambda path, leaf: leaf if names[path] in values else _Tensor(names[path]), source.tree)
    )
    tensors = {names[path]: leaf for path, leaf in entries.items()}
    source.tree = walk(lambda _, leaf: tensors[leaf] if isinstance(leaf, _Tensor) else leaf, outline)
    return bool(found)


def check_processes(entries: dict, ranks: Ranks) -> None:
    """A JAX array's shards are held by processes, which have to be the team's ranks."""
    across = [
        leaf.live for leaf in entries.values() if not getattr(getattr(leaf, "live", None), "is_fully_addressable", True)
    ]
    if across and (
        ranks.size == 1 or ranks.all_gather(across[0].addressable_shards[0].device.process_index) != list(ranks.members)
    ):
        raise BridgeError(
            "These JAX arrays span several processes. Initialise torch.distributed in them with the same ranks, or "
            "save them with Orbax and convert that."
        )
