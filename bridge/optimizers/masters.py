"""TransformerEngine's master weights, which hold the true values of 16-bit parameters.

A master is either the float32 value, or an int16 remainder: the signed difference between the bits of that value and
those of the bfloat16 parameter. JAX has one float32 parameter in place of the two.
"""

import numpy as np

from bridge.core import dtypes
from bridge.core.elementwise import Computed, cast
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor

MASTER = "master_param"  # its key in torch's state

_FLOAT32 = np.dtype(np.float32)
_INT16 = np.dtype(np.int16)
_HALF_A_STEP = 0x8000  # of a bfloat16, in the bits of a float32


def joined(parameter: LazyTensor, master: LazyTensor) -> LazyTensor:
    """The float32 value that a parameter and its master stand for."""
    is_remainder = master.dtype == _INT16
    is_bfloat16 = dtypes.name_of(parameter.dtype) == "bfloat16"
    if master.shape != parameter.shape or (is_remainder and not is_bfloat16):
        raise BridgeError(f"its master_param is {master!r}, which does not go with {parameter!r}.")
    if not is_remainder:
        return master
    return Computed([parameter, master], _FLOAT32, _add_remainder)


def parted(value: LazyTensor, parameter: LazyTensor, master: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
    """The inverse of `joined`, in the dtypes of the templates. With a remainder, ties round up and not to even."""
    if master.dtype != _INT16:
        return cast(value, parameter.dtype), cast(value, master.dtype)
    wide = cast(value, _FLOAT32)
    narrow = parameter.dtype
    rounded = Computed([wide], narrow, lambda array: _high_bits(array).view(narrow))
    remainder = Computed([wide], _INT16, _low_bits)
    return rounded, remainder


def _add_remainder(parameter: np.ndarray, remainder: np.ndarray) -> np.ndarray:
    high_bits = parameter.view(np.int16).astype(np.int32) << 16
    bits = high_bits + remainder.astype(np.int32)
    return bits.view(np.float32)


def _high_bits(value: np.ndarray) -> np.ndarray:
    rounded = value.view(np.int32) + _HALF_A_STEP
    return (rounded >> 16).astype(np.int16)


def _low_bits(value: np.ndarray) -> np.ndarray:
    return value.view(np.int32).astype(np.int16)
