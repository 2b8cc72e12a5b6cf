"""Finds an FP8 weight's scale, and which elements each of its values is for.

Every library multiplies by the scale, whatever it calls it.
"""

from bridge.core import dtypes
from bridge.core.box import Shape, ceil_div
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.views import UnitAxes
from bridge.trainers.quantized.scheme import FBGEMM, Scheme
from bridge.trainers.quantized.tensors import Scaled


def is_fp8(leaf: object) -> bool:
    """Whether it is a tensor of 8-bit floats, and not of the exponents that only scales are stored as."""
    if not isinstance(leaf, LazyTensor):
        return False
    name = dtypes.name_of(leaf.dtype)
    return name.startswith("float8") and name != "float8_e8m0fnu"


def scale_names(weight: str) -> list[str]:
    """What a weight's scale may be called."""
    names = [f"{weight}_scale_inv", f"{weight}_scale", f"{weight}_weight_scale"]
    if weight.rpartition(".")[2] == "weight":
        layer = weight.removesuffix("weight")
        names += [f"{layer}scale", f"{layer}qscale_weight"]  # DeepSeek's and Mistral's own
    return names


def scaled(name: str, weight: LazyTensor, scale: LazyTensor, scheme: Scheme) -> LazyTensor:
    """The true values of `weight`. Raises, with the rest of a sentence about it, unless the scale fits in one way."""
    if not (dtypes.is_float(scale.dtype) or dtypes.name_of(scale.dtype) == "uint8"):
        raise BridgeError(f"its scale is {scale!r}, which is neither floats nor exponents of one byte.")
    grid = _grid(name, weight.shape, scale, scheme)
    blocks = _blocks(name, weight.shape, grid, scheme) if len(grid) == len(weight.shape) else set()
    if len(blocks) > 1:
        raise BridgeError(f"its scale, {scale!r}, fits several of the config's block sizes: {sorted(scheme.blocks)}.")
    if not blocks:
        sizes = ", ".join(f"{rows}×{columns}" for rows, columns in scheme.blocks) or "a size that no config gives"
        raise BridgeError(
            f"it is {weight!r}, and its scale, {scale!r}, is not one for the tensor, for each channel, or for blocks "
            f"of {sizes}. Put the model's own config.json beside the weights."
        )
    return Scaled(weight, scale if grid == scale.shape else UnitAxes(scale, grid), blocks.pop())


def _grid(name: str, shape: Shape, scale: LazyTensor, scheme: Scheme) -> Shape:
    """The scale's shape with an axis for each of the weight's. Only axes of length 1 come and go."""
    stored = scale.shape
    if scale.box.size == 1:
        return (1,) * len(shape)
    if len(shape) == 2 and len(stored) == 4 and stored[1] == stored[3] == 1:  # modelopt's blocks
        return stored[0], stored[2]
    if len(shape) == 3 and scheme.method == FBGEMM and name.endswith("down_proj") and stored[2:] == (1,):
        return stored[0], 1, stored[1]  # Llama 4's experts have their outputs last, and this scale does not
    if len(shape) == 3 and len(stored) == 2 and stored[1] == shape[2] > 1:
        if shape[1] == shape[2]:
            raise BridgeError(f"it is square, and nothing says whether its scale, {scale!r}, is for rows or columns.")
        return stored[0], 1, stored[1]
    return stored + (1,) * (len(shape) - len(stored))


def _blocks(name: str, shape: Shape, grid: Shape, scheme: Scheme) -> set[Shape]:
    """The shapes of blocks that cut `shape` into `grid`. The grid alone does not show it, since blocks are partial."""
    # Without blocks, an axis has a scale for each position, or one for all.
    by_channel = tuple(1 if count == length else max(length, 1) for length, count in zip(shape, grid, strict=True))
    candidates = [by_channel]
    if len(shape) >= 2:
        candidates += [(*by_channel[:-2], min(rows, shape[-2]), min(cols, shape[-1])) for rows, cols in scheme.blocks]
    fitting = {block for block in candidates if all(block) and tuple(map(ceil_div, shape, block)) == grid}
    has_two_halves = grid[1:] == (2, 1) and grid[0] == shape[0] and shape[1] % 2 == 0
    if name.endswith("gate_up_proj") and has_two_halves and scheme == Scheme("fp8"):
        return {(1, shape[1] // 2, shape[2])}  # with no blocks, each of the two layers has one scale
    return fitting
