"""The dtypes that we move, by the name that torch and NumPy share, and casts between them."""

import importlib
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from bridge.core.errors import BridgeError, nearest
from bridge.types import DTypeLike

# name: (safetensors code, torch's typed storage). Torch has every one of these.
_TABLE: dict[str, tuple[str | None, str | None]] = {
    "bool": ("BOOL", "BoolStorage"),
    "uint8": ("U8", "ByteStorage"),
    "uint16": ("U16", None),
    "uint32": ("U32", None),
    "uint64": ("U64", None),
    "int8": ("I8", "CharStorage"),
    "int16": ("I16", "ShortStorage"),
    "int32": ("I32", "IntStorage"),
    "int64": ("I64", "LongStorage"),
    "float16": ("F16", "HalfStorage"),
    "bfloat16": ("BF16", "BFloat16Storage"),
    "float32": ("F32", "FloatStorage"),
    "float64": ("F64", "DoubleStorage"),
    "complex64": ("C64", "ComplexFloatStorage"),
    "complex128": (None, "ComplexDoubleStorage"),
    "float8_e4m3fn": ("F8_E4M3", None),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", None),
    "float8_e5m2": ("F8_E5M2", None),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", None),
    "float8_e8m0fnu": ("F8_E8M0", None),
}
_JAX_ONLY = ("int4", "int2", "float4_e2m1fn", "float8_e4m3b11fnuz", "float8_e3m4")
_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64"}

IN_TORCH = frozenset(_TABLE)
IN_JAX = IN_TORCH.union(_JAX_ONLY)
SAFETENSORS = {name: code for name, (code, _) in _TABLE.items() if code}
STORAGES = {name: storage for name, (_, storage) in _TABLE.items() if storage}
# e8m0 has no sign and no zero, so nothing can be rounded to it.
_CAST_TARGETS = [name for name in _TABLE if "float" in name and name != "float8_e8m0fnu"]


def is_builtin(name: str) -> bool:
    """Whether NumPy has this dtype without ml_dtypes."""
    return hasattr(np, name)


def _ml_dtypes() -> ModuleType:
    """ml_dtypes can take longer to import than a small checkpoint takes to convert, so it waits until it is needed."""
    return importlib.import_module("ml_dtypes")


@cache
def by_name(name: str) -> np.dtype:
    """The dtype of this name. Raises KeyError for one that we do not move."""
    if name not in IN_JAX:
        raise KeyError(name)
    if is_builtin(name):
        return np.dtype(name)
    return np.dtype(getattr(_ml_dtypes(), name))


@cache
def name_of(dtype: np.dtype) -> str:
    """`dtype.name`, which NumPy works out slowly at every use."""
    return dtype.name


def from_torch(name: object) -> np.dtype | None:
    """The dtype that torch calls `name`, as in "torch.float32", if JAX has it too."""
    short = str(name).removeprefix("torch.")
    return by_name(short) if short in IN_TORCH else None


def parse_float(dtype: DTypeLike) -> np.dtype:
    """The floating-point dtype that a user means by a name, or by a torch, JAX or NumPy dtype."""
    text = str(getattr(dtype, "__name__", dtype))  # np.float32 and jnp.float32 are classes
    given = text.strip().lower().removeprefix("torch.")
    name = _ALIASES.get(given, given)
    if name not in _CAST_TARGETS:
        choices = ", ".join(_CAST_TARGETS)
        raise BridgeError(f"dtype must be one of {choices}, not {given!r}.{nearest(given, _CAST_TARGETS)}")
    return by_name(name)


def is_float(dtype: np.dtype) -> bool:
    """Whether `dtype` is a real floating-point type. `dtype.kind` does not say so for those of ml_dtypes."""
    return "float" in name_of(dtype)


def is_narrow_float(dtype: np.dtype) -> bool:
    """Whether `dtype` is a floating-point type of fewer than 32 bits."""
    return dtype.itemsize < 4 and is_float(dtype)


@cache
def finfo(dtype: np.dtype) -> np.finfo:
    """`np.finfo`, for the dtypes of ml_dtypes too."""
    if is_builtin(name_of(dtype)):
        return np.finfo(dtype)
    return _ml_dtypes().finfo(dtype)


def bits(array: np.ndarray) -> np.ndarray:
    """A view as unsigned integers, which NumPy copies and compares fast, and without minding NaNs."""
    return array.view("V16" if array.itemsize == 16 else f"u{array.itemsize}")


def raw(array: np.ndarray) -> memoryview:
    """The bytes of a C-contiguous array, not copied."""
    return array.reshape(-1, copy=False).view(np.uint8).data


def holds_all(target: np.dtype, source: np.dtype) -> bool:
    """Whether every value of `source` is also one of `target`."""
    if is_float(source) and is_float(target):
        is_wider = target.itemsize > source.itemsize and target.itemsize >= 4
        return target == source or is_wider
    if source.kind not in "biuc":
        return False
    return target.kind in ("i", "u", source.kind) and np.can_cast(source, target)


def cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round as `Tensor.to` does, which reaches the narrow floats by way of float32. Serves JAX arrays too."""
    with np.errstate(all="ignore"):
        if array.dtype != dtype and (is_narrow_float(array.dtype) or is_narrow_float(dtype)):
            array = array.astype(np.float32, copy=False)
        if name_of(dtype) == "float8_e4m3fn" and dtype != array.dtype:
            array = array.clip(-448, 448)  # it has no infinity: torch saturates, where ml_dtypes gives NaN
        return array.astype(dtype, copy=False)


def magnitudes(array: Any) -> Any:
    """Floats as integers that are ordered as their absolute values are. Serves NumPy and JAX arrays."""
    integers = np.dtype(f"u{array.dtype.itemsize}")
    largest = np.array(finfo(array.dtype).max, array.dtype).view(integers).item()
    without_sign = (1 << largest.bit_length()) - 1
    return array.view(integers) & integers.type(without_sign)


@cache
def too_large(source: np.dtype, target: np.dtype) -> range:
    """The `magnitudes` of the finite values of `source` that round to beyond the largest of `target`."""
    if not is_float(source) or not is_float(target):
        return range(0)
    source_max = float(finfo(source).max)
    target_max = float(finfo(target).max)
    if target_max >= source_max:
        return range(0)

    _, exponent = np.frexp(target_max)
    half_step = 2.0 ** (exponent - 2 - finfo(target).nmant)
    limit = target_max + half_step
    if limit > source_max:
        return range(0)

    ends = np.array([limit, source_max]).astype(source)
    first, last = magnitudes(ends).tolist()
    if float(ends[0]) < limit:
        first += 1
    return range(first, last + 1)


def has_magnitude_in(array: Any, span: range) -> bool:
    """Whether any of the array's `magnitudes` is in a non-empty range. Serves NumPy and JAX arrays."""
    if not array.size:
        return False
    values = magnitudes(array)
    first = values.dtype.type(span[0])
    last = values.dtype.type(span[-1])
    if values.max() < first:  # the usual case, in one pass
        return False
    return bool(((values >= first) & (values <= last)).any())


def survives(array: Any, converted: Any) -> bool:
    """Whether `converted`, a cast of `array`, holds the same values. Serves NumPy and JAX arrays."""
    back = converted.astype(array.dtype)
    same = back == array
    if is_float(array.dtype) and array.dtype.itemsize > 1:
        same &= magnitudes(back) == magnitudes(array)  # XLA compares a subnormal number as zero
    same |= (back != back) & (array != array)  # both are NaN
    if array.dtype.kind in "iu":
        same &= (array < 0) == (converted < 0)  # a change of sign wraps around, and back again
    return bool(same.all())
