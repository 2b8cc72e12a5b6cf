"""Plain torch tensors, as bytes, as NumPy arrays and as lazy tensors."""

import numpy as np
import torch

from bridge.core import dtypes
from bridge.core.box import Box
from bridge.core.copying import copy_into
from bridge.core.tensor import LazyTensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def numpy_dtype(dtype: torch.dtype) -> np.dtype | None:
    return dtypes.IN_TORCH.get(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtypes.NAMES[dtype])


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """The values themselves: without autograd, and without the lazy flags that DLPack and views would drop."""
    return tensor.detach().resolve_conj().resolve_neg()


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers, which every back end can copy."""
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes in a row: a view if the tensor is contiguous, and else a copy."""
    tensor = tensor.contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def as_numpy(tensor: torch.Tensor, dtype: np.dtype) -> np.ndarray:
    """A view of a CPU tensor, also in the dtypes that `.numpy()` refuses."""
    return as_bits(tensor).numpy().view(dtype)


class TorchTensor(LazyTensor):
    def __init__(self, tensor: torch.Tensor, dtype: np.dtype) -> None:
        super().__init__(tensor.shape, dtype)
        self.live, self.abstract = tensor, tensor.is_meta

    def read(self, box: Box, out: np.ndarray) -> None:
        copy_into(out, as_numpy(resolved(self.live.detach()[box.slices]).cpu(), self.dtype))
