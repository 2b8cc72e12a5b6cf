"""Tells which layers store their weights with the inputs first, as GPT-2's Conv1D does.

PEFT goes by each layer's class. The `fan_in_fan_out` that it saves is only that of the last layer it wrapped.
"""

from collections.abc import Mapping

from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.trainers.peft.base_model import HEAD, BaseModel
from bridge.trainers.peft.config import AdapterConfig
from bridge.trainers.peft.updates import Update

_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_WEIGHTS = (".c_attn.weight", ".q_attn.weight", ".c_proj.weight", ".c_fc.weight")


class Orientations:
    """What the base's config, the adapter's flag and the shapes of the other layers show."""

    def __init__(self, updates: Mapping[str, Update], base: BaseModel, config: AdapterConfig) -> None:
        self._model_type = base.config.get("model_type")
        layers = {name: update for name, update in updates.items() if update.a is not None and not update.is_embedding}
        shown = {_by_shape(update, base.weights.get(name)) for name, update in layers.items() if name != HEAD}
        self._evidence = {answer for answer in shown if answer is not None}
        flag = bool(config.values.get("fan_in_fan_out"))
        if flag or HEAD not in layers:  # the head is a Linear, and comes last
            self._evidence.add(flag)

    def has_inputs_first(self, name: str, update: Update, weight: LazyTensor) -> bool:
        """Whether the product B @ A is to be transposed. Raises if the weight is square, and that cannot be known."""
        if update.is_embedding:
            return True
        by_shape = _by_shape(update, weight)
        if by_shape is not None:
            return by_shape
        if len(weight.shape) != 2 or weight.shape[0] != weight.shape[1] or name == HEAD:
            return False
        if self._model_type in _CONV1D_MODELS:
            return name.endswith(_CONV1D_WEIGHTS)
        if len(self._evidence) == 1:
            (answer,) = self._evidence
            return answer
        if not self._evidence and (self._model_type or not name.endswith(_CONV1D_WEIGHTS)):
            return False
        raise BridgeError(
            "it is square, and fan_in_fan_out and the other layers do not show whether it is a Linear's or a Conv1D's. "
            "Put the base's config.json beside its weights, or merge with PEFT."
        )


def _by_shape(update: Update, weight: object) -> bool | None:
    """Whether a matrix has the inputs first, if only one way fits."""
    if not isinstance(weight, LazyTensor) or update.a is None or update.b is None:
        return None
    product = (*update.b.shape[:1], *update.a.shape[1:])
    if len(product) != 2 or product == product[::-1] or weight.shape not in (product, product[::-1]):
        return None
    return weight.shape != product
