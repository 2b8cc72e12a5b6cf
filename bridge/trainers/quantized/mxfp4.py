"""The experts of gpt-oss: FP4 values in `X_blocks`, and an exponent for each 32 of them in `X_scales`."""

import numpy as np

from bridge.core import dtypes
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.views import Merged, reshaped, transposed
from bridge.trainers.quantized.tensors import Scaled, UnpackedFp4

BLOCKS = "_blocks"
SCALES = "_scales"
_BLOCK = 32


def is_packed(name: str, leaf: object) -> bool:
    """Whether an entry is named and typed as the blocks are."""
    return name.endswith(BLOCKS) and isinstance(leaf, LazyTensor) and leaf.dtype == np.uint8


def unpacked(blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """The weight as transformers has it once it is dequantised: [experts, inputs, outputs]."""
    has_exponents = dtypes.name_of(scales.dtype) in ("uint8", "float8_e8m0fnu")
    if not has_exponents or len(scales.shape) != 3 or blocks.shape != (*scales.shape, _BLOCK // 2):
        raise BridgeError(
            f"it is {blocks!r} and its scales are {scales!r}, where MXFP4 has uint8[experts,outputs,groups,16] and "
            "uint8[experts,outputs,groups]."
        )
    experts, outputs, groups, length = blocks.shape
    rows = reshaped(blocks, ((experts,), (outputs,), (groups, length)), Merged)
    return transposed(Scaled(UnpackedFp4(rows), scales, (1, 1, _BLOCK)), (0, 2, 1))
