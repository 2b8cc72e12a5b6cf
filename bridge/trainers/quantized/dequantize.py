"""Applies the scales of a quantised checkpoint, and accounts for each tensor that quantising added."""

import re
from collections.abc import Mapping
from typing import Any

from bridge.core import dtypes
from bridge.core.errors import BridgeError, Problems
from bridge.core.remedies import option
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines, listed
from bridge.core.values import Refused
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.companions import without_quantization
from bridge.planning.scales import scales_among
from bridge.trainers.quantized import fp8, mxfp4
from bridge.trainers.quantized.scheme import SUPPORTED, Scheme, scheme_of
from bridge.trainers.revision import companions_of, dropping, revised, weights_of

_WEIGHT_SCALE = re.compile(r".*(weight_scale|_scale_inv|qscale_weight|_proj_scales)")
_ACTIVATION_SCALE = re.compile(
    r"(?P<layer>.*?)[._]?((input|output|activation)_(scale|zero_point)|input_scale_ub|qscale_act)"
)
_CACHE_SCALE = re.compile(r".*\.((k|v|kv|q|prob)_(scale|zero_point)|k_proj\.k_bias|v_proj\.v_bias)")
_ZERO_POINT = "_zero_point"
_OTHER_METHODS = {
    "qweight": "GPTQ or AWQ",
    "weight_packed": "the packed formats of compressed-tensors",
    "weight_g_idx": "reordered groups",
    "weight_scale_2": "NVFP4",
    "weight_global_scale": "NVFP4",
    "pre_quant_scale": "AWQ or SmoothQuant",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
}


def dequantized(checkpoint: Checkpoint) -> Checkpoint:
    """`checkpoint` with its quantised weights in float32, and without their scales."""
    companions = companions_of(checkpoint)
    scheme = scheme_of(companions, checkpoint.location)
    entries = weights_of(checkpoint)
    outcome = f"{checkpoint.location} was not dequantized."
    _other_methods(entries).raise_any(outcome)

    restorer = _Restorer(entries, scheme)
    restorer.restore_weights()
    unapplied = restorer.runtime_scales()
    restorer.check_rest()
    restorer.problems.raise_any(outcome)

    notes = []
    if not restorer.weights:
        notes.append(f"{checkpoint.location} has no quantised weights, so {option('dequantize')} changes none.")
    if unapplied:
        names = listed(folded_lines(unapplied), 10)
        notes.append(f"The scales of activations and of the attention cache are dropped: {names}.")
    changes = dropping([*restorer.used, *unapplied]) | restorer.weights
    return revised(checkpoint, changes, without_quantization(companions), notes)


def _other_methods(entries: Mapping[str, Any]) -> Problems:
    problems = Problems()
    for name in entries:
        method = _OTHER_METHODS.get(name.rpartition(".")[2])
        if method:
            problems.add(name, f"it belongs to {method}. {SUPPORTED}.")
    return problems


class _Restorer:
    """Pairs the weights with their scales.

    Attributes:
        weights: The true weights, by name.
        used: The stored entries that those stand for.
        problems: What does not pair up.
    """

    def __init__(self, entries: Mapping[str, Any], scheme: Scheme) -> None:
        self._entries = entries
        self._scheme = scheme
        self._ties: dict[tuple[LazyTensor, LazyTensor], LazyTensor] = {}
        self.weights: dict[str, Any] = {}
        self.used: set[str] = set()
        self.problems = Problems()

    def restore_weights(self) -> None:
        """Fill `weights`."""
        for name, leaf in self._entries.items():
            with self.problems.about(name):
                if mxfp4.is_packed(name, leaf):
                    self._restore_mxfp4(name, leaf)
                elif fp8.is_fp8(leaf) and not name.endswith(_ZERO_POINT):
                    self._restore_fp8(name, leaf)
                elif isinstance(leaf, Refused):  # it stays an error if it is selected, and its scale is no orphan
                    self.used.update(scale for scale in fp8.scale_names(name) if scale in self._entries)

    def runtime_scales(self) -> list[str]:
        """The entries that say how to round activations, which a model that is not quantised has no use for."""
        is_quantised = bool(self._scheme.method or self.weights)
        return [name for name in self._entries if is_quantised and self._is_runtime_scale(name)]

    def check_rest(self) -> None:
        """Nothing quantised may be left over, nor any weight's scale."""
        rest = {name: leaf for name, leaf in self._entries.items() if name not in self.used}
        integers = scales_among(rest)
        for name in integers:
            self.problems.add(name, f"it is quantised to {dtypes.name_of(rest[name].dtype)}. {SUPPORTED}.")
        explained = {scale for scales in integers.values() for scale in scales}
        for name in rest:
            if _WEIGHT_SCALE.fullmatch(name) and name not in explained:
                self.problems.add(name, "it is a scale, and there is no quantised weight for it.")

    def _restore_fp8(self, name: str, weight: LazyTensor) -> None:
        scale = self._take_scale(name, fp8.scale_names(name))
        self._take_zero_point(name)
        if isinstance(scale, Refused):
            self.weights[name] = scale
            return
        self.weights[name] = self._ties.setdefault((weight, scale), fp8.scaled(name, weight, scale, self._scheme))

    def _restore_mxfp4(self, name: str, blocks: LazyTensor) -> None:
        weight = name.removesuffix(mxfp4.BLOCKS)
        scales = self._take_scale(name, [weight + mxfp4.SCALES])
        if weight in self._entries:
            raise BridgeError(f"it would become {weight}, which is there already.")
        self.weights[weight] = scales if isinstance(scales, Refused) else mxfp4.unpacked(blocks, scales)

    def _take_scale(self, weight: str, candidates: list[str]) -> LazyTensor | Refused:
        names = [name for name in candidates if isinstance(self._entries.get(name), LazyTensor | Refused)]
        self.used.update([weight, *names])
        if not names:
            raise BridgeError(
                f"it is {self._entries[weight]!r}, and has no scale such as {candidates[0]}. If this is one shard, "
                "name its folder."
            )
        if len(names) > 1:
            raise BridgeError(f"it has several scales, {listed(names)}, and nothing says which applies.")
        return self._entries[names[0]]

    def _take_zero_point(self, weight: str) -> None:
        """Older versions of compressed-tensors save one though it is zero."""
        name = weight + _ZERO_POINT
        if name not in self._entries:
            return
        self.used.add(name)
        zero_point = self._entries[name]
        if not isinstance(zero_point, LazyTensor) or zero_point.load().astype("float32").any():
            raise BridgeError(f"{name} is not zero, and only symmetric FP8 can be dequantized.")

    def _is_runtime_scale(self, name: str) -> bool:
        match = _ACTIVATION_SCALE.fullmatch(name)
        if match:
            layer = match["layer"]
            return not self.weights.keys().isdisjoint([layer, f"{layer}.weight".lstrip(".")])
        return bool(_CACHE_SCALE.fullmatch(name))
