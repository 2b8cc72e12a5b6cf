"""What `bridge.open` returns: a checkpoint's entries, whose tensors are read only when they are indexed."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge.core import fill
from bridge.core.box import Box, Shape
from bridge.core.errors import BridgeError, InvalidType
from bridge.core.tensor import LazyTensor
from bridge.core.text import counted, listed
from bridge.core.tree import children, dotted, flatten, rebuild
from bridge.core.values import built, raise_faults
from bridge.formats.checkpoint import Checkpoint
from bridge.pipeline.reading import Reading
from bridge.storage.urls import redacted
from bridge.types import PathLike


@dataclass(frozen=True, eq=False)
class Opening:
    """One call of `bridge.open`: the path, the options, and the checkpoint that they gave."""

    path: PathLike
    reading: Reading
    checkpoint: Checkpoint

    @property
    def label(self) -> str:
        """The path as messages show it."""
        return redacted(self.path)

    def __repr__(self) -> str:
        return f"<opening of {self.label}>"


class LazyArray:
    """A tensor of an opened checkpoint. Indexing it reads that part into a new NumPy array.

    Attributes:
        tensor: The lazy tensor behind it.
        opening: The checkpoint that it is from.
    """

    def __init__(self, tensor: LazyTensor, opening: Opening) -> None:
        self.tensor = tensor
        self.opening = opening

    def __deepcopy__(self, memo: dict[int, object]) -> "LazyArray":
        return self  # it is read-only, and its open files cannot be copied

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self.tensor.shape

    @property
    def dtype(self) -> np.dtype:
        """Its NumPy dtype, which is from ml_dtypes for bfloat16 and the float8 types."""
        return self.tensor.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of all its data."""
        return self.tensor.nbytes

    def __repr__(self) -> str:
        return f"<lazy {self.tensor!r}>"

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidType("A tensor with no axes has no len().")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self._item())

    def __int__(self) -> int:
        return int(self._item())

    def __float__(self) -> float:
        return float(self._item())

    def _item(self) -> Any:
        if self.tensor.box.size != 1:
            raise InvalidType(f"Only a tensor of one element is a number, and this is {self.tensor!r}.")
        return fill.load(self.tensor).item()

    def __getitem__(self, index: Any) -> Any:
        """Read what NumPy's basic indexing selects: integers, slices, `...` and None."""
        box, within = _region(index if isinstance(index, tuple) else (index,), self.shape)
        return fill.load(self.tensor, box)[within]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(fill.load(self.tensor), dtype)


def _region(index: tuple, shape: Shape) -> tuple[Box, tuple]:
    """The smallest box that holds what `index` selects, and the index that selects it from that box."""
    given = sum(part is not None and part is not Ellipsis for part in index)
    if given > len(shape) or sum(part is Ellipsis for part in index) > 1:
        raise IndexError(f"too many indices for a tensor of shape {shape}")

    spans: list[range] = []
    within: list[Any] = []
    for part in index:
        if part is Ellipsis:
            spans += map(range, shape[len(spans) : len(spans) + len(shape) - given])
        elif part is not None:
            span, part = _along_axis(part, shape[len(spans)])
            spans.append(span)
        within.append(part)
    spans += map(range, shape[len(spans) :])
    box = Box(tuple(span.start for span in spans), tuple(span.stop for span in spans))
    return box, tuple(within)


def _along_axis(part: Any, length: int) -> tuple[range, int | slice]:
    """The positions from the first to the last that `part` selects, and what selects the same among those."""
    if isinstance(part, slice):
        taken = range(length)[part]
        if not taken:
            return range(0), slice(None)
        first, last = sorted((taken[0], taken[-1]))
        return range(first, last + 1), slice(None, None, taken.step)
    if isinstance(part, bool) or not isinstance(part, int | np.integer):
        raise InvalidType(
            f"A lazy tensor takes integers, slices, ... and None, not {type(part).__name__}. Read a part first, as in "
            "leaf[10:20], and index that."
        )
    if not -length <= part < length:
        raise IndexError(f"index {part} is out of bounds for an axis of size {length}")
    position = operator.index(part) % length
    return range(position, position + 1), 0


class LazyState(Mapping[Any, Any]):
    """A dict of an opened checkpoint. It cannot be changed: build a dict of its entries to rearrange them.

    Attributes:
        opening: The checkpoint that it is from.
        is_root: Whether it is all of that checkpoint.
    """

    def __init__(self, entries: Mapping[Any, Any], opening: Opening, is_root: bool) -> None:
        self._entries = entries
        self.opening = opening
        self.is_root = is_root
        self._as_opened = flatten(self) if is_root else {}

    def check_is_as_opened(self) -> None:
        """Raise if one of its lists was changed. The verbs read the checkpoint itself, and would not see that."""
        leaves = flatten(self)
        for path in self._as_opened | leaves:
            if path not in leaves or path not in self._as_opened or leaves[path] is not self._as_opened[path]:
                raise BridgeError(
                    f"{dotted(path)} of {self.opening.label} was changed, and what open gives is read-only. Open it "
                    "again, and put new values in a dict of its entries, as in {**opened, key: value}."
                )

    def __getitem__(self, key: Any) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        tensors = sum(isinstance(leaf, LazyArray) for leaf in flatten(self).values())
        return f"<{counted(tensors, 'lazy tensor')} of {self.opening.label}: {listed(list(map(str, self)), 8)}>"


def lazy_state(opening: Opening) -> LazyState:
    """The checkpoint as the user sees it. Tied entries are one object."""
    arrays: dict[LazyTensor, LazyArray] = {}

    def view(node: Any, is_root: bool = False) -> Any:
        if isinstance(node, LazyTensor):
            return arrays.setdefault(node, LazyArray(node, opening))
        pairs = children(node)
        if pairs is None:
            return built(node, fill.load)
        pairs = [(key, view(child)) for key, child in pairs]
        if isinstance(node, Mapping):
            return LazyState(dict(pairs), opening, is_root)
        return rebuild(node, pairs) if pairs else type(node)()

    tree = opening.checkpoint.tree
    if not isinstance(tree, Mapping):
        raise_faults(tree)
        raise InvalidType(f"{opening.label} holds one value, and no dict. Load it with to_torch or to_jax.")
    return view(tree, is_root=True)
