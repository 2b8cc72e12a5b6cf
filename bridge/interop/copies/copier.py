"""Fills boxes of planned tensors from live shards. It is compiled once, and run for any state of the same layout."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from bridge.core import executor
from bridge.core.blocks import Block
from bridge.core.budget import Budget, parse_size
from bridge.core.meter import Meter
from bridge.core.ranks import Ranks
from bridge.core.tensor import roots
from bridge.interop.copies import buffers as arrays
from bridge.interop.copies.buffers import Array, Viewer
from bridge.interop.copies.inputs import Buffers, Inputs, is_live
from bridge.interop.copies.orders import Orders, padded_bytes
from bridge.interop.copies.routes import Applied, Move, Piece, Scratch, Shard, Value, moves_for, pieces_of
from bridge.types import ByteSize

if TYPE_CHECKING:
    from bridge.interop.copies.mail import Mail, Mailboxes

_INBOX = object()  # the key of a round's messages, among the buffers
_LEAST_FOR_THREADS = 32 << 10  # the mean bytes of a batch's copies. Below it, threads only wait for each other

_Reader = Callable[[Buffers], Array]


class Sink(Protocol):
    """Gives the memory that a copier fills. A block is known by its position in the copier's list."""

    def open(self, position: int) -> Array | None:
        """The memory for a block. With none, its values are computed, and so checked, and then dropped."""

    def close(self, position: int) -> None:
        """Take a block's memory back, filled."""


class Failure:
    """The first error of work that the other ranks cannot wait for. They all hear of it at the end of the call."""

    def __init__(self) -> None:
        self.error: Exception | None = None

    def attempt(self, work: Callable[[], Any]) -> None:
        """Run `work`, and keep its error."""
        try:
            work()
        except Exception as error:
            self.error = self.error or error

    def unless_failed(self, work: Callable[[], Any]) -> None:
        """As `attempt`, but nothing is run after an error."""
        if self.error is None:
            self.attempt(work)

    def raise_any(self) -> None:
        """Raise the error, if there was one."""
        if self.error is not None:
            raise self.error


class _Copy(NamedTuple):
    position: int  # of the block
    place: Viewer
    read: _Reader


@dataclass
class _Batch:
    """Copies that may run at once, with the blocks that they begin and end."""

    opens: list[int] = field(default_factory=list)
    copies: list[_Copy] = field(default_factory=list)
    closes: list[int] = field(default_factory=list)
    nbytes: int = 0


class Copier:
    """The copies that fill `blocks`. Making it needs no other rank; `connect` and `run` are collective.

    A quarter of `max_memory` each goes to what is sent, what is received, the blocks that wait to be uploaded or
    put together, and the temporaries of casts.

    Attributes:
        blocks: What it fills.
        is_connected: Whether the other ranks know what it needs of them.
    """

    def __init__(self, blocks: Sequence[Block], inputs: Inputs, ranks: Ranks, max_memory: ByteSize) -> None:
        self.blocks = blocks
        self._orders = Orders(ranks)
        self.is_connected = ranks.size == 1
        self._mail: Mail | None = None
        self._inputs = inputs
        self._ranks = ranks
        self._quarter = parse_size(max_memory) // 4
        self._budget = _share_of(Budget.of(max_memory), ranks)
        self._names: set[str] = set()
        self._rounds = [[_Batch()]]
        for position, block in enumerate(blocks):
            self._add(position, block)

    @property
    def names(self) -> set[str]:
        """The inputs that this rank reads, for itself or for others."""
        if self._mail:
            return self._names | self._mail.names
        return self._names

    @property
    def has_mail(self) -> bool:
        """Whether any rank sends anything."""
        return self._mail is not None

    def _add(self, position: int, block: Block) -> None:
        self._rounds[-1][-1].opens.append(position)
        for tile in block.tensor.pieces(block.box, self._tile_bytes(block)):
            moves = moves_for(block.tensor, tile, block.box, self._inputs)
            batch = self._batch_for(moves)
            batch.copies += [_Copy(position, arrays.viewer(move.place), self._reader(move.value)) for move in moves]
            batch.nbytes += tile.size * block.tensor.dtype.itemsize
        self._rounds[-1][-1].closes.append(position)
        if self._rounds[-1][-1].nbytes >= self._quarter // 2:
            self._rounds[-1].append(_Batch())

    def _tile_bytes(self, block: Block) -> int:
        """Small tiles suit a CPU's cache and its threads, and large ones a GPU. A cast's source may be the wider."""
        live = [self._inputs.of(root) for root in roots(block.tensor) if is_live(root)]
        is_on_gpu = any(one.layout.is_on_gpu for one in live)
        nbytes = self._quarter // 4 if is_on_gpu else self._budget.block_bytes // 4
        itemsize = block.tensor.dtype.itemsize
        widest = max([itemsize, *(one.dtype.itemsize for one in live)])
        return max(nbytes // widest, 1) * itemsize

    def _batch_for(self, moves: Sequence[Move]) -> _Batch:
        """The batch for one tile, in a new round if the inbox has no room for what the tile needs."""
        pieces = [piece for move in moves for piece in pieces_of(move.value)]
        needed = sum(padded_bytes(piece) for piece in pieces if self._orders.is_remote(piece))
        if needed and self._orders.round_bytes and self._orders.round_bytes + needed > self._quarter:
            self._orders.begin_round()
            self._rounds.append([_Batch()])
        return self._rounds[-1][-1]

    def _reader(self, value: Value) -> _Reader:
        """A function that gives `value` from a call's buffers. It refers to none of the source's tensors."""
        if isinstance(value, Applied):
            node = value.node
            readers = [self._reader(argument) for argument in value.arguments]
            return lambda buffers: arrays.applied(node, [read(buffers) for read in readers])
        if self._orders.is_remote(value):
            return self._received(value)

        origin = value.origin
        is_whole = isinstance(origin, Shard) and value.crop.shape == origin.box.shape
        view = arrays.cropper(value.crop, value.steps, is_whole)
        if isinstance(origin, Shard):
            name = origin.input.name
            position = origin.input.layout.boxes.index(origin.box)
            self._names.add(name)
            return lambda buffers: view(buffers[name][position])
        if isinstance(origin, Scratch):
            copies = [_Copy(0, arrays.viewer(move.place), self._reader(move.value)) for move in origin.moves]
            return lambda buffers: view(_filled(origin, copies, buffers))
        return lambda _: view(origin)

    def _received(self, piece: Piece) -> _Reader:
        assert isinstance(piece.origin, Shard)
        sender, offset = self._orders.add(piece)
        shape = piece.shape
        dtype = piece.origin.input.dtype
        return lambda buffers: arrays.typed(buffers[_INBOX][sender], offset, shape, dtype)

    def connect(self, shares_flags: bool = False) -> None:
        """Tell the other ranks what this one needs of them. Collective.

        Args:
            shares_flags: Get ready for `on_any_rank`, even if nothing else is to be sent.
        """
        if self._ranks.size == 1:
            return
        from bridge.interop.copies.mail import Mail, Notice  # it imports torch

        reports = self._ranks.all_gather((Notice.of(self._orders, self._inputs), shares_flags))
        notices = [notice for notice, _ in reports]
        needs_mail = any(notice.sizes or flag for notice, flag in reports)
        self._mail = Mail(self._orders, notices, self._inputs, self._ranks, self._quarter) if needs_mail else None
        self.is_connected = True

    def take_over(self, previous: Copier | None) -> None:
        """Use the connection of an earlier copier over the same inputs, if that needed the same of the other ranks."""
        if previous is None or not previous.is_connected:
            return
        if self._orders.by_sender == previous._orders.by_sender and bool(self.blocks) == bool(previous.blocks):
            self._mail = previous._mail
            self.is_connected = True

    def on_any_rank(self, flag: bool) -> bool:
        """Whether any rank's flag is set, if one of them has connected with `shares_flags`. Collective."""
        if self._mail:
            return self._mail.on_any_rank(flag)
        return flag and self._ranks.size == 1

    def allocate(self) -> Mailboxes | None:
        """The memory that one run sends from and receives into."""
        return self._mail.allocate() if self._mail else None

    def run(self, buffers: Buffers, mailboxes: Mailboxes | None, sink: Sink, failure: Failure, meter: Meter) -> None:
        """Fill the blocks. After a failure, this rank only goes on sending and receiving. Collective.

        Args:
            buffers: The memory of the inputs that are in `names`.
            mailboxes: What `allocate` gave.
            sink: Where the blocks go.
            failure: Takes the first error, which this does not raise unless a rank is lost.
            meter: Counts the bytes.
        """
        memory: dict[int, Array | None] = {}
        shared_rounds = self._mail.rounds if self._mail else 0
        is_on_host = arrays.are_on_host(chain.from_iterable(buffers.values()))
        for number in range(max(shared_rounds, len(self._rounds))):
            at_hand = buffers
            if self._mail and number < shared_rounds:
                assert mailboxes is not None
                messages = self._mail.deliver(number, buffers, mailboxes, failure.attempt)
                is_on_host = is_on_host and arrays.are_on_host(messages.values())
                at_hand = {**buffers, _INBOX: messages}
            batches = self._rounds[number] if number < len(self._rounds) else []
            for batch in batches:
                failure.unless_failed(partial(self._run_batch, batch, at_hand, is_on_host, sink, memory, meter))
        if not is_on_host:  # the source's framework may reuse its memory as soon as the call returns
            failure.attempt(lambda: arrays.synchronize(list(chain.from_iterable(buffers.values()))))

    def _run_batch(
        self, batch: _Batch, buffers: Buffers, is_on_host: bool, sink: Sink, memory: dict[int, Array], meter: Meter
    ) -> None:
        for position in batch.opens:
            memory[position] = sink.open(position)

        def run_copy(copy: _Copy) -> None:
            position, place, read = copy
            values = read(buffers)
            if memory[position] is not None:
                arrays.assign(place(memory[position]), values)

        # Work on a GPU stays on this thread, whose current stream is the caller's.
        is_on_host = is_on_host and arrays.are_on_host(memory.values())
        if is_on_host and self._suits_threads(batch):
            executor.run(run_copy, batch.copies, self._budget)
        else:
            for copy in batch.copies:
                run_copy(copy)

        if not is_on_host:
            arrays.synchronize([one for one in memory.values() if one is not None])
        for position in batch.closes:
            del memory[position]
            sink.close(position)
        if batch.nbytes:
            meter.add(batch.nbytes)

    def _suits_threads(self, batch: _Batch) -> bool:
        has_work = batch.nbytes > self._budget.block_bytes // 4
        return has_work and self._budget.threads > 1 and batch.nbytes >= _LEAST_FOR_THREADS * len(batch.copies)


def _share_of(budget: Budget, ranks: Ranks) -> Budget:
    """The ranks on one machine share its cores, and these threads never wait for a disk."""
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size))
    cores = max((os.cpu_count() or 1) // neighbours, 1)
    return Budget(min(budget.threads, cores), budget.block_bytes)


def _filled(scratch: Scratch, copies: Sequence[_Copy], buffers: Buffers) -> Array:
    memory = None
    for _, place, read in copies:
        values = read(buffers)
        if memory is None:
            memory = arrays.empty_beside(values, scratch.shape, scratch.dtype)
        arrays.assign(place(memory), values)
    return memory
