"""What adapter_config.json says of each module's rank and scale."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.values import Refused

PREFIX = "base_model.model."  # what PEFT puts before the base model's own names
_FACTOR_A = re.compile(r"(.+)\.(?:lora_A\.weight|lora_embedding_A)")
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


class AdapterConfig:
    """The values of an adapter_config.json. A module's name may have PEFT's prefix or not.

    Attributes:
        values: The JSON object.
        where: Its file, for messages.
    """

    def __init__(self, values: Any, where: object) -> None:
        if not isinstance(values, Mapping):
            raise BridgeError(f"{where} is not a JSON object, as an adapter's config is. Save the adapter again.")
        self.values = values
        self.where = where
        self._ranks = self._patterns("rank_pattern")
        self._alphas = self._patterns("alpha_pattern")

    @property
    def is_lora(self) -> bool:
        """Whether the method is LoRA or one of its variants."""
        return self.values.get("peft_type") == "LORA"

    def rank(self, module: str) -> int:
        """The length of the axis that a module's two factors share."""
        rank = _first_match(self._ranks, module, self.values.get("r", _DEFAULT_RANK))
        if type(rank) is not int or rank < 1:
            raise BridgeError(f"{self.where} gives {module} the rank {rank!r}. Correct its r or its rank_pattern.")
        return rank

    def scale(self, module: str) -> float:
        """What the product of a module's two factors is multiplied by."""
        alpha = _first_match(self._alphas, module, self.values.get("lora_alpha", _DEFAULT_ALPHA))
        if type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise BridgeError(f"{self.where} gives {module} the alpha {alpha!r}. Correct lora_alpha or alpha_pattern.")
        return alpha / self._divisor(module)

    def scales(self, weights: Mapping[str, Any]) -> dict[str, float | Refused]:
        """The scale of each module that has factors among these weights. There are none where they cannot be known."""
        if not self.is_lora:
            return {}
        if self.values.get("target_parameters") and (self._ranks or self._alphas):
            return {}  # the patterns match the parameters' names, which the keys do not have
        scales: dict[str, float | Refused] = {}
        for module, key in first_factors(weights).items():
            if self.has_other_rank(module, weights[key]):
                fault = f"its factor A is {weights[key]!r}, and {self.where} gives it the rank {self.rank(module)}"
                scales[module] = Refused(f"is not known, since {fault}. Correct r or rank_pattern there")
            else:
                scales[module] = self.scale(module)
        return scales

    def has_other_rank(self, module: str, factor: Any) -> bool:
        """Whether a module's factor A shows that the config is not the one that it was trained with."""
        if self.values.get("target_parameters"):  # there, the experts' factors are stacked
            return False
        return isinstance(factor, LazyTensor) and factor.shape[:1] != (self.rank(module),)

    def token_indices(self, module: str) -> list[Any]:
        """The rows of an embedding that `trainable_token_indices` trains."""
        indices = self.values.get("trainable_token_indices") or []
        if isinstance(indices, Mapping):
            return next((own for layer, own in indices.items() if module.endswith(layer)), [])
        return indices

    def with_scales(self, scales: Mapping[str, float]) -> "AdapterConfig":
        """The config that gives these modules these scales, and the others the ones that they have."""
        exact = {f"^{re.escape(module.removeprefix(PREFIX))}": module for module in scales}
        alphas = {pattern: scales[module] * self._divisor(module) for pattern, module in exact.items()}
        others = self.values.get("alpha_pattern") or {}
        for pattern, alpha in others.items():  # they come last, since the first pattern that matches wins
            alphas.setdefault(pattern, alpha)
        return AdapterConfig({**self.values, "alpha_pattern": alphas}, self.where)

    def _divisor(self, module: str) -> float:
        rank = self.rank(module)
        return math.sqrt(rank) if self.values.get("use_rslora") else rank

    def _patterns(self, field: str) -> dict[re.Pattern[str], Any]:
        """Each key is a regular expression for the end of a module's name, from a dot on, or for all of it."""
        patterns = self.values.get(field) or {}
        if not isinstance(patterns, Mapping):
            raise BridgeError(f"The {field} of {self.where} is not a JSON object. Correct it.")
        compiled = {}
        for pattern, value in patterns.items():
            try:
                compiled[re.compile(rf"(.*\.)?({pattern})$")] = value
            except re.error as error:
                raise BridgeError(
                    f"The {field} of {self.where} has {pattern!r}, which is no regular expression: {error.msg}."
                ) from error
        return compiled


def first_factors(keys: Iterable[str]) -> dict[str, str]:
    """The key of the factor A of each module that has one."""
    matches = filter(None, map(_FACTOR_A.fullmatch, keys))
    return {match[1]: match[0] for match in matches}


def _first_match(patterns: Mapping[re.Pattern[str], Any], module: str, default: Any) -> Any:
    name = module.removeprefix(PREFIX)
    return next((value for pattern, value in patterns.items() if pattern.match(name)), default)
