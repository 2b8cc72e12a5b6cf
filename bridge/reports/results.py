"""What the verbs return."""

import json
import os
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from bridge.core.text import counted, folded, folded_lines
from bridge.reports.sheet import Sheet, size

_MOST_UNFOLDED = 40


class Rendered:
    def _sheet(self) -> Sheet:
        raise NotImplementedError

    def to_json(self) -> str:
        """The same facts for a program, with nothing folded."""
        return json.dumps(asdict(self), indent=2)  # type: ignore[call-overload]

    def __repr__(self) -> str:
        return self._sheet().text()

    def __rich__(self) -> Any:
        return self._sheet().rich()

    def _repr_html_(self) -> str:
        return self._sheet().html()


def _kind(dtype: str | None, shape: tuple[int, ...] | None) -> str:
    return "" if shape is None else f"{dtype}[{','.join(map(str, shape))}]"


@dataclass(frozen=True)
class Item:
    """An entry of a checkpoint: a tensor, or else a `value` in words."""

    name: str
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    nbytes: int = 0
    sharding: str = ""
    value: str = ""


@dataclass(frozen=True, repr=False)
class Summary(Rendered):
    """What a checkpoint holds."""

    source: str
    format: str
    tensors: int
    nbytes: int
    entries: tuple[Item, ...]
    notes: tuple[str, ...] = ()

    def _sheet(self) -> Sheet:
        def details(item: Item) -> tuple:
            return _kind(item.dtype, item.shape), item.nbytes, item.sharding, item.value.partition(" ")[0]

        values = {item.name: item.value for item in self.entries}
        rows = [
            [[name], [kind or values.get(name, value)], [size(nbytes * count) * bool(kind)], [sharding]]
            for (name,), (kind, nbytes, sharding, value), count in folded(((e.name,), details(e)) for e in self.entries)
        ]
        headline = f"{self.source}: {self.format}, {counted(self.tensors, 'tensor')}, {size(self.nbytes)}"
        return Sheet(headline, ("entry", "type", "size", "sharding"), rows, self.notes)


@dataclass(frozen=True)
class Entry:
    """What becomes of one entry. docs/api.md lists the statuses."""

    source: str | None
    destination: str | None
    status: str
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    nbytes: int = 0
    layout: str = ""
    sharding: str = ""
    note: str = ""


@dataclass(frozen=True, repr=False)
class Plan(Rendered):
    """What a conversion would do to every entry."""

    format: str
    tensors: int
    nbytes: int
    entries: tuple[Entry, ...]
    notes: tuple[str, ...] = ()
    deletes: tuple[str, ...] = ()  # the files that overwriting removes

    def _deletions(self) -> list[str]:
        if not self.deletes:
            return []
        names = list(self.deletes)
        if len(names) > _MOST_UNFOLDED:
            names = [name for (name,), _, _ in folded(((name,), ()) for name in names)]
        return [f"Overwriting deletes {counted(len(self.deletes), 'file')}:", *(f"  {name}" for name in names)]

    def _tally(self) -> str:
        statuses = Counter(entry.status for entry in self.entries)
        return "Entries: " + ", ".join(f"{count:,} {status}" for status, count in statuses.most_common()) + "."

    def _sheet(self) -> Sheet:
        rows = []
        for (source, destination), (kind, status, *lesser), _ in folded(
            ((e.source or "", e.destination or ""), (_kind(e.dtype, e.shape), e.status, e.layout, e.note, e.sharding))
            for e in self.entries
        ):
            layout, note, sharding = lesser
            arrow = f"→ {destination}" if source and destination not in ("", source) else ""
            rows.append(
                [[source or destination, arrow, *(f"  {x}" for x in (layout, note) if x)], [kind, sharding], [status]]
            )
        headline = f"Plan for {self.format}: {counted(self.tensors, 'tensor')}, {size(self.nbytes)}"
        return Sheet(headline, ("from → to", "type", "status"), rows, (self._tally(), *self.notes, *self._deletions()))


@dataclass(frozen=True, repr=False)
class Report(Rendered):
    """How a conversion or a verification went. It is true if `ok`."""

    ok: bool
    source: str
    destination: str | None
    format: str
    tensors: int
    nbytes: int
    seconds: float
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    plan: Plan | None = None  # of a conversion

    def __bool__(self) -> bool:
        return self.ok

    def _sheet(self) -> Sheet:
        amount = f"{counted(self.tensors, 'tensor')}, {size(self.nbytes)}, {self.seconds:.1f} s"
        if self.plan:
            return Sheet(
                f"Wrote {self.destination} ({self.format}): {amount}", remarks=(self.plan._tally(), *self.notes)
            )
        subject = f"{self.destination} against {self.source}" if self.destination else self.source
        verdict = "OK" if self.ok else f"FAILED with {counted(len(self.problems), 'problem')}"
        problems = folded_lines(f"  {line}" for line in self.problems)
        return Sheet(f"{verdict}: {subject}: {amount}", remarks=(*problems, *self.notes))


@dataclass(frozen=True)
class Outcome:
    """One job of a batch: done, skipped or failed, or in a dry run, planned."""

    source: str
    destination: str
    status: str
    nbytes: int = 0
    seconds: float = 0.0
    note: str = ""


@dataclass(frozen=True, repr=False)
class Batch(Rendered):
    ok: bool
    jobs: tuple[Outcome, ...]

    def _sheet(self) -> Sheet:
        def short(path: str) -> str:
            return path.removeprefix(f"{os.getcwd()}/")

        rows = [
            [
                [
                    short(job.source),
                    job.destination and f"→ {short(job.destination)}",
                    *(f"  {line}" for line in job.note.splitlines()),
                ],
                [size(job.nbytes) if job.nbytes else ""],
                [job.status],
            ]
            for job in self.jobs
        ]
        counts = Counter(dict.fromkeys(("done", "skipped", "failed"), 0))
        counts.update(job.status for job in self.jobs)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        return Sheet(counted(len(self.jobs), "job"), ("from → to", "size", "status"), rows, [tally])
