"""What makes it safe to go on with an earlier attempt: the same source and options, and no chunk left unchecked."""

import hashlib
from collections.abc import Collection, Iterator, Sequence

from zlib_ng import zlib_ng

from bridge.core import executor
from bridge.core.blocks import Block
from bridge.core.box import Box
from bridge.core.distributed import shards_needed
from bridge.core.dtypes import raw
from bridge.core.tensor import LazyTensor, NumpyTensor, has_distributed_root, roots
from bridge.core.tree import KeyPath, flatten
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.companions import CONFIG
from bridge.formats.writer import Edition, Writer
from bridge.pipeline.layout import Layout
from bridge.pipeline.plan import Options
from bridge.pipeline.source import Source
from bridge.reports.results import Plan
from bridge.rules.rule_lists import as_data
from bridge.storage.byte_sources import ByteSource
from bridge.storage.strided import StridedTensor

_LAYOUT_VERSION = 1  # raise it when the same blocks get other data files or parts, or other bytes


def fingerprint(source: Source, like: Source | None, options: Options, plan: Plan, writer: Writer) -> str | None:
    """A hash of all that decides the blocks of an output. None if the source has tensors in memory."""
    origins = _origins(source)
    if None in origins.values() or any(map(_is_on_several_ranks, writer.tensors.values())):
        return None
    budget = writer.budget
    facts = [
        _LAYOUT_VERSION,
        (origins, _origins(like) if like else None),
        [list(_versions(checkpoint)) for end in (source, like) if end for checkpoint in end.checkpoints],
        (as_data(options.rules), source.config(options.rules), options.stated_direction(), str(options.dtype)),
        (options.subtree, options.selection.include, options.selection.exclude),
        (source.reading.whole, source.reading.dequantize),
        plan.entries,
        (plan.format, budget.block_bytes, budget.for_upload),
        [_layout_of(name, writer) for name in writer.tensors],
        [_values_of(tensor) for tensor in writer.tensors.values()],
        writer.manifest.dumps(),
    ]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _layout_of(name: str, writer: Writer) -> tuple:
    """A tensor's shape and dtype, the shape of its blocks, and where the first of those goes."""
    tensor = writer.tensors[name]
    first = Block(name, tensor, Box.whole(writer.shapes[name]))
    return name, repr(tensor), first.box.shape, writer.place(first, Edition())


def _origins(source: Source) -> dict[KeyPath, tuple | None]:
    """For each tensor of a tree that was put together, its checkpoint and its path there. None if it is in memory."""
    if source.checkpoint:
        return {}
    known: dict[LazyTensor, tuple] = {}
    for number, checkpoint in enumerate(source.checkpoints):
        for path, leaf in flatten(checkpoint.tree).items():
            if isinstance(leaf, LazyTensor):
                known.setdefault(leaf, (number, path))
    tensors = {path: leaf for path, leaf in flatten(source.tree).items() if isinstance(leaf, LazyTensor)}
    return {path: known.get(tensor) for path, tensor in tensors.items()}


def _is_on_several_ranks(tensor: LazyTensor) -> bool:
    """Whether it keeps a value of `like` that this rank cannot read all of."""
    if not has_distributed_root(tensor):
        return False
    return any(shard.local is None for shard, _ in shards_needed(tensor, tensor.box))


def _versions(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    """The place and the version of each file that it is read from, the config and an adapter's files too."""
    folder = checkpoint.folder.resolve()
    for name in sorted({*checkpoint.files, CONFIG}):
        file = folder / name
        if file.is_file():
            yield str(file), file.version()
    for part in checkpoint.parts:
        yield from _versions(part)


def _values_of(tensor: LazyTensor) -> list[object]:
    """The kind of each operation that makes a tensor, and the values that the plan has made or `like` gives."""
    if isinstance(tensor, NumpyTensor):
        stored = tensor.array[tuple(slice(None) if stride else slice(1) for stride in tensor.array.strides)]
        return [zlib_ng.crc32(stored.tobytes())]
    if (tensor.live is not None or tensor.is_distributed) and not tensor.abstract:
        return [zlib_ng.crc32(raw(tensor.load(box))) for box in tensor.pieces(tensor.box)]
    return [type(tensor).__name__, *map(_values_of, tensor.inputs)]


def check_cut_chunks(layout: Layout, stored: Collection[int]) -> None:
    """Read in full each chunk of the source of which earlier attempts read only a part.

    A checksum is compared when its last byte is read, which for these would never happen.
    """
    if not stored:
        return
    done = [block for index in stored for block in layout.blocks_in(index)]
    left = [block for index in range(len(layout.parts)) if index not in stored for block in layout.blocks_in(index)]
    shared = _roots(done) & _roots(left)
    cut = _checked_chunks(done, shared) & _checked_chunks(left, shared)
    executor.run_requests(lambda chunk: chunk.audit(), cut)


def _roots(blocks: Sequence[Block]) -> set[LazyTensor]:
    tensors = {block.tensor for block in blocks}
    return {root for tensor in tensors for root in roots(tensor)}


def _checked_chunks(blocks: Sequence[Block], sources: set[LazyTensor]) -> set[ByteSource]:
    """The stored bytes with a checksum that are read by those of the blocks which are made from `sources`."""
    tensors = {tensor for tensor in {block.tensor for block in blocks} if sources.intersection(roots(tensor))}
    concerned = [block for block in blocks if block.tensor in tensors]
    needs = executor.run_requests(lambda block: list(block.tensor.needs(block.box)), concerned)
    chunks = [chunk for need in needs for chunk, _ in need if isinstance(chunk, StridedTensor)]
    return {chunk.byte_source for chunk in chunks if chunk.byte_source.checksum is not None}
