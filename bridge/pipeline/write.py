"""Streams a writer's blocks into a staged output, on one rank or many, and commits it."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bridge.core import executor
from bridge.core.blocks import Block, blocks_of
from bridge.core.distributed import DistributedTensor, shards_needed
from bridge.core.dtypes import raw
from bridge.core.errors import BridgeError
from bridge.core.meter import Meter
from bridge.core.ranks import Ranks
from bridge.core.tensor import roots
from bridge.formats.checkpoint import Receipt, Writer
from bridge.pipeline.staging import Staging
from bridge.pipeline.work_shares import shares
from bridge.storage.decompress import release_workspaces
from bridge.types import ProgressCallback

_ROUND_BYTES = 1 << 30  # ranks compare notes this often, so that one's failure stops the others promptly


@contextmanager
def _writing_to(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "The disk is full: free some space, or choose another." if full else "Choose another destination."
        raise BridgeError(f"{destination} cannot be written: {error.strerror or error}. {remedy}") from error


def write(
    writer: Writer,
    destination: Path,
    overwrite: bool,
    ranks: Ranks,
    progress: ProgressCallback | None,
    plain_on_first: bool = False,
) -> None:
    """Collective. Either the destination is complete when this returns, or it is as it was."""
    blocks = blocks_of(writer.tensors, writer.shapes)
    total = sum(block.nbytes for block in blocks)
    ranks.agree(
        {name: f"{tensor!r} in blocks of {writer.shapes[name]}" for name, tensor in writer.tensors.items()}
        | {"the destination": str(destination), "the format": type(writer).__name__}
    )
    writer.shared = ranks.size > 1
    staged: list[Staging] = []
    receipts: list[Receipt] = []

    @_writing_to(destination)
    def begin() -> tuple[Path, list]:
        staged.append(Staging(destination, overwrite, total, writer.outline))
        writer.prepare(staged[0].path)
        return staged[0].path, shares(blocks, ranks.members, plain_on_first)

    @_writing_to(destination)
    def write_spills() -> None:
        if not path.parent.is_dir():
            raise BridgeError(f"This rank cannot see {path.parent}. The destination must be on a shared file system.")
        spread = [
            root for tensor in writer.tensors.values() for root in roots(tensor) if isinstance(root, DistributedTensor)
        ]
        for number, spills in enumerate(dict.fromkeys(tensor.spills for tensor in spread)):
            spills.prefix = path.parent / f"parcel-{number}"
        for number, position in share.spills:
            shard, box = list(shards_needed(blocks[number].tensor, blocks[number].box))[position]
            shard.spill(box).write_bytes(raw(shard.load(box)))

    @_writing_to(destination)
    def write_blocks(some: Sequence[Block]) -> None:
        def write_one(block: Block) -> Receipt:
            receipt = writer.write(path, ranks.rank, block, block.load())
            meter.add(block.nbytes)
            return receipt

        receipts.extend(executor.run_blocks(write_one, some, writer.budget))

    @_writing_to(destination)
    def commit() -> None:
        by_name: dict[str, list[Receipt]] = {name: [] for name in writer.tensors}
        for receipt in sorted((receipt for found in everyone for receipt in found), key=lambda receipt: receipt.box):
            by_name[receipt.name].append(receipt)
        writer.finish(path, by_name)
        staged[0].commit()
        staged.pop().close()

    try:
        path, all_shares = ranks.run_on_root(begin)
        share = all_shares[ranks.rank]
        ranks.run_and_gather(write_spills)
        mine = [blocks[number] for number in sorted(share.whole + share.mixed)]
        meter = Meter(progress, sum(block.nbytes for block in mine))
        rounds = 1 if ranks.size == 1 else -(-total // (ranks.size * _ROUND_BYTES))
        for turn in range(rounds):
            some = mine[turn * len(mine) // rounds : (turn + 1) * len(mine) // rounds]
            ranks.run_and_gather(lambda some=some: write_blocks(some))  # type: ignore[misc]
        everyone = ranks.all_gather(receipts)
        ranks.run_on_root(commit)
    finally:
        release_workspaces()
        for staging in staged:
            staging.close()
