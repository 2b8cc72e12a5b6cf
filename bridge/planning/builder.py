"""Collects a plan: what goes where, fitted to `like`, and all that is wrong."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge.core import dtypes
from bridge.core.blocks import Block
from bridge.core.elementwise import Cast, cast
from bridge.core.errors import BridgeError, Problems, StoreFailure, if_readable
from bridge.core.prefetch import prefetch_extents
from bridge.core.remedies import excluding, option
from bridge.core.roles import Role
from bridge.core.rounding import unrounded
from bridge.core.scalars import number
from bridge.core.tensor import AbstractTensor, LazyTensor, NumpyTensor, roots
from bridge.core.text import folded_lines
from bridge.core.tree import KeyPath, children, dotted, is_empty
from bridge.planning.rows import Row, Status, describe
from bridge.planning.template import Mismatch, Narrowing, check_against_template
from bridge.rules.statements import Keep, Skip

_NUMBERS = (bool, int, float, np.generic)
_PROBED_BYTES = 4096


def has_value(leaf: Any) -> bool:
    """Whether `leaf` is anything but an abstract tensor."""
    return not (isinstance(leaf, LazyTensor) and leaf.abstract)


class Origin(NamedTuple):
    """Where a value comes from: the name to show, and the source's entry if there is just one."""

    label: str
    path: KeyPath | None = None


class PlanBuilder:
    """A plan while it is being made.

    It keeps two accounts. Each entry of the source must become *used*: placed, dropped, or reported as a problem.
    Each place in `like` must become *settled*: filled, or closed without a value. Faults go to `problems`, so that
    the user hears of all of them at once.

    Args:
        like: The template's leaves, if there is a template.
        dtype: The dtype that the user asked for.
        name: Spells a path of the destination for the user.
    """

    def __init__(
        self, like: Mapping[KeyPath, Any] | None, dtype: np.dtype | None, name: Callable[[KeyPath], str]
    ) -> None:
        self.problems = Problems()
        self._like = dict(like or {})
        self._dtype = dtype
        self._name = name
        self._values: dict[KeyPath, Any] = {}
        self._closed: set[KeyPath] = set()
        self._sources: dict[KeyPath, Sequence[KeyPath]] = {}
        self._used: set[KeyPath] = set()
        self._remembered: set[KeyPath] = set()
        self._rows: list[Row] = []
        self._warnings: dict[str, None] = {}
        self._placed = 0
        self._probes: dict[str, LazyTensor] = {}
        self._fitted: dict[tuple[LazyTensor, np.dtype, Role], LazyTensor] = {}  # so that tied entries stay tied

    # What has been planned so far.

    @property
    def like(self) -> Mapping[KeyPath, Any]:
        """The template's leaves, with the places that were added. It is empty if there is no template."""
        return self._like

    @property
    def values(self) -> Mapping[KeyPath, Any]:
        """The value of each place that is filled."""
        return self._values

    @property
    def sources(self) -> Mapping[KeyPath, Sequence[KeyPath]]:
        """The source's entries that were sent to each place, whether or not they fit it."""
        return self._sources

    @property
    def rows(self) -> Sequence[Row]:
        """What becomes of each entry, in the order in which that was decided."""
        return self._rows

    @property
    def warnings(self) -> list[str]:
        """Each warning, once."""
        return list(self._warnings)

    @property
    def placed(self) -> int:
        """How many values have found their place, whether or not they fit it."""
        return self._placed

    def name(self, path: KeyPath) -> str:
        """A path of the destination, spelled for the user."""
        return self._name(path)

    def warn(self, message: str) -> None:
        """Add a warning, unless it is there already."""
        self._warnings[message] = None

    # The source's account.

    def mark_used(self, paths: Iterable[KeyPath]) -> None:
        """Say that these entries of the source are accounted for."""
        self._used.update(paths)

    def is_used(self, path: KeyPath) -> bool:
        """Whether this entry of the source is accounted for."""
        return path in self._used

    def remember(self, paths: Iterable[KeyPath]) -> None:
        """Have bridge.json hold the values of these entries of the source."""
        self._remembered.update(paths)

    def is_remembered(self, path: KeyPath) -> bool:
        """Whether bridge.json is to hold the value of this entry of the source."""
        return path in self._remembered

    def drop(self, path: KeyPath, name: str, value: Any, status: Status = Status.SKIPPED, note: str = "") -> None:
        """Account for an entry of the source that has no place in the destination."""
        self._used.add(path)
        if status == Status.STORED:
            self._remembered.add(path)
        if not is_empty(value):
            self._rows.append(Row(describe(name, None, status, value, note=note), source=path))

    # The destination's account.

    def open_places(self) -> list[tuple[KeyPath, Any]]:
        """The entries of `like` that are not settled yet."""
        settled = self.settled_places()
        return [(path, leaf) for path, leaf in self._like.items() if path not in settled]

    def settled_places(self) -> set[KeyPath]:
        """The places that are filled or closed."""
        return self._values.keys() | self._closed

    def close(self, paths: Iterable[KeyPath]) -> None:
        """Say that these places are dealt with, so that none is offered again or reported as unfilled."""
        self._closed.update(paths)

    def add_place(self, path: KeyPath, wanted: LazyTensor) -> None:
        """Give `like` an entry that it lacks."""
        self._like[path] = wanted

    def record_sources(self, path: KeyPath, sources: Sequence[KeyPath]) -> None:
        """Say which entries of the source are sent to `path`. They count as used."""
        self._used.update(sources)
        self._sources[path] = sources

    def keep(self, path: KeyPath, note: str = "", statement: Skip | Keep | None = None) -> None:
        """Fill a place with the value that `like` has there."""
        value = self._values[path] = self._like[path]
        if value is not None and children(value) is None:
            entry = describe(None, self._name(path), Status.KEPT, value, note=note)
            self._rows.append(Row(entry, None, path, statement))

    def omit(self, path: KeyPath, statement: Skip | Keep) -> None:
        """Leave an entry of `like` out of the destination, because of `statement`."""
        self._closed.add(path)
        entry = describe(None, self._name(path), Status.SKIPPED, self._like[path], note=statement.reason)
        self._rows.append(Row(entry, None, path, statement))

    def put_empty(self, path: KeyPath, container: Any) -> None:
        """Fill a place with an empty container, which gets no row."""
        self._values[path] = container

    def derive(self, path: KeyPath, value: Any, note: str = "", status: Status = Status.DERIVED) -> None:
        """Fill a place with a value that is no entry of the source."""
        self.put(path, value, None, status, note=note)

    def put(
        self,
        path: KeyPath,
        value: Any,
        origin: Origin | None,
        status: Status = Status.EXACT,
        *,
        casts: bool = False,
        dtype: np.dtype | None = None,
        layout: str = "",
        note: str = "",
    ) -> None:
        """Fill a place with `value`, fitted to `like`. If it does not fit, that is a problem, and the place is closed.

        Args:
            path: The place.
            value: A lazy tensor or a plain value.
            origin: Where it comes from, if from the source.
            status: What has been done to it. An exact value whose dtype changes becomes a cast one.
            casts: Whether it gets the dtype that the user asked for, where `like` does not decide.
            dtype: The dtype that it had, if it was widened for arithmetic.
            layout: The layout of its rule, to show.
            note: A remark, to show.
        """
        label, source = origin or (None, None)
        name = self._name(path)
        self._placed += 1
        if path in self._values:
            self.problems.add(name, f"{label} and another entry would both go here.")
            return

        wanted = self._wanted_for(path, value, dtype)
        narrows = False
        if wanted is not None:
            value = _in_form_of(wanted, value, is_count=origin is None or "step" in path)
            fit = check_against_template(value, wanted, Narrowing.REFUSE, dtype=dtype, rounds_to=self._dtype)
            if fit.mismatch:
                self._closed.add(path)
                self.problems.add(name, self._explain(fit.mismatch, path, value, label, layout))
                return
            narrows = fit.narrows

        sharding = ""
        if isinstance(value, LazyTensor):
            own_dtype = value.dtype if dtype is None else dtype
            sharding = _sharding(value, wanted)
            value = self._fit(path, value, own_dtype, casts, narrows)
            if status == Status.EXACT and value.dtype != own_dtype:
                status = Status.CAST
        self._values[path] = value
        entry = describe(label, name, status, value, layout=layout, sharding=sharding, note=note)
        self._rows.append(Row(entry, source, path))

    def add_probe(self, name: str, tensor: LazyTensor) -> None:
        """Have `probe` try a tensor that refuses some values as it is read, as a cast that must be exact does."""
        self._probes[name] = tensor

    def probe(self) -> None:
        """Read the start of each such tensor, so that nearly every misfit shows before the conversion."""
        probes = [
            Block(name, tensor, next(tensor.pieces(tensor.box, _PROBED_BYTES)))
            for name, tensor in self._probes.items()
            if tensor.nbytes and not any(root.is_distributed or root.abstract for root in roots(tensor))
        ]
        with if_readable():  # the probe itself names the tensor
            prefetch_extents(extent for _, tensor, box in probes if tensor.is_remote for extent in tensor.extents(box))
        for name, tensor, box in probes:
            try:
                tensor.load(box)
            except StoreFailure:
                raise
            except BridgeError as error:
                self.problems.add(name, str(error).removeprefix(f"{name}: "))

    def _wanted_for(self, path: KeyPath, value: Any, dtype: np.dtype | None) -> Any:
        """What `like` has at `path`. If that has no dtype yet, it gets the one asked for, or `value`'s."""
        wanted = self._like.get(path)
        if isinstance(wanted, AbstractTensor) and wanted.takes_any_dtype and isinstance(value, LazyTensor):
            own = value.dtype if dtype is None else dtype
            if self._dtype is not None and dtypes.is_float(own):
                own = self._dtype
            wanted = self._like[path] = AbstractTensor(wanted.shape, own)
        return wanted

    def _fit(self, path: KeyPath, tensor: LazyTensor, own_dtype: np.dtype, casts: bool, narrows: bool) -> LazyTensor:
        """`tensor` in the dtype and the role that it has in the destination."""
        dtype, role = own_dtype, tensor.role
        wanted = self._like.get(path)
        if wanted is not None:
            dtype, role = wanted.dtype, wanted.role
        elif casts and self._dtype is not None:
            dtype = self._dtype

        fault = self._narrowing_fault(path, own_dtype, dtype) if narrows else ""
        start = tensor if dtype == tensor.dtype else unrounded(tensor)
        fitted = self._fitted.setdefault((tensor, dtype, role), cast(start, dtype, fault).in_role(role))
        if narrows and isinstance(fitted, Cast):
            self.add_probe(self._name(path), fitted)
        return fitted

    def _explain(self, mismatch: Mismatch, path: KeyPath, value: Any, label: str | None, layout: str) -> str:
        wanted = self._like[path]
        if mismatch is Mismatch.KIND:
            return f"the source has {value!r:.40}, and like has {wanted!r:.40}."
        if mismatch is Mismatch.COMPLEX:
            return f"the source is {value!r}, and like is {wanted!r}."
        if mismatch is Mismatch.PRNG:
            return f"the source is a {value.role.key_impl} key, and like has a {wanted.role.key_impl} key."
        remedy = self._shape_remedy(path, value, layout)
        return f"the source ({label}) is {value.shape}, the template {wanted.shape}. {remedy}"

    def _shape_remedy(self, path: KeyPath, value: LazyTensor, layout: str) -> str:
        wanted = self._like[path]
        if layout:
            return self._or_exclude(f'Check the layout "{layout}"', path)
        if len(value.shape) == 2 and value.shape == wanted.shape[::-1]:
            return 'Add the layout "o i -> i o".'
        if value.box.size == wanted.box.size:
            return self._or_exclude("Give a Rule with a layout", path)
        return self._or_exclude("Correct like", path)

    def _narrowing_fault(self, path: KeyPath, source: np.dtype, target: np.dtype) -> str:
        if dtypes.is_float(source) and dtypes.is_float(target):
            remedy = f"Pass {option('dtype', dtypes.name_of(target))} to round them, or widen like."
        else:
            remedy = self._or_exclude("Widen like", path)
        return f"{self._name(path)}: its {source} values do not fit like's {target}. {remedy}"

    def _or_exclude(self, remedy: str, path: KeyPath) -> str:
        """`remedy` as a sentence, which also says how to do without the source of `path`, if it has one."""
        if path not in self._sources:
            return f"{remedy}."
        names = folded_lines(map(dotted, self._sources[path]))
        return f"{remedy}, or leave it out with {excluding(*names)}."


def _in_form_of(wanted: Any, value: Any, is_count: bool) -> Any:
    """A scalar as the template has it: a tensor, a plain number, or for a count an int. Other values stay."""
    if isinstance(wanted, LazyTensor):
        return _as_tensor(value, wanted) if isinstance(value, _NUMBERS) else value
    if isinstance(wanted, _NUMBERS) and isinstance(value, LazyTensor) and value.box.size == 1:
        value = number(value)
    if is_count and type(wanted) is int and type(value) is float and value.is_integer():
        return int(value)
    return value


def _as_tensor(value: Any, wanted: LazyTensor) -> NumpyTensor:
    if isinstance(value, float) and dtypes.is_float(wanted.dtype):
        array = np.asarray(value, wanted.dtype)  # a Python float has no dtype of its own to lose
    else:
        array = np.asarray(value)
    if wanted.box.size == 1:
        array = array.reshape(wanted.shape)
    return NumpyTensor(array)


def _sharding(value: LazyTensor, wanted: LazyTensor | None) -> str:
    """How the result is sharded, in words: as the template is, or else as the live tensor is."""
    if wanted is not None:
        return wanted.sharding
    return "" if value.live is None else value.sharding
