"""Streams a writer's blocks into a staged output, on one rank or many, and commits it."""

import errno
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path

from bridge.core import executor
from bridge.core.blocks import Block, blocks_of
from bridge.core.distributed import DistributedTensor, SpillFiles, shards_needed
from bridge.core.dtypes import raw
from bridge.core.errors import BridgeError
from bridge.core.meter import Meter
from bridge.core.ranks import Ranks
from bridge.core.tensor import roots
from bridge.formats.writer import Receipt, Writer
from bridge.pipeline.commit import PendingOutput, begin_output
from bridge.pipeline.work_shares import Share, share_out
from bridge.storage.store import Location
from bridge.types import ProgressCallback

_ROUND_BYTES = 1 << 30  # ranks compare notes this often, so that one's failure stops the others promptly


@contextmanager
def _writing_to(destination: Location) -> Iterator[None]:
    """Turn the system's errors into one that names the destination and the remedy."""
    try:
        yield
    except OSError as error:
        remedy = "Choose another destination."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "The disk is full: free some space, or choose another."
        raise BridgeError(f"{destination} cannot be written: {error.strerror or error}. {remedy}") from error


def write(
    writer: Writer,
    destination: Location,
    overwrite: bool,
    ranks: Ranks,
    progress: ProgressCallback | None,
    plain_on_first: bool = False,
) -> None:
    """Write and commit an output. Collective.

    Either the destination is complete when this returns, or it is as it was.

    Args:
        writer: The tensors, and how the format lays them out.
        destination: Where the output goes.
        overwrite: Whether a checkpoint that is there may be replaced.
        ranks: The processes that share the work.
        progress: Told of this rank's bytes.
        plain_on_first: Whether the first rank alone writes the tensors that are not sharded.
    """
    _check_ranks_agree(writer, destination, ranks)
    writer.shared = ranks.size > 1
    output = _Output(writer, destination, ranks)
    try:
        staged, scratch, shares = ranks.run_on_root(lambda: output.begin(overwrite, plain_on_first))
        share = shares[ranks.rank]
        ranks.run_checked(lambda: output.write_spills(scratch, share))
        receipts = output.write_blocks(staged, share, progress)
        receipts_by_rank = ranks.all_gather(receipts)
        ranks.run_on_root(lambda: output.commit(receipts_by_rank))
    finally:
        output.close()


def _check_ranks_agree(writer: Writer, destination: Location, ranks: Ranks) -> None:
    facts = {"the destination": str(destination), "the format": type(writer).__name__}
    tensors = {name: f"{tensor!r} in blocks of {writer.shapes[name]}" for name, tensor in writer.tensors.items()}
    ranks.agree(tensors | facts)


class _Output:
    """The steps of writing one output, as one rank takes them. Only the first rank begins and commits it."""

    def __init__(self, writer: Writer, destination: Location, ranks: Ranks) -> None:
        self._writer = writer
        self._destination = destination
        self._ranks = ranks
        self._blocks = blocks_of(writer.tensors, writer.shapes)
        self._nbytes = sum(block.nbytes for block in self._blocks)
        self._pending: PendingOutput | None = None

    def begin(self, overwrite: bool, plain_on_first: bool) -> tuple[Location, Path, list[Share]]:
        """Create the staged output, and return its place, a folder for spills, and every rank's share of the blocks."""
        with _writing_to(self._destination):
            self._pending = begin_output(self._destination, overwrite, self._nbytes, self._writer.footprint)
            self._writer.prepare(self._pending.location)
        shares = share_out(self._blocks, self._ranks.members, plain_on_first)
        return self._pending.location, self._pending.scratch, shares

    def write_spills(self, folder: Path, share: Share) -> None:
        """Leave in files the parts of this rank's shards that other ranks' blocks need."""
        with _writing_to(self._destination):
            if not folder.is_dir():
                raise BridgeError(f"This rank cannot see {folder}. The destination must be on a shared file system.")
            for number, spills in enumerate(self._spill_files()):
                spills.prefix = folder / f"spill-{number}"
            for number, position in share.spills:
                block = self._blocks[number]
                shard, box = list(shards_needed(block.tensor, block.box))[position]
                shard.spill(box).write_bytes(raw(shard.load(box)))

    def _spill_files(self) -> list[SpillFiles]:
        """Those of each distributed tensor, in the same order on every rank."""
        sources = [root for tensor in self._writer.tensors.values() for root in roots(tensor)]
        spills = [source.spills for source in sources if isinstance(source, DistributedTensor)]
        return list(dict.fromkeys(spills))

    def write_blocks(self, staged: Location, share: Share, progress: ProgressCallback | None) -> list[Receipt]:
        """Write this rank's blocks, in rounds after each of which the ranks hear of any failure. Collective."""
        blocks = [self._blocks[number] for number in sorted(share.blocks)]
        meter = Meter(progress, sum(block.nbytes for block in blocks))
        rounds = 1
        if self._ranks.size > 1:
            rounds = math.ceil(self._nbytes / (self._ranks.size * _ROUND_BYTES))
        receipts = []
        for turn in range(rounds):
            start = turn * len(blocks) // rounds
            stop = (turn + 1) * len(blocks) // rounds
            receipts += self._ranks.run_checked(partial(self._write_round, staged, blocks[start:stop], meter))
        return receipts

    def _write_round(self, staged: Location, blocks: Sequence[Block], meter: Meter) -> list[Receipt]:
        def write_block(block: Block) -> Receipt:
            receipt = self._writer.write(staged, self._ranks.rank, block, block.load())
            meter.add(block.nbytes)
            return receipt

        with _writing_to(self._destination):
            return executor.run_blocks(write_block, blocks, self._writer.budget)

    def commit(self, receipts_by_rank: Sequence[Sequence[Receipt]]) -> None:
        """Write the metadata, and move the output into place."""
        assert self._pending is not None
        by_name: dict[str, list[Receipt]] = {name: [] for name in self._writer.tensors}
        for receipt in sorted(itertools.chain(*receipts_by_rank), key=attrgetter("box")):
            by_name[receipt.name].append(receipt)
        with _writing_to(self._destination):
            self._writer.finish(self._pending.location, by_name)
            self._pending.commit()
            self.close()

    def close(self) -> None:
        """Remove what is left of the pending output, if this rank holds it."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.close()
