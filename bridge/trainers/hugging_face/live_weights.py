"""Gives the tensors that `save_pretrained` wrote the names, the shapes and the ties that the live model had."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bridge.core.tensor import ChunkedTensor, LazyTensor
from bridge.core.text import folded_lines, listed
from bridge.core.values import refusal_in
from bridge.core.views import UnitAxes
from bridge.trainers.hugging_face.architecture import CONFIG_FILE, Architecture, Piece, Unknown, Weight


class Rearranged(Unknown):
    """transformers moves a weight's values about as it loads them, so the saved moments do not fit the saved weight."""


class LiveWeights(NamedTuple):
    """A model's state dict.

    Attributes:
        tensors: Its entries. A tied weight is one object under each name.
        keys: For each name that is stored, the file's keys that hold it.
    """

    tensors: dict[str, Any]
    keys: dict[str, list[str]]


def live_weights(stored: Mapping[str, Any], architecture: Architecture) -> LiveWeights:
    """The state dict that `stored` was saved from.

    Raises:
        Unknown: If `stored` does not hold exactly this architecture's tensors.
    """
    rearranged = [name for name, weight in architecture.items() if not weight.forms]
    if rearranged:
        raise Rearranged(
            f"transformers rearranges {_some(rearranged)} as it loads them, in a way that is not supported"
        )

    found = {name: form for name, weight in architecture.items() if (form := _form_in(stored, weight))}
    keys = {name: [piece.key for piece in form] for name, form in found.items()}
    uses = Counter(key for own in keys.values() for key in own)
    strangers = [key for key in stored if uses[key] != 1]
    if strangers:
        raise Unknown(f"the model of its {CONFIG_FILE} has no tensors like {_some(strangers)}")

    joined = {name: _joined(stored, architecture[name], form) for name, form in found.items()}
    by_owner = {architecture[name].owner: tensor for name, tensor in reversed(joined.items())}
    missing = [name for name, weight in architecture.items() if weight.is_saved and weight.owner not in by_owner]
    if missing:
        raise Unknown(f"its weights lack {_some(missing)}, which the model of its {CONFIG_FILE} has")
    present = {name: weight for name, weight in architecture.items() if weight.owner in by_owner}
    tensors = {name: joined.get(name, by_owner[weight.owner]) for name, weight in present.items()}
    return LiveWeights(tensors, keys)


def _form_in(stored: Mapping[str, Any], weight: Weight) -> Sequence[Piece]:
    """The pieces that hold this weight, if `stored` has them."""
    return next((form for form in weight.forms if all(_has(stored, piece) for piece in form)), ())


def _has(stored: Mapping[str, Any], piece: Piece) -> bool:
    """An entry that cannot be read has no shape, and raises its own error if it is selected."""
    if piece.key not in stored:
        return False
    entry = stored[piece.key]
    return not isinstance(entry, LazyTensor) or entry.shape == piece.shape


def _joined(stored: Mapping[str, Any], weight: Weight, form: Sequence[Piece]) -> Any:
    parts = [stored[piece.key] for piece in form]
    if len(form) == 1 and form[0].shape == weight.shape:
        return parts[0]
    if refusal := refusal_in(parts):
        return refusal
    if len({part.dtype for part in parts}) > 1:
        raise Unknown(f"{_some([piece.key for piece in form])} are parts of one tensor, and differ in their dtypes")
    starts = [piece.box.start for piece in form]
    sizes = [piece.box.shape for piece in form]
    return ChunkedTensor(weight.shape, parts[0].dtype, starts, sizes, lambda row: UnitAxes(parts[row], sizes[row]))


def _some(names: Sequence[str]) -> str:
    return listed(folded_lines(names), 3)
