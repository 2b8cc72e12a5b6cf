"""The one collective for tensor data: each rank gets the boxes that it wants, and nothing else is sent.

The work goes in rounds of bounded size. Large pieces go straight into their place. Small ones are packed, one bucket
for each pair of ranks and dtype. All travel as bytes, so the back end need not know the dtype. Sends and receives
carry no tags: both sides of a pair work out the same pieces, and must post them in the same order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from bridge.core.box import Box, Shape, tile_shape
from bridge.core.ranks import Ranks
from bridge.core.sharding import Holders, Sharding
from bridge.pytorch.process_groups import GroupRanks, lost_rank, own_rank
from bridge.pytorch.shards import LiveShards
from bridge.pytorch.tensors import as_bits, as_bytes, unwrapped

ROUND_BYTES = 256 << 20  # of whole tensors in flight; two rounds' buffers exist at a time
_PACKED_BYTES = 256 << 10  # a piece below this size goes in a bucket

Pieces = dict[Box, torch.Tensor]  # some boxes of one tensor, with their data
Wanted = tuple[tuple[int, Box], ...]  # a rank, and a box that it wants
_Narrowing = tuple[tuple[int, int, int], ...]  # the arguments of `Tensor.narrow`, for each call
_Copy = tuple[torch.Tensor, torch.Tensor]  # a destination, and its source
_Batch = list[tuple[int, Box]]  # the index of a delivery, and a window of its tensor


class Delivery(NamedTuple):
    """A sharded tensor, and the boxes of it that each rank is to get."""

    shards: LiveShards
    wanted: Wanted
    device: torch.device  # of this rank's results


def exchange(deliveries: Sequence[Delivery], ranks: Ranks) -> list[Pieces]:
    """For each delivery, new tensors with the boxes that this rank wants. Collective."""
    rank = own_rank()
    group = ranks.group if isinstance(ranks, GroupRanks) else None
    wire = _wire_device(group)
    side_stream = torch.cuda.Stream() if any(map(_offloads, deliveries)) else None

    results = ranks.run_checked(partial(_allocate, deliveries, rank))
    in_flight: list[tuple[_Round, torch.cuda.Event]] = []
    for batch in _batches(deliveries):
        current = ranks.run_checked(partial(_prepare, batch, deliveries, results, rank, wire))
        current.run(group, side_stream)
        if side_stream:  # a round's buffers are held until its copies are done
            in_flight.append((current, side_stream.record_event()))
            if len(in_flight) > 1:
                in_flight.pop(0)[1].synchronize()
    if side_stream:
        side_stream.synchronize()
    return results


def _wire_device(group: dist.ProcessGroup | None) -> torch.device:
    """Where the back end can send from. Gloo sends only from the host, and NCCL only from the device."""
    if group is not None and "nccl" in str(dist.get_backend(group)):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _offloads(delivery: Delivery) -> bool:
    return delivery.shards.device.type == "cuda" and delivery.device.type == "cpu"


def _allocate(deliveries: Sequence[Delivery], rank: int) -> list[Pieces]:
    results = []
    for delivery in deliveries:
        shards, wanted, device = delivery
        pinned = _offloads(delivery)
        pieces = {}
        for receiver, box in wanted:
            if receiver == rank:
                pieces[box] = torch.empty(box.shape, dtype=shards.dtype, device=device, pin_memory=pinned)
        results.append(pieces)
    return results


def _batches(deliveries: Sequence[Delivery]) -> Iterator[_Batch]:
    """The work of each round. It is cut by the tensors' whole sizes, which every rank knows."""
    batch: _Batch = []
    filled = 0
    for index, (shards, _, _) in enumerate(deliveries):
        itemsize = shards.dtype.itemsize
        for window, size in _windows(shards.shape, ROUND_BYTES // itemsize):
            nbytes = size * itemsize
            if batch and filled + nbytes > ROUND_BYTES:
                yield batch
                batch = []
                filled = 0
            batch.append((index, window))
            filled += nbytes
    if batch:
        yield batch


@lru_cache(maxsize=4096)
def _windows(shape: Shape, elements: int) -> list[tuple[Box, int]]:
    """Boxes of at most `elements` that tile a tensor, each with its size."""
    tile = tile_shape(shape, range(len(shape)), elements)
    return [(box, box.size) for box in Box.whole(shape).tiles(tile)]


class _Route(NamedTuple):
    """One piece's way from a box that a rank holds to a box that a rank wants. `peer` is the other rank."""

    peer: int
    held: Box
    inside_held: _Narrowing
    wanted: Box
    inside_wanted: _Narrowing


class _Routes(NamedTuple):
    """What one rank does for one window of a tensor."""

    copies: list[_Route]
    sends: list[_Route]
    receives: list[_Route]


@lru_cache(maxsize=4096)
def _routes(holders: Holders, sharding: Sharding | None, wanted: Wanted, window: Box, rank: int) -> _Routes:
    """What `rank` copies, sends and receives. A receiver is served by the replica that it belongs to."""
    replica_of = _replicas(holders, sharding)
    routes = _Routes([], [], [])
    for receiver, box in wanted:
        replica = replica_of.get(receiver, 0)
        for held, ranks in holders:
            sender = receiver if receiver in ranks else ranks[replica % len(ranks)]
            if rank not in (sender, receiver):
                continue
            piece = held.overlap(box).overlap(window)
            if not piece.size:
                continue
            peer = sender if rank == receiver else receiver
            route = _Route(peer, held, _narrowing(piece, held), box, _narrowing(piece, box))
            if sender == receiver:
                routes.copies.append(route)
            elif rank == sender:
                routes.sends.append(route)
            else:
                routes.receives.append(route)
    return routes


def _replicas(holders: Holders, sharding: Sharding | None) -> dict[int, int]:
    """For each rank, its replica's position in every shard's list of ranks."""
    positions = {}
    for _, ranks in holders:
        for position, rank in enumerate(ranks):
            positions[rank] = position
    if sharding and holders:  # a rank whose shard is empty is in no list, and yet belongs to a replica
        _, ranks = holders[0]
        for position, rank in enumerate(ranks):
            positions |= dict.fromkeys(sharding.shard_group(rank), position)
    return positions


def _narrowing(piece: Box, outer: Box) -> _Narrowing:
    """How to get `piece` from a tensor that holds `outer`."""
    inside = piece.within(outer)
    calls = []
    for axis, size in enumerate(inside.shape):
        if size < outer.shape[axis]:
            calls.append((axis, inside.start[axis], size))
    return tuple(calls)


def _narrowed(tensor: torch.Tensor, narrowing: _Narrowing) -> torch.Tensor:
    for arguments in narrowing:
        tensor = tensor.narrow(*arguments)
    return tensor


def _held_piece(shards: LiveShards, route: _Route) -> torch.Tensor:
    piece = _narrowed(shards.local[route.held], route.inside_held)
    return as_bits(unwrapped(piece))


class _Round:
    """The buffers and operations of one round. Making it may fail; running it allocates nothing on the device."""

    def __init__(self, wire: torch.device) -> None:
        self._wire = wire
        self._operations: list[tuple[Callable, torch.Tensor, int]] = []  # isend or irecv, its bytes, and the peer
        self._arrivals: list[_Copy] = []  # from buffers, once they are received
        self._outgoing: dict[tuple[int, str], list[torch.Tensor]] = {}  # small pieces, by peer and dtype
        self._incoming: dict[tuple[int, str], list[torch.Tensor]] = {}
        self.copies: list[_Copy] = []  # from this rank's own shards

    def send(self, peer: int, piece: torch.Tensor) -> None:
        """Add a piece for `peer`."""
        if piece.nbytes >= _PACKED_BYTES:
            self._operations.append((dist.isend, as_bytes(piece).to(self._wire), peer))
            return
        flat = piece.reshape(-1)
        if piece.device != self._wire:
            flat = flat.to(self._wire)
        self._outgoing.setdefault((peer, str(piece.dtype)), []).append(flat)

    def receive(self, peer: int, destination: torch.Tensor) -> None:
        """Add a piece that `peer` will send, for `destination`."""
        if destination.nbytes < _PACKED_BYTES:
            self._incoming.setdefault((peer, str(destination.dtype)), []).append(destination)
            return
        buffer = destination
        if destination.device != self._wire or not destination.is_contiguous():
            buffer = torch.empty(destination.shape, dtype=destination.dtype, device=self._wire)
            self._arrivals.append((destination, buffer))
        self._operations.append((dist.irecv, as_bytes(buffer), peer))

    def pack(self) -> None:
        """Put the small pieces into buckets, once all have been added."""
        for peer, dtype in sorted(self._outgoing):
            bucket = torch.cat(self._outgoing[peer, dtype])
            self._operations.append((dist.isend, as_bytes(bucket), peer))
        for peer, dtype in sorted(self._incoming):
            destinations = self._incoming[peer, dtype]
            sizes = [destination.numel() for destination in destinations]
            bucket = torch.empty(sum(sizes), dtype=destinations[0].dtype, device=self._wire)
            self._operations.append((dist.irecv, as_bytes(bucket), peer))
            for destination, part in zip(destinations, bucket.split(sizes), strict=True):
                self._arrivals.append((destination, part.view(destination.shape)))

    def run(self, group: dist.ProcessGroup | None, side_stream: torch.cuda.Stream | None) -> None:
        """Send, receive and copy. With a side stream, the copies to the host go on while the next round is sent."""
        try:
            batch = [dist.P2POp(operation, tensor, peer, group) for operation, tensor, peer in self._operations]
            works = dist.batch_isend_irecv(batch) if batch else []
            _copy(self.copies, side_stream)
            for work in works:
                work.wait()
        except RuntimeError as error:
            raise lost_rank(error) from error
        _copy(self._arrivals, side_stream)


def _prepare(
    batch: _Batch, deliveries: Sequence[Delivery], results: Sequence[Pieces], rank: int, wire: torch.device
) -> _Round:
    prepared = _Round(wire)
    for index, window in batch:
        shards, wanted, _ = deliveries[index]
        copies, sends, receives = _routes(shards.holders, shards.sharding, wanted, window, rank)
        outputs = {box: as_bits(tensor) for box, tensor in results[index].items()}
        for route in copies:
            destination = _narrowed(outputs[route.wanted], route.inside_wanted)
            prepared.copies.append((destination, _held_piece(shards, route)))
        for route in sends:
            prepared.send(route.peer, _held_piece(shards, route))
        for route in receives:
            destination = _narrowed(outputs[route.wanted], route.inside_wanted)
            prepared.receive(route.peer, destination)
    prepared.pack()
    return prepared


def _copy(copies: list[_Copy], side_stream: torch.cuda.Stream | None) -> None:
    if side_stream:
        side_stream.wait_stream(torch.cuda.current_stream())
    non_blocking = side_stream is not None
    with torch.cuda.stream(side_stream) if side_stream else nullcontext():
        for destination, source in copies:
            destination.copy_(source, non_blocking=non_blocking)
