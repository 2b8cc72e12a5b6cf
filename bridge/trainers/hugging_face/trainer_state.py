"""trainer_state.json, which has the step that the Trainer resumes at, and training_args.bin."""

import json
from collections.abc import Mapping
from typing import Any

from bridge.core.errors import BridgeError, Damaged, if_readable
from bridge.core.scalars import number
from bridge.core.tensor import LazyTensor
from bridge.core.tree import KeyPath
from bridge.formats.pickles.inert import Record
from bridge.formats.pickles.opaque import Unopened
from bridge.trainers.hugging_face.saved_state import SavedState
from bridge.trainers.parts import Part
from bridge.trainers.run_files import RunFiles

STATE_FILE = "trainer_state.json"
ARGUMENTS_FILE = "training_args.bin"
STATE = "trainer_state"
ARGUMENTS = "training_args"
_STEP = "global_step"
_HISTORY = "log_history"


def add_trainer_state(state: SavedState) -> None:
    """Add the JSON's entries. The log stays JSON text, so that it is one entry however long it grows."""
    values = state.files.json(STATE_FILE)
    if not isinstance(values, dict) or type(values.get(_STEP)) is not int:
        raise Damaged(state.location / STATE_FILE, f"it has no {_STEP}")
    if _HISTORY in values:
        values[_HISTORY] = json.dumps(values[_HISTORY])
    state.add({STATE: values}, _state_layout, STATE)


def add_arguments(state: SavedState) -> None:
    """Add the pickled TrainingArguments as bytes. The Trainer does not read them when it resumes."""
    if ARGUMENTS_FILE not in state.names:
        return
    state.add({ARGUMENTS: state.files.content(ARGUMENTS_FILE)}, _arguments_layout)
    if _arguments(state) is None:
        state.notes.append(f"{state.location / ARGUMENTS_FILE} cannot be read. Its bytes are carried as they are.")


def processes_of(state: SavedState) -> int:
    """How many processes the arguments were made for, or 0 if they do not show it."""
    arguments = _arguments(state)
    node = arguments.node if isinstance(arguments, Unopened) else None
    for attribute in ("distributed_state", "num_processes"):
        node = node.fields.get(attribute) if isinstance(node, Record) else None
    return node if isinstance(node, int) else 0


def _arguments(state: SavedState) -> Any:
    """What the arguments' file holds, or None if it is missing or damaged."""
    with if_readable():
        return RunFiles(state.location).tree(ARGUMENTS_FILE)
    return None


def is_trainers(tree: Any) -> bool:
    """Whether this is a whole state of the Trainer's. No other has its log as text."""
    values = tree.get(STATE) if isinstance(tree, Mapping) else None
    return isinstance(values, Mapping) and isinstance(values.get(_HISTORY), str)


def global_step(tree: Mapping[str, Any]) -> int | None:
    """How many steps the Trainer has made, those that the loss scaler skipped included."""
    return number(tree.get(STATE, {}).get(_STEP))


def counters_after(tree: Mapping[str, Any], steps: int) -> dict[KeyPath, Any]:
    """The counters after some further steps. The Trainer finds its place in the data from `global_step` alone."""
    before = global_step(tree)
    if before is None:
        return {}
    counters: dict[KeyPath, Any] = {(STATE, _STEP): before + steps}
    epoch = number(tree[STATE].get("epoch"))
    if epoch and before:
        counters[STATE, "epoch"] = epoch * (before + steps) / before
    return counters


def _state_layout(tree: Mapping[str, Any]) -> dict[str, Part]:
    if global_step(tree) is None:
        raise BridgeError(f"The Trainer would resume at step 0. Do not leave out {STATE}.{_STEP}.")
    values = dict(tree[STATE])
    try:
        if isinstance(values.get(_HISTORY), str):
            values[_HISTORY] = json.loads(values[_HISTORY])
        text = json.dumps(values, indent=2, sort_keys=True, default=_plain_number)
    except (TypeError, ValueError) as error:
        raise BridgeError(f"{STATE} must hold only what JSON can: {error}.") from error
    return {STATE_FILE: f"{text}\n".encode()}


def _plain_number(value: Any) -> Any:
    """A counter that was an array on its way through JAX."""
    plain = number(value)
    if plain is None:
        raise TypeError(f"it has {value!r}" if isinstance(value, LazyTensor) else f"it has a {type(value).__name__}")
    return plain


def _arguments_layout(tree: Mapping[str, Any]) -> dict[str, Part]:
    if ARGUMENTS not in tree:
        return {}
    if not isinstance(tree[ARGUMENTS], bytes):
        raise BridgeError(f"{ARGUMENTS} must be the bytes of {ARGUMENTS_FILE}, or be left out.")
    return {ARGUMENTS_FILE: tree[ARGUMENTS]}
