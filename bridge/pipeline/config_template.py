"""What a Hugging Face config says of `like`: its tied head, and all of its model if there are no weights."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from bridge.core.errors import parsing
from bridge.core.tensor import AbstractTensor
from bridge.formats import detect, pretrained, safetensors, shard_index, torch_file
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.companions import CONFIG, json_object, without_quantization
from bridge.formats.hub import is_on_hub
from bridge.planning.request import NO_LIKE
from bridge.rules.statements import Tie
from bridge.storage.locate import locate
from bridge.storage.store import Location
from bridge.trainers.hugging_face.architecture import Unknown, architecture_of
from bridge.trainers.registry import trainer_of

_MOST_LAYERS = 1024  # building more would take minutes, and there are no weights to show that they are real
_WEIGHT_SUFFIXES = (safetensors.SUFFIX, *torch_file.SUFFIXES)
# The input embeddings of transformers' decoders, to which `tie_word_embeddings` ties the head.
_EMBEDDINGS = (
    "model.embed_tokens.weight",
    "model.decoder.embed_tokens.weight",
    "transformer.wte.weight",
    "transformer.word_embeddings.weight",
)
_HEAD = "lm_head.weight"


def missing_heads(keys: Collection[str]) -> list[Tie]:
    """The ties that would explain why a model with these keys has an embedding and no head."""
    ties = []
    for key in keys:
        for embedding in _EMBEDDINGS:
            if key.endswith(embedding):
                ties.append(Tie(key.removesuffix(embedding) + _HEAD, to=key))
    return [tie for tie in ties if tie.torch not in keys]


def ties_head(config: dict[str, Any]) -> bool:
    """Whether it is a config of transformers' that ties the head. One that does not say so either way does."""
    return "model_type" in config and bool(config.get("tie_word_embeddings", True))


def open_config(given: Any) -> Checkpoint | None:
    """The template at a path that is a config.json, or a folder with one and no weights. None for any other path."""
    if is_on_hub(given):
        return None
    location = locate(given)
    with parsing(location):
        if location.name == CONFIG and location.is_file():
            return _described_in(location.parent)
        return _described_in(location) if _has_only_a_config(location) else None


def _has_only_a_config(folder: Location) -> bool:
    """A download that leaves out the weights often still has their index."""
    if not (folder.is_folder() and (folder / CONFIG).is_file()):
        return False
    names = folder.names()
    if any(name.endswith(_WEIGHT_SUFFIXES) for name in names) or trainer_of(folder):
        return False
    return any(map(shard_index.is_index, names)) or detect.match_folder(folder) is None


def _described_in(folder: Location) -> Checkpoint:
    companions = without_quantization(pretrained.companions_in(folder))
    config = json_object(companions)
    template = Checkpoint(folder, safetensors.NAME, NO_LIKE, {}, files=frozenset([CONFIG]), companions=companions)
    try:
        return replace(template, tree=_saved_weights(config))
    except Unknown as cause:
        note = f"The result's names and shapes are not checked against {folder}, since {cause}."
        return replace(template, notes=(note,))


def _saved_weights(config: dict[str, Any]) -> dict[str, AbstractTensor]:
    """What `save_pretrained` would write of the model, if transformers has a class of its own for it."""
    own_class = {key: value for key, value in config.items() if key != "auto_map"}
    tree = {}
    for name, weight in architecture_of(own_class, _MOST_LAYERS).items():
        if not weight.forms:
            raise Unknown(f"transformers rearranges {name} as it loads it, in a way that is not supported")
        if weight.is_saved and weight.owner == name:
            tree.update({piece.key: _of_any_dtype(piece.shape) for piece in weight.forms[0]})
    return tree


def _of_any_dtype(shape: tuple[int, ...]) -> AbstractTensor:
    tensor = AbstractTensor(shape, np.dtype(np.float32))
    tensor.takes_any_dtype = True
    return tensor
