"""What a transformers model's class knows and its checkpoint does not: the order, the groups, the ties, the names."""

import importlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from bridge.core.box import Box, Shape
from bridge.core.errors import BridgeError

CONFIG_FILE = "config.json"
_META_MODEL = "bridge.trainers.hugging_face.meta_model"


class Unknown(Exception):
    """The folder does not show what was asked. The text is a clause that says why."""


class Piece(NamedTuple):
    """A tensor in the file, and the part of a model's tensor that it holds."""

    key: str
    shape: Shape
    box: Box


@dataclass(frozen=True)
class Weight:
    """One entry of a model's state dict.

    Attributes:
        shape: Its shape.
        owner: The first name of the same tensor. That is its own, unless it is tied.
        forms: The ways in which `save_pretrained` may have stored it. There is none if it changes the values' order.
        is_parameter: Whether it is a parameter, and no buffer.
        decays: Whether the Trainer puts it in the group with weight decay.
        is_saved: Whether `save_pretrained` writes it at all.
    """

    shape: Shape
    owner: str
    forms: tuple[tuple[Piece, ...], ...]
    is_parameter: bool
    decays: bool
    is_saved: bool


Architecture = Mapping[str, Weight]  # the parameters first, in the model's order


def architecture_of(config: Any, most_layers: int) -> Architecture:
    """The entries of the model that a config.json describes. Only transformers' own code is run.

    Raises:
        Unknown: If transformers is not installed, or cannot build the model by itself.
    """
    if not isinstance(config, dict):
        raise Unknown(f"its {CONFIG_FILE} is not a model's config")
    for key, value in _settings(config):
        if key == "auto_map":
            raise Unknown(f"its {CONFIG_FILE} names code of its own in auto_map, and that is never run")
        if key == "backbone" and isinstance(value, str):
            raise Unknown(f"its {CONFIG_FILE} names a backbone that would have to be fetched")
        if key.endswith(("_layers", "n_layer")) and isinstance(value, int) and value > most_layers:
            raise Unknown(f"its {CONFIG_FILE} has a {key} of {value}, which the weights are too few for")
    try:
        for module in ("transformers", _META_MODEL):
            importlib.import_module(module)
    except ImportError as error:
        raise Unknown(f"transformers, which knows the model, cannot be imported ({error})") from error
    return _described(json.dumps(config))


@lru_cache(maxsize=4)  # one call may open a folder as its source, as its `like` and to overwrite it
def _described(config: str) -> Architecture:
    try:
        return importlib.import_module(_META_MODEL).describe(json.loads(config, object_hook=_without_kernels))
    except (Unknown, BridgeError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise Unknown(f"transformers builds no model from its {CONFIG_FILE} ({cause})") from error


def _without_kernels(settings: dict[str, Any]) -> dict[str, Any]:
    """The choice of an attention or experts kernel changes no weight, and may name code on the Hub."""
    return {key: value for key, value in settings.items() if "_implementation" not in key}


def _settings(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The keys and values of a config, and of the configs inside it."""
    for key, value in config.items():
        yield key, value
        if isinstance(value, dict):
            yield from _settings(value)
