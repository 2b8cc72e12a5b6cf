"""Refuses each adapter that is more than a sum with the base's weights, by the field of its config that says so."""

import re

from bridge.core.errors import BridgeError, Problems
from bridge.trainers.peft.config import AdapterConfig

_USE_PEFT = "Merge it with PEFT."
_UNKNOWN = f"it may change what the adapter does. {_USE_PEFT} If you know that it does not, remove it from the config."

_APPLIED = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"}
_APPLIED |= {"fan_in_fan_out", "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "task_type"}
# These choose the modules, and the adapter's keys show which were chosen.
_SHOWN = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"}
_SHOWN |= {"modules_to_tie", "target_modules_to_tie"}
# These describe the run, or count only beside a field that is checked.
_IGNORED = {"auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout"}
_IGNORED |= {"runtime_config", "merge_weights", "megatron_core", "qalora_group_size", "init_lora_weights"}
_IGNORED |= {"loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"}
_KNOWN = _APPLIED | _SHOWN | _IGNORED

_REASONS = {
    "alora_invocation_tokens": "an aLoRA acts only on the tokens after these, so no merged weights equal it.",
    "arrow_config": "Arrow chooses among adapters for each token, so no merged weights equal it.",
    "layer_replication": f"the adapter is for a model with repeated layers. {_USE_PEFT}",
    "megatron_config": f"the adapter is for tensor-parallel layers. {_USE_PEFT}",
    "target_parameters": f"the keys do not say which parameter each pair of factors is for. {_USE_PEFT}",
    "use_qalora": f"a QALoRA acts on pooled inputs. {_USE_PEFT}",
}
# The other initialisations subtract from the base's weights, or quantise them.
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _are_names(value: object) -> bool:
    return _is_list_of(str, value)


def _is_pattern_or_names(value: object) -> bool:
    if not isinstance(value, str):
        return _are_names(value)
    try:
        re.compile(value)
    except re.error:
        return False
    return True


def _are_layers(value: object) -> bool:
    return isinstance(value, int) or _is_list_of(int, value)


def _are_tokens(value: object) -> bool:
    lists = value.values() if isinstance(value, dict) else [value]
    return all(_is_list_of(int, indices) for indices in lists)


# The fields that merging looks into, each with a test of its value, and that test in words.
_TYPES = {
    "target_modules": (_is_pattern_or_names, "a regular expression or a list of names"),
    "exclude_modules": (_is_pattern_or_names, "a regular expression or a list of names"),
    "modules_to_save": (_are_names, "a list of names"),
    "layers_to_transform": (_are_layers, "a number or a list of numbers"),
    "trainable_token_indices": (_are_tokens, "a list of numbers, or such a list for each module"),
}


def check_mergeable(config: AdapterConfig) -> None:
    """Raise unless every field that is set is one whose effect is known, and is applied."""
    if not config.is_lora:
        method = config.values.get("peft_type")
        if not method:
            raise BridgeError(f'{config.where} has no peft_type. If the adapter is a LoRA, add "peft_type": "LORA".')
        raise BridgeError(f"{config.where} has the peft_type {method}, and only LORA can be merged. {_USE_PEFT}")
    problems = Problems()
    for field, value in config.values.items():
        if value and field not in _KNOWN:
            problems.add(field, _REASONS.get(field, _UNKNOWN))
    for field, (is_valid, expected) in _TYPES.items():
        value = config.values.get(field)
        if value and not is_valid(value):
            problems.add(field, f"it is {value!r:.60}, and must be {expected}.")
    init = str(config.values.get("init_lora_weights", True))
    if init.lower() not in _PLAIN_INITS:
        problems.add(
            "init_lora_weights",
            f"with {init}, the adapter belongs to weights that were changed when it was made. If the base has those "
            "weights, set this to true. If not, save it with PEFT's path_initial_model_for_weight_conversion.",
        )
    problems.raise_any(f"The adapter of {config.where} cannot be merged.")
