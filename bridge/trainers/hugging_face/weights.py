"""A run's weights: in one file, in shards with an index, or as FSDP saves them."""

import fnmatch
import re
from collections.abc import Collection, Mapping
from functools import cache, partial
from typing import Any

from bridge.core.elementwise import Agreeing, cast
from bridge.core.errors import BridgeError, Problems
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.formats.safetensors import INDEX
from bridge.formats.safetensors.writer import SafetensorsWriter
from bridge.planning.clock import MODEL
from bridge.trainers.hugging_face.fsdp_ties import with_ties
from bridge.trainers.hugging_face.saved_state import SavedState
from bridge.trainers.parts import Part, dcp_part, torch_part

SAFETENSORS = "model.safetensors"
TORCH = "pytorch_model.bin"
PLAIN = (SAFETENSORS, TORCH, INDEX, f"{TORCH}.index.json")  # in the order in which the Trainer looks for them
FSDP_FILE = "pytorch_model_fsdp.bin"
FSDP_FOLDER = "pytorch_model_fsdp_0"

# The files in which each rank kept its part to itself.
_RANKS_OWN = re.compile(r"(pytorch_model_fsdp|optimizer)(_\d+)?_rank\d+\.bin|rank\d+-of-\d+-.*|user_content\.pt")


def check_ranks_are_joined(state: SavedState) -> None:
    """Refuse the layouts whose parts only a live model can put together."""
    files = list(filter(_RANKS_OWN.fullmatch, state.names))
    if files:
        raise BridgeError(
            f"{state.location} has {listed(files, 4)}, so it was saved with FSDP's LOCAL_STATE_DICT, with "
            "use_dcp=False, by XLA's FSDP or by SageMaker. Those layouts are not supported. Resume the run, and save "
            "it with SHARDED_STATE_DICT or FULL_STATE_DICT."
        )


def fsdp_weights(state: SavedState) -> str | None:
    """The name under which FSDP saved the weights, if it did."""
    if FSDP_FILE in state.names and FSDP_FOLDER in state.names:
        raise BridgeError(f"{state.location} has both {FSDP_FILE} and {FSDP_FOLDER}. Move away the older of the two.")
    return state.first_of(FSDP_FILE, FSDP_FOLDER)


def lost_file(names: Collection[str]) -> str:
    """What a folder with these names and with none of `PLAIN` lacks: its shards' index, or else its one file."""
    for whole in (SAFETENSORS, TORCH):
        stem, suffix = whole.split(".")
        if fnmatch.filter(names, f"{stem}-*-of-*.{suffix}"):
            return f"{whole}.index.json"
    return SAFETENSORS


def read_weights(state: SavedState, name: str) -> dict[str, Any]:
    """The state dict in the file, the index or the folder of this name."""
    weights = state.files.tree(name)
    if name == FSDP_FOLDER and list(weights) == [MODEL]:
        weights = weights[MODEL]
    if not isinstance(weights, Mapping) or not weights:
        raise BridgeError(f"{state.location / name} holds no state dict. Open it by itself to see what it has.")
    return dict(weights)


def add_weights(state: SavedState, name: str, model: Mapping[str, Any], stored: Collection[str] | None = None) -> None:
    """Add the weights that were read from `name`. Of a tied weight, that holds only the names in `stored`."""
    checkpoint = state.files.checkpoint(name)
    state.format = checkpoint.format
    if stored is None:
        stored = checkpoint.stored if name in (SAFETENSORS, INDEX) else model

    @cache
    def like() -> Mapping[str, Any]:
        return with_ties(state.tree) if name in (FSDP_FILE, FSDP_FOLDER) else model

    state.add({MODEL: model}, lambda tree: _layout(tree, name, like(), stored), MODEL)


def add_second_copy(state: SavedState) -> None:
    """Under FSDP and DeepSpeed, the Trainer also saves weights for `from_pretrained`, and resumes without them.

    They are written anew from "model". If they go by other names, they stay unread, and are named in a warning.
    """
    name = state.first_of(*PLAIN)
    if name is None or not _is_copy(state, name):
        return
    dtypes = {key: tensor.dtype for key, tensor in read_weights(state, name).items()}

    def layout(tree: Any) -> dict[str, Part]:
        check_has_all(tree[MODEL], [[key] for key in dtypes])
        return _parts(name, {key: cast(tree[MODEL][key], dtype) for key, dtype in dtypes.items()})

    state.add({}, layout)


def _is_copy(state: SavedState, name: str) -> bool:
    model = state.tree[MODEL]
    weights = read_weights(SavedState(state.location), name)  # a look that does not count the file as read
    return all(_have_one_shape(copy, model.get(key)) for key, copy in weights.items())


def _have_one_shape(first: object, second: object) -> bool:
    return isinstance(first, LazyTensor) and isinstance(second, LazyTensor) and first.shape == second.shape


def _layout(tree: Any, name: str, like: Mapping[str, Any], stored: Collection[str]) -> dict[str, Part]:
    weights = dict(tree[MODEL])
    ties = _names_of_each(like)
    check_has_all(weights, ties)
    for names in ties:
        tensor = _one_tensor({key: weights.pop(key) for key in names if key in weights})
        kept = [key for key in names if key in stored] or names[:1]
        weights |= dict.fromkeys(kept, tensor)
    return _parts(name, weights)


def _names_of_each(model: Mapping[str, Any]) -> list[list[str]]:
    """The names of each distinct entry. A tied weight has several."""
    names: dict[object, list[str]] = {}
    for key, entry in model.items():
        names.setdefault(entry if isinstance(entry, LazyTensor) else key, []).append(key)
    return list(names.values())


def check_has_all(weights: Mapping[str, Any], ties: list[list[str]]) -> None:
    """The Trainer only logs a missing weight, and goes on with the one that the model was built with."""
    problems = Problems()
    for names in ties:
        if not any(key in weights for key in names):
            problems.add(f"{MODEL}.{names[0]}", "the run does not resume rightly without it. Use Keep to take like's.")
    problems.raise_any()


def _one_tensor(copies: Mapping[str, Any]) -> Any:
    first, *others = copies.values()
    if all(other is first for other in others):
        return first
    fault = f"{' and '.join(copies)} are one tied weight in the run, and differ now. Add a Tie to the rules."
    if any(repr(other) != repr(first) for other in others):
        raise BridgeError(fault)
    return Agreeing([first, *others], fault)


def _parts(name: str, weights: dict[str, Any]) -> dict[str, Part]:
    if name == SAFETENSORS:
        return {name: partial(SafetensorsWriter, weights, sharded=False)}
    if name == INDEX:
        return {"": partial(SafetensorsWriter, weights, sharded=True)}
    if name == FSDP_FOLDER:
        return {name: dcp_part({MODEL: weights})}
    return {name.removesuffix(".index.json"): torch_part(weights)}
