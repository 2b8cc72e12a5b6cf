"""Sorts an adapter's tensors by the weight of the base model that each is for."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bridge.core.errors import BridgeError, Problems
from bridge.core.tensor import LazyTensor
from bridge.core.values import Refused
from bridge.trainers.peft.config import PREFIX, AdapterConfig

# By how a key ends: the parameter of its module that it is for, and the field of that one's Update.
_ENDINGS = {
    ".lora_A.weight": ("weight", "a"),
    ".lora_B.weight": ("weight", "b"),
    ".lora_embedding_A": ("weight", "a"),
    ".lora_embedding_B": ("weight", "b"),
    ".lora_magnitude_vector": ("weight", "magnitudes"),
    ".lora_magnitude_vector.weight": ("weight", "magnitudes"),
    ".lora_B.bias": ("bias", "addend"),
    ".token_adapter.trainable_tokens_delta": ("weight", "rows"),
}
# What PEFT adds to `modules_to_save` for a task. Its older versions leave these out of the config.
TASK_HEADS = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
# With bias="all" or a resized vocabulary, PEFT also saves a wrapper's own entries, which repeat others.
_REPEATS = re.compile(r"\.(original_module|modules_to_save(\.default)?)(?=\.)")


@dataclass
class Update:
    """All that an adapter has for one weight.

    Attributes:
        key: One of its keys in the adapter, for messages.
        value: A whole tensor that takes the weight's place.
        is_copy: Whether `value` is from `modules_to_save`, and so is tied to nothing.
        rows: The rows of the trainable tokens.
        a: The factor that is applied first.
        b: The other factor.
        is_embedding: Whether the factors are an embedding's, whose weight has the inputs first.
        magnitudes: DoRA's.
        addend: For a bias, that of the factor B.
    """

    key: str = ""
    value: LazyTensor | None = None
    is_copy: bool = False
    rows: LazyTensor | None = None
    a: LazyTensor | None = None
    b: LazyTensor | None = None
    is_embedding: bool = False
    magnitudes: LazyTensor | None = None
    addend: LazyTensor | None = None


def updates_of(tensors: Mapping[str, Any], config: AdapterConfig, problems: Problems) -> dict[str, Update]:
    """The updates by the names that the weights have in the model which the adapter was trained on."""
    updates: dict[str, Update] = defaultdict(Update)
    for key, tensor in tensors.items():
        if _REPEATS.search(key) and _REPEATS.sub("", key) in tensors:
            continue
        with problems.about(key):
            if not isinstance(tensor, LazyTensor):
                raise BridgeError(f"it {tensor.reason}." if isinstance(tensor, Refused) else "it is no tensor.")
            name, field = _place(key)
            update = updates[name]
            if getattr(update, field) is not None:
                raise BridgeError(f"it is for {name}, as {update.key} is.")
            setattr(update, field, tensor)
            update.key = key
            update.is_embedding |= ".lora_embedding_" in key
            update.is_copy |= field == "value" and _is_in_saved_module(name, config)
    for update in updates.values():
        with problems.about(update.key):
            _check_complete(update, config)
    return dict(updates)


def module_of(name: str) -> str:
    """The module that has the weight of this name."""
    return name.rpartition(".")[0]


def _place(key: str) -> tuple[str, str]:
    name = key.removeprefix(PREFIX)
    for ending, (parameter, field) in _ENDINGS.items():
        if name.endswith(ending):
            return _WRAPPERS.sub("", f"{name.removesuffix(ending)}.{parameter}"), field
    if ".lora_" in name:
        raise BridgeError("it is not named as a LoRA's tensors are. Save the adapter with PEFT's save_pretrained.")
    return _WRAPPERS.sub("", name), "value"


def _is_in_saved_module(name: str, config: AdapterConfig) -> bool:
    """PEFT copies each module whose name ends as one of `modules_to_save` does."""
    heads = TASK_HEADS.get(str(config.values.get("task_type")), ())
    return any(f"{module}." in name for module in (*heads, *(config.values.get("modules_to_save") or ())))


def _check_complete(update: Update, config: AdapterConfig) -> None:
    if (update.a is None) != (update.b is None):
        raise BridgeError("the module's other factor is missing.")
    needs_magnitudes = update.a is not None and bool(config.values.get("use_dora"))
    if needs_magnitudes and update.magnitudes is None:
        raise BridgeError("the config has use_dora, and the module has no lora_magnitude_vector.")
    if update.magnitudes is not None and not needs_magnitudes:
        raise BridgeError("the module has a lora_magnitude_vector, and no factors or no use_dora in the config.")
