"""The operations of buffers.py, where an array is a torch tensor."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import torch

from bridge.core import dtypes
from bridge.core.box import Shape
from bridge.core.copy import copy_into
from bridge.core.elementwise import Agreeing, Cast, Elementwise, Scaled
from bridge.pytorch.tensors import HOST, as_bits, as_bytes, as_numpy, is_wrapper, numpy_dtype, torch_dtype, unwrapped

Array: TypeAlias = np.ndarray | torch.Tensor

_ARITHMETIC = {torch.float16, torch.bfloat16, torch.float32, torch.float64}  # the floats that every kernel takes
_IN_NUMPY = {torch.float16, torch.float32, torch.float64, torch.int32, torch.int64}  # `numpy()` takes these as they are


def as_buffer(tensor: torch.Tensor) -> Array:
    """A tensor's memory, as NumPy's if NumPy can see it."""
    if not tensor.is_cpu or is_wrapper(tensor):
        return tensor
    return tensor.numpy() if tensor.dtype in _IN_NUMPY else _as_numpy(tensor)


def _as_numpy(tensor: torch.Tensor) -> np.ndarray:
    dtype = numpy_dtype(tensor.dtype)
    assert dtype is not None
    return as_numpy(tensor, dtype)


def plain(tensor: torch.Tensor) -> Array:
    """The values of a tensor that may be a wrapper subclass."""
    return as_buffer(unwrapped(tensor))


def empty(shape: Shape, dtype: np.dtype, device: torch.device) -> torch.Tensor:
    """New memory on `device`."""
    return torch.empty(shape, dtype=torch_dtype(dtype), device=device)


def typed(data: torch.Tensor, shape: Shape, dtype: np.dtype) -> torch.Tensor:
    """A view of bytes."""
    return data.view(torch_dtype(dtype)).view(shape)


def flip(tensor: torch.Tensor, axes: Shape) -> torch.Tensor:
    """A copy that is reversed along `axes`. Torch has no view for that."""
    return as_bits(tensor).flip(axes).view(tensor.dtype)


def to_host(array: Array) -> np.ndarray:
    """An array's values on the host. A GPU rearranges them first, since it is far faster at that."""
    if isinstance(array, np.ndarray):
        return array
    return _as_numpy(as_bits(array).contiguous().cpu().view(array.dtype))


def assign(target: Array, source: Array) -> None:
    """Copy bit for bit. Only a copy between GPUs may still be running afterwards."""
    if isinstance(target, np.ndarray):
        copy_into(target, to_host(source))
        return
    if isinstance(source, np.ndarray):  # torch takes neither read-only memory nor negative strides
        staged = torch.empty(target.shape, dtype=target.dtype, device=HOST)
        copy_into(_as_numpy(staged), source)
        source = staged
    as_bits(target).copy_(as_bits(source))


def applied(node: Elementwise, arrays: Sequence[Array]) -> torch.Tensor | None:
    """What `node` makes of tensors on one GPU. None leaves it to the host, which also words errors and warnings."""
    first: torch.Tensor = arrays[0]
    if not all(isinstance(array, torch.Tensor) and array.device == first.device for array in arrays):
        return None
    if isinstance(node, Scaled):
        return node.function(*arrays)
    if isinstance(node, Agreeing):
        agree = all(torch.equal(as_bytes(first), as_bytes(other)) for other in arrays[1:])
        return first if agree else None
    if isinstance(node, Cast) and first.dtype in _ARITHMETIC and dtypes.is_float(node.dtype):
        return _cast(node, first)
    return None


def _cast(node: Cast, tensor: torch.Tensor) -> torch.Tensor | None:
    """The cast, if its values are plainly all right."""
    if node.can_overflow:
        peak = torch.linalg.vector_norm(tensor, torch.inf).item()
        if not peak <= float(dtypes.finfo(node.dtype).max):  # a NaN would hide the largest
            return None
    result = tensor.to(torch_dtype(node.dtype))
    if node.fault and not torch.equal(as_bytes(result.to(tensor.dtype)), as_bytes(tensor)):
        return None
    return result


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for the current stream of each device. JAX knows nothing of what torch has queued there."""
    for device in devices:
        if device.type != "cpu":
            torch.accelerator.current_stream(device).synchronize()
