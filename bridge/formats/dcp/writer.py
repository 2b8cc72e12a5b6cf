"""Writes a DCP folder whose chunks are blocks, so that a rank of any job reads little more than its shard."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from bridge.core.blocks import Block, block_shape
from bridge.core.box import Box, Shape
from bridge.core.budget import Budget
from bridge.core.dtypes import raw
from bridge.core.roles import Role
from bridge.core.tensor import AbstractTensor, LazyTensor
from bridge.core.tree import Index, branch, children, dotted, flatten
from bridge.core.values import Pickled
from bridge.formats.checkpoint import Receipt, Writer, combined
from bridge.formats.dcp import CLASSES, METADATA, STORAGE_INFO, VALUES
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_names, stored_paths
from bridge.formats.pickles.emit import Pairs, dumps, instance, torch_dtype
from bridge.formats.torch_file.archive import Layout
from bridge.storage.regions import write_at, write_region


def _is_tensor(node: Any) -> bool:
    return isinstance(node, LazyTensor) and node.role != Role.NUMPY


def _is_entered(node: Any) -> bool:
    """DCP enters mappings, and lists with a tensor or a mapping inside. It pickles all else whole."""
    return isinstance(node, Mapping) or (
        isinstance(node, list) and any(_is_tensor(child) or _is_entered(child) for child in node)
    )


def items(node: Any, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """What DCP stores under a key of its own, with the path."""
    if _is_entered(node) or (not path and children(node) is not None):
        for key, child in children(node) or ():
            yield from items(child, (*path, key))
    else:
        yield path, node


@lru_cache(maxsize=1024)
def _chunk_layout(shape: Shape, dtype: np.dtype) -> Layout:
    return Layout(AbstractTensor(shape, dtype))


def _size(values: Shape) -> Pickled:
    return Pickled("torch.Size", (values,))


class DcpWriter(Writer):
    def __init__(self, tree: Any, manifest: Manifest, budget: Budget) -> None:
        found = dict(items(tree))
        stored = {path: (str(new[0]), *new[1:]) for path, new in stored_paths(found).items()}
        self._paths = {dotted(stored[path]): stored[path] for path in found}
        names = {path: dotted(stored[path]) for path, node in found.items() if _is_tensor(node)}
        super().__init__(tree, manifest, budget)
        self._chunked = {name: found[path] for path, name in names.items()}

        # The pickled values share one file. Tensors inside them, as in a tuple, are streamed into their places.
        self._values: dict[str, tuple[int, Layout]] = {}
        self._slabs: dict[str, int] = {}
        self._slab_names: dict[tuple[str, LazyTensor], str] = {}
        at = 0
        for path, node in found.items():
            if path not in names or not node.nbytes:
                value = AbstractTensor(node.shape, node.dtype) if path in names else node
                inner = {} if path in names else self._inner_names(value, stored[path])
                names |= {(*path, *below): name for below, name in inner.items()}
                at = self._place_value(dotted(stored[path]), value, at, {branch(value, p): n for p, n in inner.items()})
        self.manifest = manifest.describing(tree, names)
        self.tensors |= self._chunked
        self.shapes = {name: block_shape(tensor, budget) for name, tensor in self.tensors.items()}
        self._ends: dict[int, list[int]] = {}
        self._lock = threading.Lock()

    @staticmethod
    def _inner_names(value: Any, path: tuple) -> dict[tuple, str]:
        leaves = flatten(value)
        names = stored_names((*path, *below) for below in leaves)
        return {below: names[(*path, *below)] for below, leaf in leaves.items() if isinstance(leaf, LazyTensor)}

    def _place_value(self, key: str, value: Any, at: int, names: Mapping[LazyTensor, str]) -> int:
        """Returns where the next value goes."""
        self._values[key] = at, (layout := Layout(value))
        for number, (tensor, start) in enumerate(layout.starts.items()):
            if not tensor.abstract:
                name = self._slab_names[key, tensor] = names.get(tensor, f"{key} (tensor {number})")
                self.tensors[name], self._slabs[name] = tensor, at + start
        return at + layout.size

    def prepare(self, path: Path) -> None:
        path.mkdir()
        (path / VALUES).touch()

    def write(self, path: Path, rank: int, block: Block, data: np.ndarray) -> Receipt:
        if block.name in self._slabs:
            crc = write_region(path / VALUES, self._slabs[block.name], block, data, self.shared)
            return Receipt(block.name, block.box, crc)
        layout = _chunk_layout(data.shape, data.dtype)
        with self._lock:  # each thread appends to a file of its own, since writes to one file take turns
            number, start = end = self._ends.setdefault(threading.get_ident(), [len(self._ends) + 1, 0])
            end[1] += layout.size
        file, crc = f"__{rank}_{number}.distcp", zlib_ng.crc32(raw(data))
        if start == 0:
            (path / file).touch()
        ((tensor, offset),) = layout.starts.items()
        *head, (tail_offset, tail) = layout.frame({tensor: crc})
        write_at(path / file, [start], b"".join(part for _, part in head))
        write_at(path / file, [start + offset], raw(data))
        write_at(path / file, [start + tail_offset], tail)
        return Receipt(block.name, block.box, crc, (file, start, layout.size))

    def finish(self, path: Path, receipts: Mapping[str, list[Receipt]]) -> None:
        entries: dict[str, Pickled] = {}
        places = Pairs()

        def place(key: str, where: Any, **chunk: Any) -> None:
            info = instance(STORAGE_INFO, **dict(zip(("relative_path", "offset", "length"), where, strict=True)))
            places.append((instance(f"{CLASSES}.MetadataIndex", fqn=key, **chunk), info))

        for key in self._paths:
            if key in self._values:
                start, layout = self._values[key]
                crcs = {t: combined(receipts.get(self._slab_names.get((key, t), ""), ())) for t in layout.starts}
                for offset, data in layout.frame(crcs):
                    write_at(path / VALUES, [start + offset], data, self.shared)
                whole = VALUES, start, layout.size
            if key not in self._chunked:
                entries[key] = instance(f"{CLASSES}.BytesStorageMetadata")
                place(key, whole, index=None)
                continue
            tensor = self._chunked[key]
            chunks = receipts[key] or [Receipt(key, tensor.box, 0, whole)]
            entries[key] = _tensor_metadata(tensor, [chunk.box for chunk in chunks])
            for number, chunk in enumerate(chunks):
                place(key, chunk.place, index=number, offset=_size(chunk.box.start))

        metadata = dumps(
            instance(
                f"{CLASSES}.Metadata",
                state_dict_metadata=entries,
                planner_data={
                    key: tuple(int(k) if isinstance(k, Index) else k for k in p) for key, p in self._paths.items()
                },
                storage_data=places,
                storage_meta=None,
                version="1.0.0",
            )
        )
        (path / METADATA).write_bytes(metadata)
        checksums = {key: [chunk.crc for chunk in receipts[key]] for key in self._chunked}
        manifest = replace(self.manifest, checksums=checksums, files={METADATA: zlib_ng.crc32(metadata)})
        (path / Manifest.FILE).write_text(manifest.dumps())


def _tensor_metadata(tensor: LazyTensor, boxes: list[Box]) -> Pickled:
    strided = Pickled("torch.serialization._get_layout", ("torch.strided",))
    properties = (torch_dtype(tensor.dtype), strided, False, Pickled(f"{CLASSES}._MEM_FORMAT_ENCODING", (0,)), False)
    return instance(
        f"{CLASSES}.TensorStorageMetadata",
        properties=Pickled(f"{CLASSES}.TensorProperties", (), properties, called=False),
        size=_size(tensor.shape),
        chunks=[
            instance(f"{CLASSES}.ChunkStorageMetadata", offsets=_size(b.start), sizes=_size(b.shape)) for b in boxes
        ],
    )
