"""Finds quantised weights and the scales that lie beside them."""

from collections.abc import Mapping
from typing import Any

from bridge.core import dtypes
from bridge.core.tensor import LazyTensor

_PACKED = ("qweight", "weight_packed")  # several values in each int32
_INTEGER_WEIGHTS = ("weight", "kernel", "embedding", "blocks", "qvalue", "qdata", "_data")
# The words that a layer's own scales are named with. Any other, as in `logit_scale`, shows a parameter of the model.
_SCALE_WORDS = {"scale", "scales", "SCB", "inv", "inverse", "w", "weight", "kernel", "input", "act", "activation"}
_SCALE_WORDS |= {"fp8", "quant", "dequant", "qscale"}


def scales_among(entries: Mapping[str, Any]) -> dict[str, list[str]]:
    """The scales of each quantised weight that has any. All go by their dotted names."""
    tensors = {name: leaf for name, leaf in entries.items() if isinstance(leaf, LazyTensor)}
    by_parent: dict[str, list[str]] = {}
    for name in filter(_is_scale, tensors):
        by_parent.setdefault(_parent(name), []).append(name)
    if not by_parent:
        return {}

    by_weight = {}
    for name, tensor in tensors.items():
        if not _is_quantised(name, tensor):
            continue
        beside = [scale for scale in by_parent.get(_parent(name), ()) if _belongs(scale, name)]
        below = by_parent.get(name, [])  # as bitsandbytes keeps them
        if beside or below:
            by_weight[name] = beside + below
    return by_weight


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _is_scale(name: str) -> bool:
    last = _last(name)
    return "scale" in last or last.endswith(("absmax", "quant_map", "SCB"))


def _is_quantised(name: str, tensor: LazyTensor) -> bool:
    if len(tensor.shape) < 2 or _is_scale(name):
        return False
    if dtypes.is_float(tensor.dtype):
        return tensor.dtype.itemsize == 1
    return _last(name) in _PACKED or (tensor.dtype.itemsize == 1 and name.endswith(_INTEGER_WEIGHTS))


def _belongs(scale: str, weight: str) -> bool:
    """Whether a scale in a weight's layer is that weight's: it is named after it, or only with words for scales."""
    stem = _last(weight).removesuffix("_blocks").removesuffix("_packed")
    if _last(scale).startswith(f"{stem}_"):
        return True
    words = _last(scale).lstrip("_").split("_")
    return _SCALE_WORDS.issuperset(words)
