"""Applies a lazy tensor's rules to whole JAX arrays, so that live state stays on its devices.

Each step is an ordinary JAX operation, which is compiled once for its shapes and shardings.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bridge.core import dtypes
from bridge.core.elementwise import Computed
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor


def evaluate(tensor: Any, root: Callable[[LazyTensor], jax.Array]) -> jax.Array:
    """`root` gives the array of each tensor that this one is computed from."""
    if not tensor.inputs:
        return root(tensor)
    arrays = [evaluate(source, root) for source in tensor.inputs]
    if isinstance(tensor, Computed):
        result = tensor.compute(*arrays)
        if not tensor.holds(result, *arrays):
            raise BridgeError(tensor.fault)
        return result
    if not dtypes.is_float(tensor.dtype) or tensor.dtype.itemsize > 2:
        return tensor.whole(jnp, *arrays)
    integers = np.dtype(
        f"u{tensor.dtype.itemsize}"
    )  # XLA rewrites the NaNs of narrow floats, even as it only moves them
    return tensor.whole(jnp, *(array.view(integers) for array in arrays)).view(tensor.dtype)
