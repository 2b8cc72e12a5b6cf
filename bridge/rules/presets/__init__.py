"""Ready-made rules for real trainers. They are plain rules: the engine knows nothing of them."""

import inspect
from collections.abc import Callable
from typing import Any

from bridge.core.errors import InvalidValue, nearest
from bridge.rules.presets import maxtext
from bridge.rules.statements import Rules, Statement, with_sizes

PRESETS: dict[str, Callable[..., list[Statement]]] = {
    "torchtitan-llama-maxtext": maxtext.torchtitan_llama,
    "hf-llama-maxtext": maxtext.hf_llama,
    "hf-qwen3-maxtext": maxtext.hf_qwen3,
    "hf-mixtral-maxtext": maxtext.hf_mixtral,
}
_SIZES = ("head_dim", "num_attention_heads", "num_key_value_heads")
_ALIASES = {
    **dict.fromkeys(("heads", "n_heads", "num_heads"), "num_attention_heads"),
    **dict.fromkeys(("kv_heads", "n_kv_heads", "num_kv_heads"), "num_key_value_heads"),
    "scan_layers": "scan",
    "rope_type": "rope",
}
_TRUTH = {"true": True, "false": False}


def preset(name: str, **sizes: Any) -> Rules:
    """The rules of a preset. docs/presets.md lists the settings. A size that is left out is read where it can be.

    >>> len(preset("hf-llama-maxtext", rope="default", scan=True)) > 10
    True
    """
    if name not in PRESETS:
        raise InvalidValue(
            f"There is no preset {name!r}. The presets are {', '.join(PRESETS)}.{nearest(name, PRESETS)}"
        )
    switches = list(inspect.signature(PRESETS[name]).parameters)
    settings, numbers = {}, {}
    for given, value in sizes.items():
        key = _ALIASES.get(given, given)
        if key in _SIZES:
            if not str(value).isdecimal() or not int(value):
                raise InvalidValue(f"{given} must be a positive whole number, not {value!r}.")
            numbers[key] = int(value)
        elif key not in switches:
            known = [*switches, *_SIZES]
            raise InvalidValue(f"{name} has no setting {given!r}. It has {', '.join(known)}.{nearest(given, known)}")
        elif key != "rope" and str(value).lower() not in _TRUTH:
            raise InvalidValue(f"{given} must be true or false, not {value!r}.")
        else:
            settings[key] = value if key == "rope" else _TRUTH[str(value).lower()]
    return with_sizes(PRESETS[name](**settings), numbers)
