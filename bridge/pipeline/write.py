"""Streams a writer's blocks into a pending output, on one rank or many, and commits it."""

import errno
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

from bridge.core import executor
from bridge.core.blocks import Block, blocks_of, by_source
from bridge.core.budget import Budget
from bridge.core.errors import BridgeError, StoreFailure
from bridge.core.gc_pause import paused_collector
from bridge.core.meter import Meter
from bridge.core.overflow import Overflow
from bridge.core.ranks import Ranks
from bridge.formats.writer import Receipt, Writer
from bridge.pipeline import journal
from bridge.pipeline.authors import Author, blaming_other_stages
from bridge.pipeline.commit import begin_output
from bridge.pipeline.file_sink import FileSink
from bridge.pipeline.in_place.sink import PartSink
from bridge.pipeline.journal import Entries, Journal
from bridge.pipeline.layout import FILE_BYTES, Layout, lay_out
from bridge.pipeline.pending import Order, PendingOutput, Sink, Terms, Tickets
from bridge.pipeline.resuming import check_cut_chunks
from bridge.pipeline.spills import Spill, Spills, spills_for
from bridge.pipeline.work_shares import distributed_among, share_out
from bridge.storage.store import Location
from bridge.storage.uploads import joins_parts
from bridge.types import ProgressCallback

T = TypeVar("T")

_ROUND_BYTES = 1 << 30  # ranks compare notes this often, so that one's failure stops the others promptly


@dataclass
class Outcome:
    """What there is to tell of a finished output.

    Attributes:
        resumed_bytes: How much of it earlier attempts had stored.
        started_again: Whether their work was dropped, since the source or the options have changed.
        overflows: The casts that overflowed in their work.
        warnings: What could not be cleared up.
    """

    resumed_bytes: int = 0
    started_again: bool = False
    overflows: list[Overflow] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@contextmanager
def writing_to(destination: Location, author: Author | None = None) -> Iterator[None]:
    """Turn the system's errors into one that names the destination and the remedy."""
    try:
        yield
    except OSError as error:
        remedy = "Choose another destination."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "The disk is full: free some space, or choose another."
        elif destination.store.is_remote:
            remedy = "Check that the bucket exists, and that no other program writes or clears that place."
            remedy += f" {author.remedy}" if author else ""
        raise BridgeError(f"{destination} cannot be written: {error.strerror or error}. {remedy}") from error


def write(
    writer: Writer,
    destination: Location,
    overwrite: bool,
    ranks: Ranks,
    progress: ProgressCallback | None,
    plain_on_first: bool = False,
    fingerprint: str | None = None,
    source: str = "",
    author: Author | None = None,
    rules: Sequence[object] = (),
) -> Outcome:
    """Write and commit an output. Collective.

    Either the destination is complete when this returns, or it is as it was.

    Args:
        writer: The tensors, and how the format lays them out.
        destination: Where the output goes.
        overwrite: Whether a checkpoint that is there may be replaced.
        ranks: The processes that share the work.
        progress: Told of this rank's bytes.
        plain_on_first: Whether the first rank alone writes the tensors that are not sharded.
        fingerprint: If given, the work is recorded under it, and what an earlier attempt recorded is not done again.
        source: What reports call the source. It is recorded with the fingerprint.
        author: Who writes it, if that is only a part of a job. What another part has written is not replaced.
        rules: The statements that the tensors were planned with, which every rank must have alike.
    """
    _check_ranks_agree(writer, destination, rules, ranks)
    nbytes = sum(tensor.nbytes for tensor in writer.tensors.values())
    order = Order(destination, overwrite, writer.footprint, nbytes, ranks.size, fingerprint, source, author)
    output = _Output(writer, order, ranks, plain_on_first)
    try:
        return output.run(progress)
    finally:
        output.close()


def _check_ranks_agree(writer: Writer, destination: Location, rules: Sequence[object], ranks: Ranks) -> None:
    if ranks.size == 1:
        return
    facts = {"the destination": str(destination), "the format": type(writer).__name__}
    facts |= dict.fromkeys(map(repr, rules), "given")  # other rules may well give the same names and shapes
    tensors = {name: f"{tensor!r} in blocks of {writer.shapes[name]}" for name, tensor in writer.tensors.items()}
    order = ascii(by_source(writer.tensors, writer.tensors.__getitem__))
    ranks.agree(tensors | facts)
    ranks.agree({"the order of the tensors": hashlib.sha256(order.encode()).hexdigest()})  # the layout follows it


class _Work(NamedTuple):
    """What is left to do.

    Attributes:
        shares: For each rank, the parts that it has to store.
        spills: What the ranks must leave for each other first.
        tickets: Those of the uploads.
        resumed_bytes: How much earlier attempts have stored.
    """

    shares: list[list[int]]
    spills: list[Spill]
    tickets: Tickets
    resumed_bytes: int


class _Output:
    """The steps of writing one output, as one rank takes them. Only the first rank begins and commits it."""

    _terms: Terms
    _layout: Layout
    _work: _Work

    def __init__(self, writer: Writer, order: Order, ranks: Ranks, plain_on_first: bool) -> None:
        self._writer = writer
        self._order = order
        self._ranks = ranks
        distributed = distributed_among(writer.tensors.values())
        self._share_out = partial(share_out, plain_on_first=plain_on_first, distributed=distributed)
        self._blocks = blocks_of(writer.tensors, writer.shapes)
        self._pending: PendingOutput | None = None
        self._entries: Entries = {}  # on the first rank, of all that is stored
        self._outcome = Outcome()

    def run(self, progress: ProgressCallback | None) -> Outcome:
        """Take every step. Collective."""
        ranks = self._ranks
        # The first rank shares the work out, since of several replicas each rank may know only its own.
        self._terms, owners = ranks.run_on_root(self._guarded(self._begin))
        self._layout = ranks.run_checked(self._guarded(lambda: self._lay_out(owners)))
        self._work = ranks.run_on_root(self._guarded(self._open))
        spills = Spills(self._work.spills, self._blocks, self._scratch("spills"), ranks)
        ranks.run_checked(self._guarded(self._check_is_shared))
        spills.take(ranks.run_checked(self._guarded(lambda: spills.give(self._writer.budget.part_bytes))))

        entries = self._store_share(progress)
        entries_by_rank = ranks.all_gather(entries)
        return ranks.run_on_root(self._guarded(lambda: self._commit(entries_by_rank)))

    def close(self) -> None:
        """Remove what is left of the pending output, if this rank holds it and nothing there can be resumed."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        self._terms = pending.terms  # the ranks may have failed while they were being told
        with suppress(OSError, StoreFailure):  # the next run clears up, and the first error is the one to report
            is_resumable = self._order.fingerprint is not None
            pending.close(keep=is_resumable and journal.is_worth_keeping(self._scratch("journal")))

    def _guarded(self, step: Callable[[], T]) -> Callable[[], T]:
        order = self._order
        step = writing_to(order.destination, order.author)(step)
        return blaming_other_stages(order.author, order.destination, order.footprint)(step)

    def _scratch(self, name: str) -> Location:
        return Location(self._order.destination.store, self._terms.scratch / name)

    def _begin(self) -> tuple[Terms, list[list[int]]]:
        """The terms, and the blocks that each of the first attempt's ranks has."""
        self._pending = begin_output(self._order, self._writer.budget.for_upload)
        terms = self._pending.terms
        members = self._ranks.members if terms.ranks == self._ranks.size else range(terms.ranks)
        return terms, self._share_out([[block] for block in self._blocks], members)

    def _lay_out(self, owners: Sequence[Sequence[int]]) -> Layout:
        budget = self._writer.budget
        has_file_per_part = budget.for_upload and not joins_parts(self._order.destination)
        file_bytes = budget.part_bytes if has_file_per_part else FILE_BYTES
        return lay_out(self._writer, self._blocks, owners, self._terms.edition, file_bytes)

    def _open(self) -> _Work:
        """Find what earlier attempts have stored, get the files ready, and share out the rest."""
        assert self._pending is not None
        layout = self._layout
        if self._order.fingerprint is not None:
            earlier = journal.recover(self._scratch("journal"), partial(self._pending.trusted, layout))
            self._entries = earlier.entries
            self._outcome = Outcome(self._size(earlier.entries), self._pending.has_dropped_work, earlier.overflows)
            with self._spoiling():
                check_cut_chunks(layout, earlier.entries)
        tickets = self._pending.open(layout)

        members = self._ranks.members
        left = [index for index in range(len(layout.parts)) if index not in self._entries]
        positions = self._share_out([layout.blocks_in(index) for index in left], members)
        shares = [[left[position] for position in share] for share in positions]
        numbers = [[number for index in share for number in layout.parts[index].blocks] for share in shares]
        return _Work(shares, spills_for(self._blocks, numbers, members), tickets, self._outcome.resumed_bytes)

    def _check_is_shared(self) -> None:
        if self._ranks.rank == 0:
            return
        sign = Location(self._order.destination.store, self._terms.sign)
        sign.store.forget()
        if not sign.exists():
            raise BridgeError(
                f"This rank cannot see {sign.parent}. The destination must be in a bucket, or on a shared file system."
            )

    def _store_share(self, progress: ProgressCallback | None) -> Entries:
        """Store this rank's parts, in rounds after each of which the ranks hear of any failure. Collective."""
        share = self._work.shares[self._ranks.rank]
        resumed_bytes = self._work.resumed_bytes // self._ranks.size
        meter = Meter(progress, resumed_bytes + self._size(share))
        if resumed_bytes:
            meter.add(resumed_bytes)
        rounds = 1
        if self._ranks.size > 1:
            rounds = math.ceil(self._order.nbytes / (self._ranks.size * _ROUND_BYTES))
        entries: Entries = {}
        for turn in range(rounds):
            parts = share[turn * len(share) // rounds : (turn + 1) * len(share) // rounds]
            entries |= self._ranks.run_checked(self._guarded(partial(self._store_parts, parts, meter)))
        return entries

    def _store_parts(self, parts: Sequence[int], meter: Meter) -> Entries:
        layout = self._layout
        numbers = {layout.blocks[number]: number for index in parts for number in layout.parts[index].blocks}
        sink = self._sink(parts)
        log = Journal(self._scratch("journal"), layout, sink.make_safe) if self._order.fingerprint else None
        entries: Entries = {}

        def store(block: Block) -> None:
            stored = sink.store(numbers[block], self._writer.encode(block, block.load()))
            entries.update(stored)
            if log:
                log.add(stored)
            meter.add(block.nbytes)

        try:
            with self._spoiling():
                executor.run_blocks(store, list(numbers), self._budget(parts))
        finally:
            if log:
                with suppress(OSError, StoreFailure):  # that costs only work, and must not hide the first error
                    log.flush()
        return entries

    @contextmanager
    def _spoiling(self) -> Iterator[None]:
        """Keep the next attempt from trusting the journal, if the source's data turns out to be at fault."""
        try:
            yield
        except BridgeError as error:
            if self._order.fingerprint and not _is_passing(error):
                journal.spoil(self._scratch("journal"))
            raise

    def _sink(self, parts: Sequence[int]) -> Sink:
        if self._writer.budget.for_upload:
            store = self._order.destination.store
            return PartSink(store, self._terms, self._work.tickets, self._writer, self._layout, parts)
        writers: Counter[str] = Counter()
        for share in self._work.shares:
            writers.update({self._layout.parts[index].file for index in share})
        shared = {file for file, count in writers.items() if count > 1}
        return FileSink(Path(self._terms.output), self._layout, shared, tags=self._order.fingerprint is not None)

    def _budget(self, parts: Sequence[int]) -> Budget:
        """A file of hundreds of gigabytes has larger parts, so fewer fit in memory at once."""
        budget = self._writer.budget
        if not budget.for_upload:
            return budget
        largest = max((self._size([index]) for index in parts), default=0)
        usual = 2 * budget.part_bytes
        return replace(budget, threads=max(budget.threads * usual // max(largest, usual), 1))

    def _size(self, parts: Iterable[int]) -> int:
        layout = self._layout
        return sum(layout.blocks[number].nbytes for index in parts for number in layout.parts[index].blocks)

    @paused_collector()
    def _commit(self, entries_by_rank: Sequence[Entries]) -> Outcome:
        """Store the metadata, and make the output the destination."""
        assert self._pending is not None
        layout = self._layout
        for entries in entries_by_rank:
            self._entries |= entries
        receipts: dict[str, list[Receipt]] = {name: [] for name in self._writer.tensors}
        for index, part in enumerate(layout.parts):
            for number, crc in zip(part.blocks, self._entries[index].crcs, strict=True):
                block = layout.blocks[number]
                receipts[block.name].append(Receipt(block.box, crc, layout.places[number]))
        for of_tensor in receipts.values():
            of_tensor.sort(key=attrgetter("box"))

        contents = self._writer.finish(receipts, self._terms.edition)
        self._outcome.warnings = self._pending.commit(layout, self._entries, contents)
        self.close()
        return self._outcome


def _is_passing(error: BaseException | None) -> bool:
    """Whether a disk or the network caused it, and not the data."""
    while error is not None:
        if isinstance(error, OSError | StoreFailure):
            return True
        error = error.__cause__
    return False
