"""Refuses each adapter that is more than a sum with the base's weights, by the field of its config that says so."""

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
    init = str(config.values.get("init_lora_weights", True))
    if init.lower() not in _PLAIN_INITS:
        problems.add(
            "init_lora_weights",
            f"with {init}, the adapter belongs to weights that were changed when it was made. If the base has those "
            "weights, set this to true. If not, save it with PEFT's path_initial_model_for_weight_conversion.",
        )
    problems.raise_any(f"The adapter of {config.where} cannot be merged.")
