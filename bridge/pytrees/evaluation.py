"""Runs a lazy tensor's views and computations on whole JAX arrays, so that live state stays on its devices.

Each step is an ordinary JAX operation, which is compiled once for its shapes and shardings.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from bridge.core import dtypes
from bridge.core.tensor import Composite, LazyTensor


def evaluate(tensor: LazyTensor, array_of: Callable[[LazyTensor], jax.Array]) -> jax.Array:
    """All of `tensor`. `array_of` gives the array of each of its roots."""
    if not tensor.inputs:
        return array_of(tensor)
    arrays = [evaluate(source, array_of) for source in tensor.inputs]
    if isinstance(tensor, Composite) and dtypes.is_narrow_float(tensor.dtype):
        # XLA rewrites the NaNs of narrow floats even where it only moves them, so they are moved as integers.
        integers = np.dtype(f"u{tensor.dtype.itemsize}")
        moved = tensor.whole(jnp, *(array.view(integers) for array in arrays))
        return moved.view(tensor.dtype)
    return tensor.whole(jnp, *arrays)
