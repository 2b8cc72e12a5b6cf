"""The one collective: each rank gets the boxes that it wants of sharded tensors, and nothing else is sent.

Large pieces go straight into their place. Small ones are packed, one bucket for each pair of ranks. All travel as
bytes, so the back end need not know the dtype.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from bridge.core.box import Box, Shape, tile_shape
from bridge.core.ranks import Ranks
from bridge.core.sharding import Holders, Sharding
from bridge.pytorch.process_groups import GroupRanks, lost, own_rank
from bridge.pytorch.shards import LiveShards
from bridge.pytorch.tensors import as_bits, as_bytes, unwrapped

ROUND_BYTES = 256 << 20  # of whole tensors in flight; two rounds' buffers exist at a time
_PACKED_BYTES = 256 << 10

Wanted = tuple[tuple[int, Box], ...]  # a rank, and a box that it wants


class Delivery(NamedTuple):
    shards: LiveShards
    wanted: Wanted
    device: torch.device  # of this rank's results


class _Route(NamedTuple):
    peer: int
    held: Box
    inside_held: tuple
    wanted: Box
    inside_wanted: tuple


def _cuts(piece: Box, whole: Box) -> tuple:
    """The arguments of `narrow`, for each axis along which `piece` is less than `whole`."""
    inside = piece.within(whole)
    return tuple((axis, inside.start[axis], size) for axis, size in enumerate(inside.shape) if size < whole.shape[axis])


def _part(tensor: torch.Tensor, cuts: tuple) -> torch.Tensor:
    for cut in cuts:
        tensor = tensor.narrow(*cut)
    return tensor


def _held_part(shards: LiveShards, route: _Route) -> torch.Tensor:
    return as_bits(unwrapped(_part(shards.local[route.held], route.inside_held)))


def _replicas(holders: Holders, layout: Sharding | None) -> dict[int, int]:
    """For each rank, its replica's position in every shard's list of ranks."""
    positions = {member: position for _, ranks in holders for position, member in enumerate(ranks)}
    if layout and holders:  # a rank whose shard is empty is in no list, and yet belongs to a replica
        for position, holder in enumerate(holders[0][1]):
            positions |= dict.fromkeys(layout.shard_group(holder), position)
    return positions


@lru_cache(maxsize=4096)
def _routes(
    holders: Holders, layout: Sharding | None, wanted: Wanted, window: Box, rank: int
) -> tuple[list[_Route], ...]:
    """What `rank` copies, sends and receives. A receiver is served by the replica that it belongs to."""
    replica = _replicas(holders, layout)
    copies, sends, receives = (list[_Route]() for _ in range(3))
    for receiver, box in wanted:
        for held, ranks in holders:
            sender = receiver if receiver in ranks else ranks[replica.get(receiver, 0) % len(ranks)]
            if rank in (sender, receiver) and (piece := held.overlap(box).overlap(window)).size:
                peer = sender if rank == receiver else receiver
                route = _Route(peer, held, _cuts(piece, held), box, _cuts(piece, box))
                (copies if sender == receiver else sends if rank == sender else receives).append(route)
    return copies, sends, receives


@lru_cache(maxsize=4096)
def _windows(shape: Shape, elements: int) -> list[tuple[Box, int]]:
    return [(box, box.size) for box in Box.whole(shape).tiles(tile_shape(shape, range(len(shape)), elements))]


def _rounds(orders: Sequence[Delivery]) -> Iterator[list[tuple[int, Box]]]:
    """Cut by the tensors' whole sizes, which every rank knows."""
    batch: list[tuple[int, Box]] = []
    filled = 0
    for number, (shards, _, _) in enumerate(orders):
        itemsize = shards.dtype.itemsize
        for window, size in _windows(shards.shape, ROUND_BYTES // itemsize):
            if batch and filled + size * itemsize > ROUND_BYTES:
                yield batch
                batch, filled = [], 0
            batch.append((number, window))
            filled += size * itemsize
    if batch:
        yield batch


def _wire(ranks: Ranks) -> torch.device:
    """Where the back end can send from. Gloo sends only from the host, and NCCL only from the device."""
    if isinstance(ranks, GroupRanks) and "nccl" in str(dist.get_backend(ranks.group)):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


class _Round:
    """The buffers and operations of one round. Making it may fail; running it allocates nothing on the device."""

    def __init__(self, wire: torch.device) -> None:
        self.wire = wire
        self.operations: list[tuple[Any, torch.Tensor, int]] = []
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # from this rank's own shards
        self.arrivals: list[tuple[torch.Tensor, torch.Tensor]] = []  # from buffers, once they are received
        self._outgoing: dict[tuple[int, str], list[torch.Tensor]] = {}
        self._incoming: dict[tuple[int, str], list[torch.Tensor]] = {}

    def send(self, peer: int, piece: torch.Tensor) -> None:
        if piece.nbytes < _PACKED_BYTES:
            self._outgoing.setdefault((peer, str(piece.dtype)), []).append(
                piece.reshape(-1) if piece.device == self.wire else piece.reshape(-1).to(self.wire)
            )
        else:
            self.operations.append((dist.isend, as_bytes(piece).to(self.wire), peer))

    def receive(self, peer: int, place: torch.Tensor) -> None:
        if place.nbytes < _PACKED_BYTES:
            self._incoming.setdefault((peer, str(place.dtype)), []).append(place)
            return
        if place.device != self.wire or not place.is_contiguous():
            self.arrivals.append((place, place := torch.empty(place.shape, dtype=place.dtype, device=self.wire)))
        self.operations.append((dist.irecv, as_bytes(place), peer))

    def pack(self) -> None:
        for (peer, _), pieces in sorted(self._outgoing.items(), key=lambda item: item[0]):
            self.operations.append((dist.isend, as_bytes(torch.cat(pieces)), peer))
        for (peer, _), places in sorted(self._incoming.items(), key=lambda item: item[0]):
            sizes = [place.numel() for place in places]
            bucket = torch.empty(sum(sizes), dtype=places[0].dtype, device=self.wire)
            self.operations.append((dist.irecv, as_bytes(bucket), peer))
            self.arrivals += [
                (place, part.view(place.shape)) for place, part in zip(places, bucket.split(sizes), strict=True)
            ]

    def run(self, group: Any, side: Any) -> None:
        """With a `side` stream, the copies to the host go on while the next round is sent."""
        try:
            batch = [dist.P2POp(operation, tensor, peer, group) for operation, tensor, peer in self.operations]
            works = dist.batch_isend_irecv(batch) if batch else []
            _copy(self.copies, side)
            for work in works:
                work.wait()
        except RuntimeError as error:
            raise lost(error) from error
        _copy(self.arrivals, side)


def _copy(pairs: list[tuple[torch.Tensor, torch.Tensor]], side: Any) -> None:
    if side:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side) if side else nullcontext():
        for place, piece in pairs:
            place.copy_(piece, non_blocking=bool(side))


def exchange(orders: Sequence[Delivery], ranks: Ranks) -> list[dict[Box, torch.Tensor]]:
    """For each order, new tensors with the boxes that this rank wants. Every rank of the team must call it."""
    rank, wire = own_rank(), _wire(ranks)
    offloads = any(order.shards.device.type == "cuda" and order.device.type == "cpu" for order in orders)
    side = torch.cuda.Stream() if offloads else None
    results: list[dict[Box, torch.Tensor]] = []

    def allocate() -> None:
        for shards, wanted, device in orders:
            pinned = device.type == "cpu" and shards.device.type == "cuda"
            options = {"dtype": shards.dtype, "device": device, "pin_memory": pinned}
            results.append({box: torch.empty(box.shape, **options) for member, box in wanted if member == rank})

    def prepare(batch: list[tuple[int, Box]]) -> _Round:
        this = _Round(wire)
        for number, window in batch:
            (shards, wanted, _), result = orders[number], results[number]
            copies, sends, receives = _routes(shards.holders, shards.sharding, wanted, window, rank)
            places = {box: as_bits(tensor) for box, tensor in result.items()}
            for route in copies:
                this.copies.append((_part(places[route.wanted], route.inside_wanted), _held_part(shards, route)))
            for route in sends:
                this.send(route.peer, _held_part(shards, route))
            for route in receives:
                this.receive(route.peer, _part(places[route.wanted], route.inside_wanted))
        this.pack()
        return this

    ranks.run_checked(allocate)
    in_flight: list[tuple[_Round, Any]] = []
    for batch in _rounds(orders):
        this = ranks.run_checked(lambda batch=batch: prepare(batch))  # type: ignore[misc]
        this.run(getattr(ranks, "group", None), side)
        if side:  # a round's buffers are held until its copies are done
            in_flight.append((this, side.record_event()))
            if len(in_flight) > 1:
                in_flight.pop(0)[1].synchronize()
    if side:
        side.synchronize()
    return results
