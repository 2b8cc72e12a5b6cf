"""Carries a plan out in memory. It is compiled once, and then run for one state or for many."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from bridge.core import fill
from bridge.core.blocks import Block
from bridge.core.box import Box
from bridge.core.elementwise import Agreeing, can_refuse
from bridge.core.errors import BridgeError, InvalidValue, Problems
from bridge.core.meter import Meter
from bridge.core.overflow import narrowing_casts, notes_of, overflows_of
from bridge.core.ranks import Ranks
from bridge.core.tensor import roots
from bridge.core.text import folded_lines, listed
from bridge.core.tree import KeyPath, dotted
from bridge.interop.copies.buffers import copy_box
from bridge.interop.copies.copier import Copier, Failure
from bridge.interop.copies.inputs import Buffers, Inputs, Leaves, is_live
from bridge.interop.outputs import Destination, Output, Result, Target
from bridge.interop.result_memory import Nowhere, Part, PartSink, ResultMemory
from bridge.planning.result import Planned
from bridge.types import ByteSize, ProgressCallback

if TYPE_CHECKING:
    from bridge.interop.copies.mail import Mailboxes
    from bridge.interop.filling import Out, Tie


@dataclass(frozen=True)
class Setting:
    """What stays the same when a transfer is planned again.

    Attributes:
        destination: The receiving framework.
        targets: Where each output goes.
        ranks: The ranks that take part.
        max_memory: A bound on the buffers.
        copy: Whether results must have memory of their own.
        keeps_ties: Whether paths that get the same values get one array.
    """

    destination: Destination
    targets: Mapping[KeyPath, Target]
    ranks: Ranks
    max_memory: ByteSize = "512MiB"
    copy: bool = True
    keeps_ties: bool = True


@dataclass
class Call:
    """What one run has at hand, before any rank has sent or changed anything.

    The ranks end a run by telling each other how it went, unless they have agreed that none `must_report`.
    """

    leaves: Leaves
    out: Out | None
    shards: dict[str, list[Any]] = field(default_factory=dict)
    buffers: Buffers = field(default_factory=dict)
    mailboxes: Mailboxes | None = None
    trial_mailboxes: Mailboxes | None = None
    must_report: bool = True


class Outcome(NamedTuple):
    """The new arrays by their paths, and the warnings that the data gave rise to."""

    values: dict[KeyPath, Any]
    notes: list[str]


class Handover:
    """The work that a plan calls for. Making it needs no other rank, and `connect` must follow.

    A result comes by one of four routes: its framework makes it, it shares the source's memory, it is copied from live
    shards, or it is read from a checkpoint.

    Args:
        planned: The plan, over the placeholders of `inputs`.
        outputs: Its tensors.
        inputs: The source's live tensors.
        setting: The receiving end.

    Attributes:
        planned: The plan, without `like`'s tensors.
        results: The arrays to make.
        kept: The paths whose tensors are `like`'s own.
        modelled: The paths at which `like` has a tensor.
    """

    def __init__(self, planned: Planned, outputs: Sequence[Output], inputs: Inputs, setting: Setting) -> None:
        self.planned = replace(planned, targets=dict.fromkeys(planned.targets))
        self.results = _results(outputs, setting)
        self._inputs = inputs
        self._setting = setting
        self.kept = {output.path for output in outputs if output.is_kept}
        self.modelled = {output.path for output in outputs if output.live_template is not None}
        self._casts = narrowing_casts({result.name: result.tensor for result in self.results})

        self._shortcuts: dict[str, Callable[[Leaves], Any]] = {}
        self._shared: list[Part] = []
        self._copied: list[Part] = []
        self._stored: list[Part] = []
        for result in self.results:
            self._route(result)
        self._copier = self._copier_of([part.block for part in self._copied])
        self._has_checks = bool(self._casts) or any(can_refuse(result.tensor) for result in self.results)
        self._trial: Copier | None = None
        self._ties: Collection[Tie] | None = None
        self._total = sum(part.block.nbytes for part in (*self._copied, *self._stored))

    def _route(self, result: Result) -> None:
        shortcut = self._setting.destination.shortcut(result, self._inputs)
        if shortcut:
            self._shortcuts[result.name] = shortcut
            return
        live = [self._inputs.of(root) for root in roots(result.tensor) if is_live(root)]
        on_host = not any(one.layout.is_on_gpu for one in live)
        can_share = live and not self._setting.copy and not result.tensor.inputs
        for position, box in enumerate(result.target.boxes):
            part = Part(result, position, on_host)
            if not live:
                self._stored.append(part)
            elif can_share and _holding(live[0].layout.boxes, box) is not None:
                self._shared.append(part)
            else:
                self._copied.append(part)

    def _is_kept(self, result: Result) -> bool:
        return self.kept.issuperset(result.paths)

    def _copier_of(self, blocks: Sequence[Block]) -> Copier:
        return Copier(blocks, self._inputs, self._setting.ranks, self._setting.max_memory)

    def expect_out(self, ties: Collection[Tie]) -> None:
        """Get ready to fill tensors that have these ties. What could be refused is then tried before any is changed."""
        if ties == self._ties:
            return
        by_path = {path: result for result in self.results if not self._is_kept(result) for path in result.paths}
        blocks = [part.block for part in self._copied if can_refuse(part.result.tensor)]
        for first, second in sorted(ties, key=repr):
            if first in by_path and second in by_path and by_path[first] is not by_path[second]:
                result = by_path[second]
                fault = (
                    f"{dotted(second)}: the state ties it to {dotted(first)}, and the source has different values for "
                    f"the two. Untie them in the model. Or: {self.planned.remedy(second)}"
                )
                both = Agreeing([by_path[first].tensor, result.tensor], fault)
                blocks += [Block(result.name, both, box) for box in result.target.boxes]
        previous = self._trial
        self._trial = self._copier_of(blocks)
        self._trial.take_over(previous)
        self._ties = ties

    def take_over(self, previous: Handover) -> None:
        """Use the connections of an earlier plan, where this one needs the same of the other ranks."""
        self._copier.take_over(previous._copier)
        self._trial = previous._trial
        self.modelled = previous.modelled
        if previous._ties is not None:
            self.expect_out(previous._ties)

    @property
    def is_connected(self) -> bool:
        """Whether the other ranks know what this one needs."""
        return self._copier.is_connected and (self._trial is None or self._trial.is_connected)

    def connect(self) -> None:
        """Tell the other ranks what this one needs. Collective."""
        self._copier.connect()
        if self._trial:
            self._trial.connect(shares_flags=bool(self._trial.blocks))

    def examine(self, leaves: Leaves, problems: Problems) -> Out:
        """Check the `leaves` of a call's `out`, and get ready for their ties. What `like` keeps is left alone."""
        from bridge.interop import filling

        out = filling.examine(leaves, self.results, self.kept, problems)
        if not problems:
            self.expect_out(out.ties)
        return out

    def prepare(self, leaves: Leaves, out: Out | None) -> Call:
        """Find the source's memory, and allocate what the exchange needs. It changes nothing, and is not collective."""
        call = Call(leaves, out)
        names = self._copier.names | {self._inputs.of(part.result.tensor).name for part in self._shared}
        if out and self._trial:
            names |= self._trial.names
        for name in names:
            if not self._inputs.by_name[name].layout.is_partial:
                self._open(name, leaves, call)
        if out:
            from bridge.interop.overlap import check_apart

            check_apart(out, self.results, self._inputs, call.shards)
        call.mailboxes = self._copier.allocate()
        call.trial_mailboxes = self._trial.allocate() if out and self._trial else None
        return call

    def only_copies_in_place(self, out: Out | None) -> bool:
        """Whether this rank's part of a run is to fill `out` from its own shards, with nothing to refuse or warn of."""
        if out is None or len(out.filled) < len(self.results):
            return False
        return not (self._copier.has_mail or self._has_checks or self._stored or self._inputs.partial)

    def _open(self, name: str, leaves: Leaves, call: Call) -> None:
        live = self._inputs.by_name[name]
        shards = call.shards[name] = live.shards(leaves)
        call.buffers[name] = list(map(live.layout.buffer, shards))

    def run(self, call: Call, progress: ProgressCallback | None = None) -> Outcome:
        """Make the arrays, or fill `out`. Collective, with at most one object collective, at the end."""
        failure = Failure()
        self._reduce(call, failure)
        for _, cast in self._casts:
            cast.overflowed.clear()
        if call.out:
            self._try(call, failure)

        memory = ResultMemory(call.out)
        values: dict[KeyPath, Any] = {}
        lost_ties: list[str] = []
        meter = Meter(progress, self._total)
        with self._setting.destination.working():
            self._copier.run(call.buffers, call.mailboxes, PartSink(memory, self._copied), failure, meter)
            failure.unless_failed(partial(self._share, call, memory))
            failure.unless_failed(partial(self._read, memory, meter))
            failure.unless_failed(lambda: values.update(self._assemble(call, memory)))
            if not call.out:
                failure.unless_failed(lambda: lost_ties.extend(self._setting.destination.review(values)))
        if call.out:
            call.out.mark_changed()

        def report() -> tuple[list, list[str]]:
            failure.raise_any()
            return overflows_of(self._casts), lost_ties

        reports = self._setting.ranks.run_and_gather(report) if call.must_report else [report()]
        notes = notes_of(overflow for overflows, _ in reports for overflow in overflows)
        return Outcome(values, notes + _tie_notes({pair for _, pairs in reports for pair in pairs}))

    def _reduce(self, call: Call, failure: Failure) -> None:
        """Reduce the Partial DTensors, which is collective, and so has waited until every rank was ready."""
        for live in self._inputs.partial:
            from bridge.pytorch.placements import reduced  # it imports torch

            assert live.path is not None
            leaves = {live.path: reduced(call.leaves[live.path])}
            failure.attempt(partial(self._open, live.name, leaves, call))

    def _try(self, call: Call, failure: Failure) -> None:
        """Compute all that could be refused, and raise on every rank if any is. Collective."""
        trial = self._trial
        assert trial is not None
        trial.run(call.buffers, call.trial_mailboxes, Nowhere(), failure, Meter(None, 0))
        call.trial_mailboxes = None
        if not trial.on_any_rank(failure.error is not None):
            return
        try:
            self._setting.ranks.run_checked(failure.raise_any)
        except BridgeError as error:
            raise InvalidValue("Nothing was changed.", *(f"  {line}" for line in str(error).split("\n"))) from error

    def _share(self, call: Call, memory: ResultMemory) -> None:
        for part in self._shared:
            live = self._inputs.of(part.result.tensor)
            box = part.block.box
            index = _holding(live.layout.boxes, box)
            assert index is not None
            crop = box.within(live.layout.boxes[index])
            shard = part.result.target.share(call.shards[live.name][index], crop)
            if shard is None:
                shard, array = memory.open(part, part.on_host)
                copy_box(array, call.buffers[live.name][index], crop)
            memory.close(part, shard)

    def _read(self, memory: ResultMemory, meter: Meter) -> None:
        """Read what comes from a checkpoint, or from the plan itself, straight into the results' memory."""
        if not self._stored:
            return
        for batch in fill.batches(self._stored, lambda part: part.block):
            opened = [(part, *memory.open(part, on_host=True)) for part in batch]
            fill.fill([fill.Target(part.block, array) for part, _, array in opened if array is not None], meter)
            for part, shard, _ in opened:
                memory.close(part, shard)

    def _assemble(self, call: Call, memory: ResultMemory) -> dict[KeyPath, Any]:
        values: dict[KeyPath, Any] = {}
        filled = call.out.filled if call.out else {}
        for name, _, target, paths in self.results:  # a shortcut may be collective, and these are in one order
            if name in filled:
                tensors = filled[name].tensors
                first = next(iter(tensors.values()))
                values |= {path: tensors.get(path, first) for path in paths}
            elif name in self._shortcuts:
                values |= dict.fromkeys(paths, self._shortcuts[name](call.leaves))
            else:
                values |= dict.fromkeys(paths, target.assemble(memory.shards_of(name, len(target.boxes))))
        return values


def _results(outputs: Sequence[Output], setting: Setting) -> list[Result]:
    """Ties with one target are one result."""
    results: dict[tuple, Result] = {}
    for output in outputs:
        target = setting.targets[output.path]
        key = (output.tensor, target.key) if setting.keeps_ties else output.path
        if key not in results:
            results[key] = Result(output.name, setting.destination.fitted(output, target), target, [])
        results[key].paths.append(output.path)
    return list(results.values())


def _holding(boxes: Sequence[Box], wanted: Box) -> int | None:
    """The position of the box that has all of `wanted`, if one has."""
    return next((index for index, box in enumerate(boxes) if box.overlap(wanted) == wanted), None)


def _tie_notes(pairs: Collection[str]) -> list[str]:
    if not pairs:
        return []
    return [
        f"like ties tensors that get different values: {listed(folded_lines(sorted(pairs)), 10)}. The result has both, "
        "and load_state_dict would keep only the later. Untie them in the model, or give both the same tensor."
    ]
