"""Warns where an adapter's config and its file disagree about which modules it has, as after an edit of either."""

import re
from collections.abc import Mapping
from typing import Any

from bridge.core.text import folded_lines, listed
from bridge.trainers.peft.base_model import BaseModel
from bridge.trainers.peft.config import AdapterConfig
from bridge.trainers.peft.updates import Update, module_of


def coverage_notes(updates: Mapping[str, Update], config: AdapterConfig, base: BaseModel) -> list[str]:
    """The factors that PEFT would not load, and the `modules_to_save` that it would miss."""
    shared = [name for names in base.ties for name in names] if config.values.get("ensure_weight_tying") else []
    modules = [module_of(name) for name, update in updates.items() if update.a is not None and name not in shared]
    stray = [module for module in modules if not _is_target(module, config.values)]
    saved = config.values.get("modules_to_save") or ()
    unsaved = [name for name in base.weights if name not in updates and name not in shared]
    missing = [module for module in saved if _any_in(module, unsaved) and not _any_in(module, list(updates))]

    notes = []
    if stray:
        notes.append(
            f"The factors of {listed(folded_lines(stray))} are merged, though {config.where} does not target those "
            "modules, and PEFT would leave them out. If that is meant, remove them from the adapter's weights."
        )
    if missing:
        notes.append(
            f"{config.where} has {listed(missing)} in modules_to_save, and the adapter's weights do not. Those modules "
            "stay as the base has them."
        )
    return notes


def _any_in(module: str, names: list[str]) -> bool:
    return any(f".{module}." in f".{name}" for name in names)


def _is_target(module: str, config: Mapping[str, Any]) -> bool:
    targets = config.get("target_modules")
    excluded = config.get("exclude_modules")
    if excluded and _is_among(module, excluded):
        return False
    if not targets or targets == "all-linear":  # PEFT then goes by the model
        return True
    if not _is_among(module, targets):
        return False
    layers = config.get("layers_to_transform")
    if layers in (None, []) or isinstance(targets, str) or module in targets:
        return True
    numbers = {int(step) for step in module.split(".") if step.isdecimal()}
    return not numbers.isdisjoint(layers if isinstance(layers, list) else [layers])


def _is_among(module: str, modules: str | list[str]) -> bool:
    """Text is a regular expression for the whole name. A list has the names' ends."""
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, module))
    return any(f".{module}".endswith(f".{ending}") for ending in modules)
