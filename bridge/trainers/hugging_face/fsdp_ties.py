"""Finds the tied weights that FSDP saves twice. Both load into one parameter, so a stale one would undo the other."""

from collections.abc import Iterator, Mapping
from typing import Any

from bridge.core.box import tile_shape
from bridge.core.tensor import LazyTensor
from bridge.planning.clock import MODEL, OPTIMIZER
from bridge.trainers.hugging_face.optimizer import steps_taken
from bridge.trainers.param_names import indices

_SAMPLE = 1024  # elements
_BLOCK = 1 << 18


def with_ties(tree: Mapping[str, Any]) -> dict[str, Any]:
    """A run's weights, with one tensor for a trained matrix and each untrained one that has the same bits.

    The optimizer has a tied weight under one name. A frozen copy that is not tied differs once the other has moved.
    """
    model = dict(tree[MODEL])
    optimizer = tree.get(OPTIMIZER)
    if optimizer is None or steps_taken(optimizer) in (0, 1):  # a warm-up's first rate is 0
        return model
    matrices = {key: entry for key, entry in model.items() if isinstance(entry, LazyTensor) and len(entry.shape) > 1}
    listed = set(indices(optimizer))
    untrained = {key: tensor for key, tensor in matrices.items() if key not in listed}
    types = set(map(repr, untrained.values()))

    trained: dict[tuple[str, bytes], list[LazyTensor]] = {}
    for key, tensor in matrices.items():
        if optimizer["state"].get(key) and repr(tensor) in types:
            trained.setdefault(_sample(tensor), []).append(tensor)
    if not trained:
        return model
    for key, tensor in untrained.items():
        candidates = trained.get(_sample(tensor), ())
        model[key] = next((other for other in candidates if _same_bits(tensor, other)), tensor)
    return model


def _sample(tensor: LazyTensor) -> tuple[str, bytes]:
    return repr(tensor), next(_blocks(tensor, _SAMPLE), b"")


def _same_bits(first: LazyTensor, second: LazyTensor) -> bool:
    return all(ours == theirs for ours, theirs in zip(_blocks(first, _BLOCK), _blocks(second, _BLOCK), strict=True))


def _blocks(tensor: LazyTensor, elements: int) -> Iterator[bytes]:
    if not tensor.nbytes:
        return
    axes = range(len(tensor.shape))
    for box in tensor.box.tiles(tile_shape(tensor.shape, axes, elements)):
        yield tensor.load(box).tobytes()
