"""An adapter's two files, read as entries of a whole state, and written from them."""

import json
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from bridge.core.errors import BridgeError, Problems, Unfinished
from bridge.core.tensor import LazyTensor
from bridge.core.values import Refused
from bridge.formats import pretrained
from bridge.formats.safetensors.writer import SafetensorsWriter
from bridge.planning.clock import MODEL
from bridge.storage.store import Location
from bridge.trainers.parts import Part
from bridge.trainers.peft.config import AdapterConfig, first_factors
from bridge.trainers.run_files import RunFiles

CONFIG_FILE = pretrained.ADAPTER_CONFIG
WEIGHT_FILES = pretrained.ADAPTERS

CONFIG = "adapter_config"
SCALE = "lora_scale"
ENTRIES = (MODEL, CONFIG, SCALE)

_SAME_SCALE = 1e-6  # a scale may have been a float32 on its way
_OTHER_FACTOR = {
    ".lora_A.weight": ".lora_B.weight",
    ".lora_B.weight": ".lora_A.weight",
    ".lora_embedding_A": ".lora_embedding_B",
    ".lora_embedding_B": ".lora_embedding_A",
}


def weights_file(folder: Location) -> str | None:
    """The name of the file that PEFT would take an adapter's weights from, if the folder has one."""
    return next((name for name in WEIGHT_FILES if (folder / name).is_file()), None)


def has_adapter(folder: Location) -> bool:
    """Whether the folder has an adapter's config and weights."""
    return folder.is_folder() and (folder / CONFIG_FILE).is_file() and weights_file(folder) is not None


def read_adapter(files: RunFiles, name: str | None = None) -> dict[str, Any]:
    """The `ENTRIES` of an adapter: its weights by the file's keys, its config and, for a LoRA, each module's scale.

    `name` is that of the file of weights, if it is not the one that PEFT would take.
    """
    name = name or weights_file(files.location)
    if name is None:
        raise Unfinished(files.location, f"{' or '.join(WEIGHT_FILES)} is missing")
    weights = files.tree(name)
    if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
        raise BridgeError(f"{files.location / name} holds no state dict. Save the adapter with save_pretrained.")
    config = AdapterConfig(files.json(CONFIG_FILE), files.location / CONFIG_FILE)
    entries = {MODEL: dict(weights), CONFIG: config.values}
    scales = config.scales(weights)
    if scales:
        entries[SCALE] = scales
    return entries


def adapter_parts(tree: Mapping[str, Any], like: Mapping[str, Any]) -> dict[str, Part]:
    """The files that PEFT opens, for the `ENTRIES` of `tree`. Its other entries are the caller's to account for.

    Args:
        tree: The whole state to write.
        like: What `read_adapter` gave for the folder that it is modelled on.
    """
    for entry in (MODEL, CONFIG):
        if not tree.get(entry):
            raise BridgeError(f"PEFT opens no adapter without its {entry!r}. Do not leave that out.")
    weights = tree[MODEL]
    config = AdapterConfig(tree[CONFIG], f"the state's {CONFIG}")
    _check_factors(weights, config)
    old = {module: scale for module, scale in like.get(SCALE, {}).items() if not isinstance(scale, Refused)}
    config = _with_changed_scales(config, tree.get(SCALE, {}), old)
    try:
        text = json.dumps(config.values, indent=2)  # not sorted, since the first pattern that matches wins
    except TypeError as error:
        raise BridgeError(f"The state's {CONFIG} must hold only plain values: {error}.") from error
    return {WEIGHT_FILES[0]: partial(SafetensorsWriter, weights, sharded=False), CONFIG_FILE: text.encode()}


def _check_factors(weights: Mapping[str, Any], config: AdapterConfig) -> None:
    """PEFT only warns of a missing factor, and goes on with a new one."""
    if not config.is_lora:
        return
    problems = Problems()
    for key in weights:
        for ending, other in _OTHER_FACTOR.items():
            partner = key.removesuffix(ending) + other
            if key.endswith(ending) and partner not in weights:
                problems.add(partner, "it is left out, and the module's other factor is not.")
    for module, key in first_factors(weights).items():
        if config.has_other_rank(module, weights[key]):
            problems.add(key, f"it is {weights[key]!r}, and {config.where} gives it the rank {config.rank(module)}.")
    problems.raise_any()


def _with_changed_scales(config: AdapterConfig, scales: Mapping[str, Any], old: Mapping[str, float]) -> AdapterConfig:
    """The config and the scales say the same thing twice. Whichever of the two was changed holds."""
    changed = {}
    problems = Problems()
    for module, value in scales.items():
        scale = float(value.load() if isinstance(value, LazyTensor) else value)
        stated = config.scale(module)
        before = old.get(module, math.nan)
        if _is_same(scale, stated) or _is_same(scale, before):
            continue
        if _is_same(stated, before):
            changed[module] = scale
        else:
            problems.add(f"{SCALE}.{module}", f"it is {scale:g}, and {CONFIG} gives {stated:g}. Change only one.")
    problems.raise_any()
    return config.with_scales(changed) if changed else config


def _is_same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_SAME_SCALE)
