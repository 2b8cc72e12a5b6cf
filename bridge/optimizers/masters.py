"""TransformerEngine's master weights, which hold the true values of 16-bit parameters."""

import numpy as np

from bridge.core import dtypes
from bridge.core.elementwise import Computed, cast
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor

_FLOAT32, _INT16 = np.dtype(np.float32), np.dtype(np.int16)


def joined(parameter: LazyTensor, master: LazyTensor) -> LazyTensor:
    """The float32 value. An int16 master is a signed remainder below the bfloat16 parameter's bits."""
    if master.shape != parameter.shape or (master.dtype == _INT16 and dtypes.name_of(parameter.dtype) != "bfloat16"):
        raise BridgeError(f"its master_param is {master!r}, which does not go with {parameter!r}.")
    if master.dtype != _INT16:
        return master
    return Computed(
        [parameter, master],
        _FLOAT32,
        lambda high, low: ((high.view(np.int16).astype(np.int32) << 16) + low.astype(np.int32)).view(np.float32),
    )


def parted(value: LazyTensor, parameter: LazyTensor, master: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
    """The inverse of `joined`, in the dtypes of the templates. With a remainder, ties round up and not to even."""
    if master.dtype != _INT16:
        return cast(value, parameter.dtype), cast(value, master.dtype)
    value, narrow = cast(value, _FLOAT32), parameter.dtype
    high = Computed([value], narrow, lambda x: ((x.view(np.int32) + 0x8000) >> 16).astype(np.int16).view(narrow))
    return high, Computed([value], _INT16, lambda x: x.view(np.int32).astype(np.int16))
