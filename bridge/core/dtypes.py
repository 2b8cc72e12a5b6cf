"""The dtypes that we move, by the name that torch and NumPy share, and casts between them."""

import importlib
from functools import cache
from typing import Any

import numpy as np

from bridge.core.errors import BridgeError, nearest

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


def is_builtin(name: str) -> bool:
    return hasattr(np, name)


@cache
def by_name(name: str) -> np.dtype:
    if name not in IN_JAX:
        raise KeyError(name)
    # ml_dtypes can take longer to import than a small checkpoint takes to convert.
    return np.dtype(name if is_builtin(name) else getattr(importlib.import_module("ml_dtypes"), name))


@cache
def name_of(dtype: np.dtype) -> str:
    """`dtype.name`, which NumPy works out slowly at every use."""
    return dtype.name


def from_torch(name: object) -> np.dtype | None:
    """The dtype that torch calls `name`, as in "torch.float32", if JAX has it too."""
    return by_name(short) if (short := str(name).removeprefix("torch.")) in IN_TORCH else None


def parse_float(dtype: Any) -> np.dtype:
    """The floating-point dtype that a user means by a name, or by a torch, JAX or NumPy dtype."""
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    floats = [known for known in _TABLE if "float" in known and "e8m0" not in known]  # e8m0 has no sign or zero
    if _ALIASES.get(name, name) not in floats:
        raise BridgeError(f"dtype must be one of {', '.join(floats)}, not {name!r}.{nearest(name, floats)}")
    return by_name(_ALIASES.get(name, name))


def is_float(dtype: np.dtype) -> bool:
    return "float" in name_of(dtype)


def bits(array: np.ndarray) -> np.ndarray:
    """A view as unsigned integers, which NumPy copies and compares fast, and without minding NaNs."""
    return array.view("V16" if array.itemsize == 16 else f"u{array.itemsize}")


def raw(array: np.ndarray) -> memoryview:
    """The bytes of a C-contiguous array, not copied."""
    return array.reshape(-1, copy=False).view(np.uint8).data


def holds_all(target: np.dtype, source: np.dtype) -> bool:
    """Whether every value of `source` is also one of `target`."""
    if is_float(source) and is_float(target):
        return target == source or (target.itemsize > source.itemsize and target.itemsize >= 4)
    return source.kind in "biuc" and target.kind in "iu" + source.kind and np.can_cast(source, target)


def cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round as `Tensor.to` does, which reaches the narrow floats by way of float32."""
    with np.errstate(all="ignore"):
        if array.dtype != dtype and any(is_float(side) and side.itemsize < 4 for side in (array.dtype, dtype)):
            array = array.astype(np.float32, copy=False)
        if name_of(dtype) == "float8_e4m3fn" and dtype != array.dtype:
            array = array.clip(-448, 448)  # it has no infinity: torch saturates, where ml_dtypes gives NaN
        return array.astype(dtype, copy=False)


@cache
def finfo(dtype: np.dtype) -> Any:
    return np.finfo(dtype) if is_builtin(name_of(dtype)) else importlib.import_module("ml_dtypes").finfo(dtype)


def magnitudes(array: Any) -> Any:
    """Floats as integers that are ordered as their absolute values are. Serves NumPy and JAX arrays."""
    integers = np.dtype(f"u{array.dtype.itemsize}")
    largest = np.array(finfo(array.dtype).max, array.dtype).view(integers).item()
    return array.view(integers) & integers.type((1 << largest.bit_length()) - 1)


def survives(array: Any, converted: Any) -> Any:
    """Whether `converted`, a cast of `array`, holds the same values. Serves NumPy and JAX arrays."""
    back = converted.astype(array.dtype)
    same = back == array
    if is_float(array.dtype) and array.dtype.itemsize > 1:
        same &= magnitudes(back) == magnitudes(array)  # XLA compares a subnormal number as zero
    same |= (back != back) & (array != array)
    return (same & ((array < 0) == (converted < 0)) if array.dtype.kind in "iu" else same).all()
