"""Reads a checkpoint's stored bytes, and checks them against its checksums."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from bridge.core import executor
from bridge.core.budget import Budget
from bridge.core.errors import BridgeError, StoreFailure, if_readable
from bridge.core.extents import Extent
from bridge.core.meter import Meter
from bridge.core.tensor import ChunkedTensor, LazyTensor
from bridge.core.text import counted, folded_lines, listed
from bridge.formats import orbax
from bridge.formats.orbax.zarr import AbsentChunk
from bridge.pipeline.source import Source
from bridge.storage.byte_sources import ByteSource
from bridge.storage.strided import StridedTensor, stored_checksum
from bridge.types import ProgressCallback


@dataclass
class Audit:
    """What reading some tensors showed.

    Attributes:
        faults: The damage, with a line for each tensor.
        unchecked: The names of the tensors that have no checksums.
    """

    faults: list[str] = field(default_factory=list)
    unchecked: set[str] = field(default_factory=set)


def _pieces(tensor: LazyTensor) -> Iterator[LazyTensor]:
    """The stored arrays and absent chunks that `tensor` is read from."""
    parts = tensor.inputs
    if isinstance(tensor, ChunkedTensor):
        parts = [tensor.piece(row) for row in range(len(tensor.starts))]
    if not parts:
        yield tensor
    for part in parts:
        yield from _pieces(part)


def audit(tensors: Mapping[str, LazyTensor], progress: ProgressCallback | None) -> Audit:
    """Read every stored byte of these tensors, once."""
    meter = Meter(progress, sum(tensor.nbytes for tensor in tensors.values()))
    result = Audit()
    seen: set[ByteSource] = set()

    def check(name: str) -> str | None:
        try:
            for piece in _pieces(tensors[name]):
                if isinstance(piece, StridedTensor) and piece.byte_source not in seen:
                    seen.add(piece.byte_source)
                    piece.byte_source.audit()
                if piece.nbytes and stored_checksum(piece) is None:
                    result.unchecked.add(name)
        except StoreFailure:
            raise
        except BridgeError as error:
            return f"{name}: {error}"
        finally:
            meter.add(tensors[name].nbytes)
        return None

    def extents_of(name: str) -> Iterator[Extent]:
        tensor = tensors[name]
        if tensor.is_remote and tensor.nbytes:
            yield from tensor.extents(tensor.box)

    faults = executor.run_reading(check, list(tensors), extents_of, Budget.of())
    result.faults = [fault for fault in faults if fault]
    return result


def absent_chunks_in(source: Source) -> list[str]:
    """The `absent_chunk_notes` of a whole source. Only Orbax leaves chunks out, so no other's are opened to look."""
    if source.checkpoint is None or source.checkpoint.format != orbax.NAME:
        return []
    return absent_chunk_notes(source.checkpoint.stored, source.label)


def absent_chunk_notes(tensors: Mapping[str, LazyTensor], where: str) -> list[str]:
    """A warning of the chunks that read as zeros because they are not there."""
    names = []
    count = 0
    for name, tensor in tensors.items():
        with if_readable():  # reading its data reports that
            absent = [piece for piece in _pieces(tensor) if isinstance(piece, AbsentChunk)]
            if absent:
                names.append(name)
                count += len(absent)
    if not names:
        return []
    return [
        f"{where} has {counted(count, 'absent chunk')}, in {listed(folded_lines(names), 10)}. Such "
        "chunks read as zeros, and were not checked: this Orbax left out those that held only zeros, so a lost one "
        "looks the same."
    ]
