"""Checks one value against its entry in a template.

The planner and `set_state` share this check. It says what is wrong, and each of them puts that in its own words.
"""

from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from bridge.core import dtypes
from bridge.core.tensor import LazyTensor

ABSENT: Any = object()  # stands for the value or the template entry that is not there


class Narrowing(Enum):
    """What to do about a template whose dtype may not hold the value."""

    REFUSE = auto()  # no element may change, unless the user has asked for that dtype
    WARN = auto()  # anything is cast, as by `load_state_dict`, with a warning unless the new dtype is wider


class Mismatch(Enum):
    """Why a value cannot fill its entry."""

    MISSING = auto()  # the template has the entry, and there is no value
    UNEXPECTED = auto()  # there is a value, and the template has no entry
    KIND = auto()  # one is a tensor, and the other is not
    SHAPE = auto()
    COMPLEX = auto()  # one is complex, and the other is not
    PRNG = auto()  # they are keys of different random generators


class Fit(NamedTuple):
    """How a value fits its entry.

    Where it `narrows`, the caller applies its policy: it checks each element as it is cast, or it warns.
    """

    mismatch: Mismatch | None = None
    narrows: bool = False


_FITS = Fit()


def check_against_template(
    value: Any,
    wanted: Any,
    narrowing: Narrowing,
    *,
    dtype: np.dtype | None = None,
    rounds_to: np.dtype | None = None,
) -> Fit:
    """Compare `value` with the template's entry `wanted`. No data is read.

    Args:
        value: A lazy tensor, which may be abstract, a plain value, or `ABSENT`.
        wanted: The same, for the template.
        narrowing: The policy for a template with another dtype.
        dtype: The value's own dtype, if it has been widened for arithmetic.
        rounds_to: The dtype that the user has allowed floats to be rounded to.
    """
    if value is ABSENT:
        return Fit(Mismatch.MISSING)
    if wanted is ABSENT:
        return Fit(Mismatch.UNEXPECTED)
    if isinstance(value, LazyTensor) != isinstance(wanted, LazyTensor):
        return Fit(Mismatch.KIND)
    if not isinstance(value, LazyTensor):
        return _FITS
    if value.shape != wanted.shape:
        return Fit(Mismatch.SHAPE)
    own = value.dtype if dtype is None else dtype
    if narrowing is Narrowing.REFUSE and (own.kind == "c") != (wanted.dtype.kind == "c"):
        return Fit(Mismatch.COMPLEX)
    if value.role.is_key and wanted.role.is_key and value.role != wanted.role:
        return Fit(Mismatch.PRNG)
    if _narrows(own, wanted.dtype, narrowing, rounds_to):
        return Fit(narrows=True)
    return _FITS


def _narrows(source: np.dtype, target: np.dtype, narrowing: Narrowing, rounds_to: np.dtype | None) -> bool:
    if source == target:
        return False
    if narrowing is Narrowing.WARN:
        return source.itemsize >= target.itemsize
    if target == rounds_to and dtypes.is_float(source):
        return False
    return not dtypes.holds_all(target, source)
