"""Where a conversion goes, and which writer takes it there."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bridge.core import dtypes, limits
from bridge.core.budget import Budget
from bridge.core.errors import BridgeError, InvalidValue, Problems
from bridge.core.remedies import excluding
from bridge.core.tensor import LazyTensor, roots
from bridge.core.tree import children, dotted, flatten, is_namedtuple, rebuild, walk
from bridge.core.values import Refused
from bridge.formats import hub
from bridge.formats.checkpoint import Writer
from bridge.formats.dcp.writer import DcpWriter
from bridge.formats.detect import local_path
from bridge.formats.manifest import Manifest
from bridge.formats.orbax.writer import StepWriter, TreeWriter
from bridge.formats.pickles.objects import recipe
from bridge.formats.safetensors import SafetensorsWriter
from bridge.formats.torch_file.reader import SUFFIXES
from bridge.formats.torch_file.writer import TorchWriter
from bridge.pipeline.overwrite import check_source_is_safe
from bridge.pipeline.plan import FORMATS, one_of
from bridge.pipeline.source import Source
from bridge.planning.provenance import Provenance
from bridge.planning.result import Planned

_BY_SUFFIX = dict.fromkeys(SUFFIXES, "torch") | {".safetensors": "safetensors", ".dcp": "dcp", ".orbax": "orbax"}
_DTYPES = {"safetensors": dtypes.SAFETENSORS, "dcp": dtypes.IN_TORCH, "torch": dtypes.IN_TORCH}


def format_for(source: Source, like: Source | None, to: str | None, suffix: str = "") -> str:
    if to is not None:
        return one_of("to", to, FORMATS)
    if suffix.lower() in _BY_SUFFIX:
        return _BY_SUFFIX[suffix.lower()]
    if source.side == "jax" and like and like.checkpoint and like.checkpoint.format == "safetensors":
        return "safetensors"
    return "dcp" if source.side == "jax" and not (like and like.side == "jax") else "orbax"


def side_of(format: str) -> str:
    return "jax" if format == "orbax" else "torch"


@dataclass(frozen=True)
class Destination:
    path: Path  # what is staged and renamed: with a step, the step's folder
    format: str
    item: str | Sequence[str] | None = None  # None unless it is a step

    @classmethod
    def of(
        cls,
        given: Any,
        source: Source,
        like: Source | None,
        to: str | None,
        step: int | None,
        item: str | Sequence[str],
    ) -> "Destination":
        path = local_path(given)
        if step is None and item != "default":
            raise InvalidValue("item names a folder inside a step. Give step too.")
        format = format_for(source, like, to or (None if step is None else "orbax"), path.suffix)
        if step is not None:
            if format != "orbax" or isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
                raise InvalidValue(
                    f"step is a whole number of 0 or more, and only for Orbax; it is {step!r}, for {format}."
                )
            path /= str(int(step))
        resolved = Path(os.path.realpath(path))  # a link to a checkpoint goes on pointing at the new one
        if source.checkpoint:
            origin = source.checkpoint.path.resolve()
            if resolved.is_relative_to(origin) or origin.is_relative_to(resolved):
                relation = "is" if origin == resolved else "is inside" if resolved.is_relative_to(origin) else "holds"
                raise BridgeError(f"The destination {path} {relation} the source. Choose a place beside it.")
            check_source_is_safe(source.checkpoint, resolved)
        return cls(resolved, format, None if step is None else item)

    def writer(
        self, planned: Planned, source: Source, like: Source | None, budget: Budget, notes: dict[str, Any]
    ) -> Writer:
        tree, origin = storable_plan(planned, self.format)
        carried = (
            {key: value for key, value in source.checkpoint.manifest.notes.items() if key == "__metadata__"}
            if source.checkpoint
            else {}
        )
        manifest = Manifest(origin=origin, notes=carried | notes)
        if self.format == "orbax":
            return (
                TreeWriter(tree, manifest, budget)
                if self.item is None
                else StepWriter(tree, manifest, budget, self.item)
            )
        if self.format == "safetensors":
            folder = like.folder if like and like.checkpoint and like.checkpoint.path.is_dir() else None
            companions = (
                [file for file in sorted(folder.iterdir()) if hub.is_companion(file.name) and file.is_file()]
                if folder
                else []
            )
            return SafetensorsWriter(tree, manifest, budget, self.path.suffix.lower() != ".safetensors", companions)
        return (DcpWriter if self.format == "dcp" else TorchWriter)(tree, manifest, budget)


def _as_stored(node: Any) -> Any:
    """A namedtuple's class cannot be stored, so it becomes a dict, or None if it is empty, as in Orbax."""
    pairs = [(key, _as_stored(child)) for key, child in children(node) or ()]
    if is_namedtuple(node):
        return dict(pairs) or None
    return rebuild(node, pairs) if pairs else node


def storable_plan(planned: Planned, format: str, abstract: bool = False) -> tuple[Any, Provenance | None]:
    """A plan's tree and origin as a file holds them. With `abstract`, tensors need no values."""
    tree = storable(planned.tree, format, planned.remedy, abstract)
    return tree, planned.origin and replace(planned.origin, tree=storable(planned.origin.tree, None))


def _exclude(path: tuple) -> str:
    return f"Leave it out with {excluding(dotted(path))}."


def storable(tree: Any, format: str | None, remedy: Callable[[tuple], str] = _exclude, abstract: bool = False) -> Any:
    """`tree` with only what a file can hold, or an error that names all else. With no format, it is for bridge.json."""
    problems = Problems()
    inline: dict[tuple, int] = {}

    def convert(path: tuple, leaf: Any) -> Any:
        if not all(map(_is_plain_key, path)):
            problems.add(dotted(path), f"its key is no plain value. {remedy(path)}")
        if not isinstance(leaf, LazyTensor):
            if isinstance(leaf := _as_value(leaf), Refused):
                problems.add(dotted(path), f"it {leaf.reason}. {remedy(path)}")
        elif format is None:
            inline[path] = 0 if leaf.abstract else leaf.nbytes
        elif not abstract and any(root.abstract for root in roots(leaf)):
            problems.add(dotted(path), f"it is abstract or on the meta device, so it has no values. {remedy(path)}")
        elif (dtype := dtypes.name_of(leaf.dtype)) not in _DTYPES.get(format, dtypes.IN_JAX):
            problems.add(dotted(path), f"{format} has no {dtype}. Choose another format. Or: {remedy(path)}")
        return leaf

    flatten(tree)  # checks the depth before `_as_stored` recurses
    result = walk(convert, _as_stored(tree))
    total = sum(inline.values())
    for path in sorted(inline, key=inline.__getitem__, reverse=True):
        if total > limits.INLINE_BYTES:
            problems.add(dotted(path), f"like has no place for it, and it is too large for bridge.json. {remedy(path)}")
        total -= inline[path]
    problems.raise_any()
    return result


def _is_plain_key(key: Any) -> bool:
    return type(key) in (str, float, bytes, tuple, type(None)) or isinstance(key, int)


def _as_value(leaf: Any) -> Any:
    is_number = isinstance(leaf, np.generic) and dtypes.name_of(leaf.dtype) in dtypes.IN_JAX
    return leaf if is_number or children(leaf) is not None else recipe(leaf)
