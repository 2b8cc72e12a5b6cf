"""Chooses the config and tokenizer that a safetensors folder gets, so that `from_pretrained` reads it rightly."""

from collections.abc import Mapping
from typing import Any

from bridge.core.tensor import LazyTensor
from bridge.core.tree import dotted, flatten
from bridge.formats import pretrained
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.companions import Companions, looks_quantized, says_quantized, with_dtype_of, without_quantization
from bridge.pipeline.source import Source
from bridge.planning.clock import MODEL
from bridge.planning.result import Planned


def companions_for(planned: Planned, source: Source, like: Source | None) -> Companions:
    """Those of `like`, or else those of a dequantised or merged source whose names and layouts are kept."""
    tensors = _tensors(planned.tree)
    model = like.checkpoint if like else None
    revised = next((checkpoint for checkpoint in source.checkpoints if checkpoint.companions), None)
    if model and model.location.is_folder() and not (revised and revised.location == model.location):
        companions = _of_like(model, tensors)
        if companions:
            return companions
    if revised and revised.companions and _keeps_names(planned, tensors, revised):
        return with_dtype_of(revised.companions, tensors.values())
    return ()


def _of_like(like: Checkpoint, tensors: Mapping[str, LazyTensor]) -> Companions:
    if like.companions is not None:
        return with_dtype_of(like.companions, tensors.values())
    companions = pretrained.companions_in(like.location)
    if says_quantized(companions) and not looks_quantized(tensors):
        return with_dtype_of(without_quantization(companions), tensors.values())
    return companions


def _keeps_names(planned: Planned, tensors: Mapping[str, LazyTensor], source: Checkpoint) -> bool:
    names = _tensors(source.tree).keys()
    in_model = {name.removeprefix(f"{MODEL}.") for name in names} if MODEL in source.tree else set()
    is_renamed = not tensors.keys() <= names | in_model
    return not is_renamed and not any(entry.layout for entry in planned.entries)


def _tensors(tree: Any) -> dict[str, LazyTensor]:
    return {dotted(path): leaf for path, leaf in flatten(tree).items() if isinstance(leaf, LazyTensor)}
