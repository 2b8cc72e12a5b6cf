"""A destination while it is being planned: what goes where, fitted to `like`, and all that is wrong."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.elementwise import Cast, cast
from bridge.core.errors import BridgeError, Problems
from bridge.core.remedies import excluding, option
from bridge.core.tensor import LazyTensor, NumpyTensor, roots
from bridge.core.text import folded_lines
from bridge.core.tree import KeyPath, children, dotted, is_empty
from bridge.reports.results import Entry

NUMBERS = (bool, int, float, np.generic)


def entry(source: str | None, destination: str | None, status: str, value: Any, **details: str) -> Entry:
    if not isinstance(value, LazyTensor):
        return Entry(source, destination, status, **details)  # type: ignore[arg-type]
    return Entry(source, destination, status, value.shape, dtypes.name_of(value.dtype), value.nbytes, **details)


def number(leaf: Any) -> Any:
    """The Python number in a plain number or a tensor of one element, or None."""
    if isinstance(leaf, LazyTensor):
        return leaf.load().item() if leaf.box.size == 1 and not leaf.abstract else None
    return leaf.item() if isinstance(leaf, np.generic) else leaf if isinstance(leaf, NUMBERS) else None


def has_value(leaf: Any) -> bool:
    return not (isinstance(leaf, LazyTensor) and leaf.abstract)


class PlanBuilder:
    def __init__(self, like: dict[KeyPath, Any] | None, dtype: np.dtype | None, name: Callable[[KeyPath], str]) -> None:
        self.like, self.dtype, self.name = like, dtype, name
        self.values: dict[KeyPath, Any] = {}
        self.sources: dict[KeyPath, list[KeyPath]] = {}  # the source's entries behind each value
        self.entries: list[Entry] = []
        self.notes: dict[str, None] = {}
        self.problems = Problems()
        self.used: set[KeyPath] = set()  # the source's entries that are accounted for
        self.remembered: set[KeyPath] = set()  # those whose values only bridge.json will hold
        self.narrowed: dict[str, Cast] = {}
        self.placed = 0  # how many entries have found their place, whether or not they fit it
        self.unplaced: list[str] = []
        self.failed: set[KeyPath] = set()
        self.count: int | None = None  # the optimizer's steps
        self._casts: dict[tuple, LazyTensor] = {}  # so that tied entries stay tied

    def put(
        self,
        path: KeyPath,
        value: Any,
        source: str | None,
        status: str = "exact",
        *,
        casts: bool = False,
        dtype: np.dtype | None = None,
        **details: str,
    ) -> None:
        """Give `value` its place. `dtype` is the one it had, if it was widened for arithmetic.

        If it `casts`, it gets the dtype that the user asked for, unless `like` has another.
        """
        name, wanted = self.name(path), None if self.like is None else self.like.get(path)
        self.placed += 1
        if path in self.values:
            return self.problems.add(name, f"{source} and another entry would both go here.")
        if isinstance(value, NUMBERS) and isinstance(wanted, LazyTensor):
            # A Python float has no dtype of its own to lose.
            array = np.asarray(
                value, wanted.dtype if isinstance(value, float) and dtypes.is_float(wanted.dtype) else None
            )
            value = NumpyTensor(array.reshape(wanted.shape) if wanted.box.size == 1 else array)
        elif isinstance(value, LazyTensor) and isinstance(wanted, NUMBERS) and value.box.size == 1:
            value = number(value)
        if type(wanted) is int and type(value) is float and value.is_integer() and (source is None or "step" in path):
            value = int(value)

        if isinstance(value, LazyTensor) != isinstance(wanted, LazyTensor) and wanted is not None:
            return self._refuse(path, f"the source has {value!r:.40}, and like has {wanted!r:.40}.")
        if isinstance(value, LazyTensor):
            natural = value.dtype if dtype is None else dtype
            target, fault = natural, ""
            if isinstance(wanted, LazyTensor):
                if wanted.shape != value.shape:
                    return self._refuse(path, self._shape_fault(path, source, value, wanted, details.get("layout", "")))
                target, details["sharding"] = wanted.dtype, wanted.sharding
                if "c" in (natural.kind, target.kind) and natural.kind != target.kind:
                    return self._refuse(path, f"the source is {value!r}, and like is {wanted!r}.")
                if not dtypes.holds_all(target, natural) and not (target == self.dtype and dtypes.is_float(natural)):
                    remedy = self._narrowing_remedy(path, natural, target)
                    fault = f"{name}: its {natural} values do not fit like's {target}. {remedy}"
            elif casts and self.dtype is not None:
                target = self.dtype
            role = wanted.role if isinstance(wanted, LazyTensor) else value.role
            if value.role.is_key and role.is_key and role != value.role:
                fault = f"the source is a {value.role.key_impl} key, and like has a {role.key_impl} key."
                return self._refuse(path, fault)
            converted = self._casts.setdefault((value, target, role), cast(value, target, fault).in_role(role))
            if fault and isinstance(converted, Cast):
                self.narrowed[name] = converted
            status = "cast" if target != natural and status == "exact" else status
            details.setdefault("sharding", value.sharding if value.live is not None else "")
            value = converted
        self.values[path] = value
        self.entries.append(entry(source, name, status, value, **details))
        return None

    def _excluding(self, path: KeyPath) -> str:
        """The end of a sentence that says how to do without the source of `path`, if it has one."""
        if path not in self.sources:
            return "."
        return f", or leave it out with {excluding(*folded_lines(map(dotted, self.sources[path])))}."

    def _narrowing_remedy(self, path: KeyPath, source: np.dtype, target: np.dtype) -> str:
        if dtypes.is_float(source) and dtypes.is_float(target):
            return f"Pass {option('dtype', dtypes.name_of(target))} to round them, or widen like."
        return f"Widen like{self._excluding(path)}"

    def _shape_fault(
        self, path: KeyPath, source: str | None, value: LazyTensor, wanted: LazyTensor, layout: str
    ) -> str:
        remedy = "Correct like"
        if layout:
            remedy = f'Check the layout "{layout}"'
        elif len(value.shape) == 2 and value.shape == wanted.shape[::-1]:
            return f'the source ({source}) is {value.shape}, the template {wanted.shape}. Add the layout "o i -> i o".'
        elif value.box.size == wanted.box.size:
            remedy = "Give a Rule with a layout"
        return f"the source ({source}) is {value.shape}, the template {wanted.shape}. {remedy}{self._excluding(path)}"

    def warn(self, note: str) -> None:
        self.notes[note] = None

    def _refuse(self, path: KeyPath, fault: str) -> None:
        self.failed.add(path)
        self.problems.add(self.name(path), fault)

    def drop(self, path: KeyPath, name: str, value: Any, status: str = "skipped", note: str = "") -> None:
        """Account for a source entry that has no place in the destination."""
        self.used.add(path)
        if status == "stored":
            self.remembered.add(path)
        if not is_empty(value):
            self.entries.append(entry(name, None, status, value, note=note))

    def keep(self, path: KeyPath, note: str = "") -> None:
        """Take the value from `like`."""
        assert self.like is not None
        self.values[path] = self.like[path]
        if children(self.like[path]) is None and self.like[path] is not None:
            self.entries.append(entry(None, self.name(path), "kept", self.like[path], note=note))

    def omit(self, path: KeyPath, note: str) -> None:
        assert self.like is not None
        self.failed.add(path)
        self.entries.append(entry(None, self.name(path), "skipped", self.like[path], note=note))

    def probe(self) -> None:
        """Try the start of each cast that must be exact, so that nearly every misfit shows before the conversion."""
        for name, tensor in self.narrowed.items():
            if not any(root.is_distributed or root.abstract for root in roots(tensor)):
                try:
                    tensor.load(next(tensor.pieces(tensor.box, 4096), None))
                except BridgeError as error:
                    self.problems.add(name, str(error).removeprefix(f"{name}: "))

    def open_places(self) -> Iterable[tuple[KeyPath, Any]]:
        taken = self.values.keys() | self.failed
        return [(path, leaf) for path, leaf in (self.like or {}).items() if path not in taken]
