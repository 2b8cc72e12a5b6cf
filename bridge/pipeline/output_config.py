"""Chooses the config and tokenizer that a safetensors folder gets, so that `from_pretrained` reads it rightly."""

from collections.abc import Mapping
from typing import Any

from bridge.core.remedies import option
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.core.tree import dotted, flatten
from bridge.formats import pretrained, safetensors
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.companions import (
    Companions,
    json_object,
    looks_quantized,
    says_quantized,
    with_dtype_of,
    without_quantization,
)
from bridge.pipeline.source import Source
from bridge.planning.clock import MODEL
from bridge.planning.result import Planned


def companions_for(planned: Planned, source: Source, like: Source | None) -> Companions:
    """Those of `like`, or else those of a dequantised or merged source whose names and layouts are kept."""
    model = like.checkpoint if like else None
    revised = _revised(source)
    if model is None and revised is None:
        return ()
    tensors = planned.tensors
    if model and model.location.is_folder() and not (revised and revised.location == model.location):
        companions = _of_like(model, tensors)
        if companions:
            return companions
    if revised and revised.companions and _keeps_names(planned, tensors, revised):
        return with_dtype_of(revised.companions, tensors.values())
    return ()


def config_notes(planned: Planned, source: Source, like: Source | None) -> list[str]:
    """Warnings that the folder of a dequantised or merged model will not open as its source does."""
    revised = _revised(source)
    if revised is None:
        return []
    companions = companions_for(planned, source, like)
    if not companions and _has_model_section(source.tree) and _has_model_section(planned.tree):
        return [
            f"The output has its weights under {MODEL!r}, so it gets no config, and from_pretrained does not open it. "
            f"For the model alone, add {option('subtree', MODEL)}."
        ]
    code = [name for name in revised.folder.names() if name.endswith(".py")]
    if code and "auto_map" in json_object(companions):
        return [f"The config names code in auto_map, and that is not copied: {listed(code)} of {revised.folder}."]
    return []


def changed_copy_notes(checkpoint: Checkpoint) -> list[str]:
    """A warning of the configs and tokenizers that were written with an output, and are no longer as they were."""
    copied = checkpoint.manifest.notes.get(safetensors.COPIED, {})
    present = {file.name: file for file in pretrained.companions_in(checkpoint.folder)} if copied else {}
    changed = [name for name, crc in copied.items() if name not in present or present[name].open().crc() != crc]
    if not changed:
        return []
    return [f"In {checkpoint.location}, these were changed or removed after the conversion: {listed(changed)}."]


def _revised(source: Source) -> Checkpoint | None:
    return next((checkpoint for checkpoint in source.checkpoints if checkpoint.companions), None)


def _of_like(like: Checkpoint, tensors: Mapping[str, LazyTensor]) -> Companions:
    if like.companions is not None:
        return with_dtype_of(like.companions, tensors.values())
    companions = pretrained.companions_in(like.location)
    if says_quantized(companions) and not looks_quantized(tensors):
        return with_dtype_of(without_quantization(companions), tensors.values())
    return companions


def _keeps_names(planned: Planned, tensors: Mapping[str, LazyTensor], source: Checkpoint) -> bool:
    weights = source.tree[MODEL] if _has_model_section(source.tree) else source.tree
    is_renamed = not tensors.keys() <= _tensors(weights).keys()
    return not is_renamed and not any(entry.layout for entry in planned.entries)


def _has_model_section(tree: Any) -> bool:
    """Whether "model" holds a state dict, and is not the first step of the weights' own names."""
    section = tree.get(MODEL) if isinstance(tree, Mapping) else None
    return isinstance(section, Mapping) and any("." in str(key) for key in section)


def _tensors(tree: Any) -> dict[str, LazyTensor]:
    return {dotted(path): leaf for path, leaf in flatten(tree).items() if isinstance(leaf, LazyTensor)}
