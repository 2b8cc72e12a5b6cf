"""What `dtype` leaves alone (moments, counters and the scales of quantised weights), and what to say of a cast."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from bridge.core import dtypes
from bridge.core.remedies import opening_with
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines, listed
from bridge.core.tree import KeyPath, dotted
from bridge.planning.moments import moments_among
from bridge.planning.scales import scales_among
from bridge.planning.sections import Framework, StateSections

_COUNTER_ENDINGS = ("step", "steps", "count", "epoch")
_COUNTER_WORDS = {"epochs", "counter", "iter", "iters", "iteration", "iterations", "updates", "tokens", "samples"}
_COUNTER_WORDS |= {"examples", "batches", "seen", "consumed", "averaged"}
_LOSS_SCALE = re.compile(r"(^|[._])(scaler|loss_scaler?|dynamic_scale)([._]|$)")


@dataclass(frozen=True)
class Roles:
    """The source's tensors that are not plain weights, by their dotted names.

    They are found before the selection is applied, since that may take away what shows them for what they are.
    """

    moments: Collection[str] = frozenset()
    scales: Mapping[str, list[str]] = field(default_factory=dict)  # of each quantised weight
    prefix: str = ""  # what `subtree` takes off the names

    @classmethod
    def of(cls, leaves: Mapping[KeyPath, Any], prefix: str, with_moments: bool) -> "Roles":
        """Find them among a source's `leaves`. Only a cast needs the moments."""
        named = {dotted(_unboxed(path)): leaf for path, leaf in leaves.items()}
        moments = moments_among(named) if with_moments else set()
        return cls(moments, scales_among(named), prefix)

    def name(self, path: KeyPath) -> str:
        """The whole dotted name of an entry of the selected source."""
        return self.prefix + dotted(_unboxed(path))


def _unboxed(path: KeyPath) -> KeyPath:
    is_boxed = len(path) > 1 and path[-1] == "value"
    return path[:-1] if is_boxed else path


class CastPolicy:
    """Tells which tensors of a reading's model `dtype` applies to, and keeps those that the user should hear of."""

    def __init__(self, source: StateSections, roles: Roles, has_rules: bool) -> None:
        self._source = source
        self._roles = roles
        self._scales = {scale for scales in roles.scales.values() for scale in scales}
        self._is_known_model = has_rules or bool(source.root) or source.collections
        self._spared_scales: set[str] = set()
        self._spared_scalars: list[str] = []
        self._cast_scalars: list[str] = []
        self.has_spared = False  # whether `applies_to` has said no to any tensor

    @cached_property
    def _arrays(self) -> list[KeyPath]:
        """The source's tensors that are not scalars."""
        return [path for path, leaf in self._source.leaves.items() if isinstance(leaf, LazyTensor) and leaf.shape]

    @cached_property
    def _dicts_with_arrays(self) -> set[KeyPath]:
        return {path[:-1] for path in self._arrays}

    @cached_property
    def _layers_with_arrays(self) -> set[str]:
        return {self._layer(path) for path in self._arrays} - {""}

    def _layer(self, path: KeyPath) -> str:
        return dotted(self._source.bare(path)).rpartition(".")[0]

    def applies_to(self, path: KeyPath) -> bool:
        """Whether to cast the floating-point tensor that the source has at `path`."""
        if self._spares(path):
            self.has_spared = True
            return False
        return True

    def _spares(self, path: KeyPath) -> bool:
        name, tensor = self._roles.name(path), self._source.leaves[path]
        if name in self._scales:
            self._spared_scales.add(name)
            return True
        if name in self._roles.moments or (tensor.box.size == 1 and _is_counter(name)):
            return True
        if tensor.shape or self._is_known_model or self._layer(path) in self._layers_with_arrays:
            return False
        if self._is_apart_from_model(path):
            self._spared_scalars.append(name)
            return True
        self._cast_scalars.append(name)
        return False

    def _is_apart_from_model(self, path: KeyPath) -> bool:
        """A torch model's state is one flat dict, so a scalar in a dict with no arrays is no part of it."""
        if self._source.framework is not Framework.TORCH or not self._dicts_with_arrays:
            return False
        return path[:-1] not in self._dicts_with_arrays

    def warnings(self, values: Mapping[KeyPath, Any], sources: Mapping[KeyPath, Sequence[KeyPath]]) -> list[str]:
        """What to say of the planned `values`, each of which is made from its `sources`."""
        notes = self._scale_warnings(values, sources) if self._scales else []
        advice = 'Nothing says which entries are the model: put it under the key "model" to settle that.'
        if self._spared_scalars:
            notes.append(f"The scalars {_shown(self._spared_scalars)} may be counters, and were not cast. {advice}")
        if self._cast_scalars:
            notes.append(f"The scalars {_shown(self._cast_scalars)} were cast, though they may be counters. {advice}")
        return notes

    def _scale_warnings(self, values: Mapping[KeyPath, Any], sources: Mapping[KeyPath, Sequence[KeyPath]]) -> list[str]:
        recast = self._recast(values, sources)
        unscaled = []
        for weight, scales in self._roles.scales.items():
            if weight in recast:
                unscaled += scales
        rounded = sorted(recast & self._scales)
        spared = sorted(self._spared_scales.difference(unscaled))
        notes = []
        if unscaled:
            notes.append(
                f"Quantised weights are cast without their scales being applied: {_shown(unscaled)}. The result is not "
                "the model's true weights until it is multiplied by those scales. To apply them, "
                f"{opening_with('dequantize')}."
            )
        if rounded:
            notes.append(f"like gives another dtype to the scales of quantised weights: {_shown(rounded)}.")
        if spared:
            notes.append(
                f"Quantised weights stay quantised, and their scales keep their dtype: {_shown(spared)}. To apply "
                f"those of FP8 or MXFP4, {opening_with('dequantize')}."
            )
        return notes

    def _recast(self, values: Mapping[KeyPath, Any], sources: Mapping[KeyPath, Sequence[KeyPath]]) -> set[str]:
        """The names of the source's tensors that arrive in another floating-point dtype."""
        names = set()
        for path, value in values.items():
            for source in sources.get(path, ()):
                if _is_recast(self._source.leaves[source], value):
                    names.add(self._roles.name(source))
        return names


def _is_recast(before: Any, after: Any) -> bool:
    if not (isinstance(before, LazyTensor) and isinstance(after, LazyTensor)):
        return False
    return before.dtype != after.dtype and dtypes.is_float(after.dtype)


def _is_counter(name: str) -> bool:
    """Torch's steps are floats, and so are many trainers' own counters and the state of a loss scaler."""
    last = name.rpartition(".")[2].lower()
    if last.endswith(_COUNTER_ENDINGS) or _COUNTER_WORDS.intersection(last.split("_")):
        return True
    return "scale" in last and bool(_LOSS_SCALE.search(name))


def _shown(names: Collection[str]) -> str:
    return listed(folded_lines(names), 10)
