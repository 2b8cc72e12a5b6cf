"""Asks transformers what its model calls a checkpoint's weights, and which of them it ties."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from bridge.trainers.hugging_face.architecture import CONFIG_FILE, Unknown, Weight, architecture_of


class LoadedNames(NamedTuple):
    """What `from_pretrained` makes of a checkpoint's keys.

    Attributes:
        keys: The key of each weight that is stored in one piece, or that would be if it were not tied, by its name.
        ties: The names of each parameter that has several. The first is stored.
    """

    keys: dict[str, str]
    ties: list[list[str]]


def loaded_names(entries: Mapping[str, Any], config: dict[str, Any]) -> LoadedNames:
    """The names in the model that `config` describes. This imports torch and transformers.

    Raises:
        Unknown: If transformers cannot build that model, or `entries` are not its weights.
    """
    if not config:
        raise Unknown(f"it has no {CONFIG_FILE}")
    keys = {}
    by_owner = defaultdict(list)
    for name, weight in architecture_of(config, most_layers=len(entries)).items():
        key = _key_of(weight, entries)
        if key:
            keys[name] = key
            by_owner[weight.owner].append(name)

    stored = {name for name, key in keys.items() if key in entries}
    ties = [sorted(names, key=lambda name: name not in stored) for names in by_owner.values() if len(names) > 1]
    if not stored or any(names[0] not in stored for names in ties):
        raise Unknown(f"its weights are not named as those of the model of its {CONFIG_FILE}")
    return LoadedNames(keys, ties)


def _key_of(weight: Weight, entries: Mapping[str, Any]) -> str | None:
    """The key that holds all of a weight, or else the one that `save_pretrained` would give it."""
    keys = [form[0].key for form in weight.forms if len(form) == 1 and form[0].shape == weight.shape]
    if not keys:
        return None
    return next((key for key in keys if key in entries), keys[0])
