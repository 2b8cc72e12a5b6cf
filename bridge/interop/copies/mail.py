"""Brings each rank the pieces of other ranks' shards that it has ordered, in rounds of bounded size.

Ordering is done once. After that, a round is one message for each pair of ranks that has anything to send, and no rank
needs to tell another what comes.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from bridge.core.ranks import Ranks
from bridge.interop.copies.buffers import Array, Viewer, assign, cropper, typed
from bridge.interop.copies.inputs import Buffers, Inputs
from bridge.interop.copies.orders import Order, Orders
from bridge.interop.copies.torch_buffers import as_buffer
from bridge.pytorch.wire import Message, Wire

_Sizes = Mapping[tuple[int, int], int]  # the bytes of each message that one rank gets, by its round and its sender


class Notice(NamedTuple):
    """What each rank tells all the others, before the orders go to those that they concern."""

    sizes: _Sizes
    order_bytes: Mapping[int, int]
    is_on_gpu: bool

    @classmethod
    def of(cls, orders: Orders, inputs: Inputs) -> "Notice":
        """The notice of this rank's orders."""
        order_bytes = {sender: len(pickle.dumps(wanted)) for sender, wanted in orders.by_sender.items()}
        is_on_gpu = any(one.layout.is_on_gpu for one in inputs.by_name.values())
        return cls(dict(orders.sizes), order_bytes, is_on_gpu)


class _Parcel(NamedTuple):
    """One piece of this rank's shards, and where it goes in a message."""

    order: Order
    position: int  # among the input's shards
    view: Viewer
    dtype: np.dtype


class _Batch(NamedTuple):
    """The peers of one batch of sends and receives, each with the length of its message."""

    sends: list[tuple[int, int]]
    receives: list[tuple[int, int]]


class Mailboxes(NamedTuple):
    """The bytes that one call sends from and receives into."""

    outbox: torch.Tensor
    inbox: torch.Tensor


class Mail:
    """The exchange that the ranks' orders call for. Making it is collective.

    Args:
        orders: What this rank wants of the others.
        notices: Every rank's notice.
        inputs: The tensors that orders name.
        ranks: The ranks that take part.
        limit: The most bytes that a rank packs at once, unless one message is longer.

    Attributes:
        rounds: How many rounds every rank must take part in.
        names: The inputs that this rank sends pieces of.
    """

    def __init__(self, orders: Orders, notices: Sequence[Notice], inputs: Inputs, ranks: Ranks, limit: int) -> None:
        self._ranks = ranks
        self._rank = ranks.members[ranks.rank]
        self._wire = Wire(ranks, any(notice.is_on_gpu for notice in notices))
        self.rounds = max((round_ + 1 for notice in notices for round_, _ in notice.sizes), default=0)
        self._batches = [self._batches_of(round_, notices, limit) for round_ in range(self.rounds)]

        self._parcels: dict[tuple[int, int], list[_Parcel]] = defaultdict(list)  # by round and receiver
        for receiver, received in self._swap_orders(orders, notices).items():
            for order in received:
                held = inputs.by_name[order.name]
                position = held.layout.boxes.index(order.shard)
                parcel = _Parcel(order, position, cropper(order.crop, order.steps), held.dtype)
                self._parcels[order.round, receiver].append(parcel)
        self.names = {parcel.order.name for parcels in self._parcels.values() for parcel in parcels}

    def _swap_orders(self, orders: Orders, notices: Sequence[Notice]) -> dict[int, list[Order]]:
        """Each rank's orders to this one. All-gathering them would grow with the square of the ranks."""
        sends = []
        for sender, wanted in orders.by_sender.items():
            data = torch.frombuffer(bytearray(pickle.dumps(wanted)), dtype=torch.uint8)
            sends.append((sender, data.to(self._wire.device)))
        receives = [
            (receiver, self._bytes(notice.order_bytes[self._rank]))
            for receiver, notice in zip(self._ranks.members, notices, strict=True)
            if self._rank in notice.order_bytes
        ]
        self._wire.swap(sends, receives)
        return {receiver: pickle.loads(data.cpu().numpy().tobytes()) for receiver, data in receives}  # our own ranks'

    def _batches_of(self, round_: int, notices: Sequence[Notice], limit: int) -> list[_Batch]:
        """A round's messages. Every rank may want the same rank's shard, so that one serves a few at a time.

        Going round the ring of ranks, each sends to the next, then to the one after, and so on. All ranks cut that
        sequence at the same places.
        """
        members = self._ranks.members
        size = len(members)
        own = self._ranks.rank
        lengths = np.array([[notice.sizes.get((round_, sender), 0) for sender in members] for notice in notices])
        senders = np.arange(size)

        batches = [_Batch([], [])]
        packed = np.zeros(size, np.int64)
        for distance in range(1, size):
            sent = lengths[(senders + distance) % size, senders]
            if packed.any() and (packed + sent).max() > limit:
                batches.append(_Batch([], []))
                packed[:] = 0
            packed += sent
            if sent[own]:
                batches[-1].sends.append((members[(own + distance) % size], int(sent[own])))
            if sent[own - distance]:
                batches[-1].receives.append((members[own - distance], int(sent[own - distance])))
        return batches

    def allocate(self) -> Mailboxes:
        """An outbox and an inbox for all the rounds of one call, so that no round fails for want of them."""
        sent = [sum(length for _, length in batch.sends) for batches in self._batches for batch in batches]
        received = [sum(length for batch in batches for _, length in batch.receives) for batches in self._batches]
        return Mailboxes(self._bytes(max(sent, default=0)), self._bytes(max(received, default=0)))

    def deliver(
        self,
        round_: int,
        buffers: Buffers,
        mailboxes: Mailboxes,
        attempt: Callable[[Callable[[], None]], None],
    ) -> dict[int, Array]:
        """One round's messages to this rank, by their senders. They last until the next round. Collective.

        Args:
            round_: Its number.
            buffers: This rank's shards.
            mailboxes: What `allocate` gave.
            attempt: Runs the packing, and keeps its error for later, since the other ranks are waiting.
        """
        outbox, inbox = mailboxes
        messages: dict[int, Array] = {}
        for batch in self._batches[round_]:
            sends, _ = _cut(outbox, batch.sends)
            receives, inbox = _cut(inbox, batch.receives)
            attempt(partial(self._pack, round_, sends, buffers))
            self._wire.swap(sends, receives)
            messages |= {sender: as_buffer(data) for sender, data in receives}
        return messages

    def _pack(self, round_: int, sends: Sequence[Message], buffers: Buffers) -> None:
        for receiver, data in sends:
            message = as_buffer(data)
            for order, position, view, dtype in self._parcels[round_, receiver]:
                assign(typed(message, order.offset, order.shape, dtype), view(buffers[order.name][position]))

    def on_any_rank(self, flag: bool) -> bool:
        """Whether any rank's flag is set, by way of the first rank. Collective, and no object is pickled."""
        first, *others = self._ranks.members
        own = torch.tensor([flag], dtype=torch.uint8, device=self._wire.device)
        if self._rank != first:
            self._wire.swap([(first, own)], [])
            self._wire.swap([], [(first, own)])
            return bool(own)
        flags = [(rank, self._bytes(1)) for rank in others]
        self._wire.swap([], flags)
        verdict = torch.cat([own, *(data for _, data in flags)]).amax(0, keepdim=True)
        self._wire.swap([(rank, verdict) for rank in others], [])
        return bool(verdict)

    def _bytes(self, length: int) -> torch.Tensor:
        return torch.empty(length, dtype=torch.uint8, device=self._wire.device)


def _cut(data: torch.Tensor, lengths: Sequence[tuple[int, int]]) -> tuple[list[Message], torch.Tensor]:
    """A message for each peer from the start of `data`, and what is left."""
    messages = []
    for peer, length in lengths:
        messages.append((peer, data[:length]))
        data = data[length:]
    return messages, data
