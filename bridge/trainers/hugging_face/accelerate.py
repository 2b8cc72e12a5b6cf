"""The folder that accelerate's `save_state` writes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.errors import BridgeError, Unfinished
from bridge.core.text import counted, listed
from bridge.core.tree import KeyPath, branch, dotted
from bridge.optimizers import schedulers
from bridge.planning.clock import OPTIMIZER
from bridge.storage.store import Location
from bridge.trainers.base import Run, Trainer
from bridge.trainers.deepspeed import counters as engine
from bridge.trainers.hugging_face import pace, weights, zero
from bridge.trainers.hugging_face.optimizer import (
    ACCELERATES_FILE,
    FSDP_OPTIMIZER_FOLDER,
    Naming,
    add_optimizer,
    rates_differ,
    steps_taken,
)
from bridge.trainers.hugging_face.random_states import RANDOM_STATES, add_random_states
from bridge.trainers.hugging_face.saved_state import SavedState

_RANDOM_STATE = re.compile(r"random_states_\d+\.pkl")
_DATA_FILE = re.compile(r"__(\d+)_\d+\.distcp")
_FURTHER = re.compile(r"(model|pytorch_model|pytorch_model_fsdp|optimizer)_[1-9]\d*(\.bin|\.safetensors)?")
# Each of these files is an entry, under the name before its suffix.
_ENTRY_FILE = re.compile(r"(scheduler|sampler|dl_state_dict)(_\d+)?\.bin|scaler\.pt|custom_checkpoint_\d+\.pkl")


class Accelerate(Trainer):
    """accelerate, with one process, DDP, FSDP or DeepSpeed."""

    name = "accelerate"

    def recognises(self, location: Location) -> bool:
        """A folder with its random states, with its optimizer beside weights, or with FSDP's weights."""
        if not location.is_folder():
            return False
        names = location.names()
        if any(map(_RANDOM_STATE.fullmatch, names)) or weights.FSDP_FOLDER in names:
            return True
        return ACCELERATES_FILE in names and not {*weights.PLAIN, weights.FSDP_FILE}.isdisjoint(names)

    def opens_whole(self, folder: Location) -> bool:
        """The files of FSDP and of DeepSpeed have no format in common."""
        names = folder.names()
        if not set(weights.PLAIN).isdisjoint(names):
            return False
        if zero.has_engine(folder):
            return True
        if weights.FSDP_FOLDER in names:
            return FSDP_OPTIMIZER_FOLDER in names or any(map(_RANDOM_STATE.fullmatch, names))
        return weights.FSDP_FILE in names and ACCELERATES_FILE in names

    def read(self, location: Location, param_names: Sequence[str]) -> Run:
        """The weights, the optimizer, and an entry for each other file."""
        state = SavedState(location)
        weights.check_ranks_are_joined(state)
        _check_has_one_model(state)
        if zero.has_engine(location):
            zero.add_engine(state, param_names)
        else:
            _add_model_and_optimizer(state, param_names)
        for file in filter(_ENTRY_FILE.fullmatch, state.names):
            stem = file.partition(".")[0]
            key = f"{self.name}_{stem}" if stem in state.tree else stem  # DeepSpeed may have saved a scheduler too
            state.add_torch_file(key, file, is_needed=not key.startswith("dl_state_dict"))
        add_random_states(state, "random_states_{}.pkl", _ranks_of_fsdp(state))
        _check_is_finished(state)
        _note_doubtful_counts(state)
        loaders = [file for file in state.names if file.startswith("dl_state_dict")]
        if loaders:
            state.output_notes.append(f"The place in the data, in {listed(loaders)}, does not move with the step.")
        return state.run(self)

    def steps_in(self, tree: Any) -> int | None:
        """DeepSpeed's count, or else what the scheduler and the user's own counters show."""
        if not _is_own(tree):
            return None
        if zero.engines_steps(tree) is not None:
            return engine.steps_in(tree)
        return pace.shown_steps(tree)

    def counters_at(self, tree: Any, step: int, count: int) -> Mapping[KeyPath, Any]:
        """The user's own counters that stood at the optimizer's step, or ahead of it by steps that were skipped.

        accelerate's own `step`, among the random states, stays. It tells only how far an accumulation has got.
        """
        in_step = pace.steps_tried(tree, step)
        moved = {path: value + count - step for path, value in pace.users_counters(tree).items() if value in in_step}
        if zero.engines_steps(tree) is not None:
            moved.update(engine.counters_at(tree, step, count))
        return moved

    def warnings_at(self, tree: Any, step: int, count: int) -> Sequence[str]:
        """Of the schedulers that cannot be moved."""
        names = [name for name, scheduler in pace.schedulers_in(tree).items() if schedulers.follows_a_metric(scheduler)]
        return [
            f"like's {name} follows a metric, and stays as it is: it has seen none of the steps since."
            for name in names
        ]

    def scheduler_count(self, tree: Any, root: KeyPath, step: int, count: int) -> int | None:
        """Each scheduler goes on at the pace that it had."""
        scheduler = branch(tree, root)
        epoch = schedulers.count_of(scheduler)
        if epoch is None or schedulers.follows_a_metric(scheduler):
            return epoch
        paces = pace.paces(tree, epoch, step)
        if len(paces) != 1 or not pace.shows_steps(tree):
            raise BridgeError(
                f"{dotted(root)} was at {epoch}, and like has the random states of "
                f"{counted(len(tree.get(RANDOM_STATES, ())), 'rank')}. With the optimizer's steps, that does not show "
                "whether it steps once for each step, once for each process, or by epochs. Add "
                f'Keep(torch="{dotted(root)}") to the rules, and set it yourself after load_state.'
            )
        return epoch + paces[0] * (count - step)


def _is_own(tree: Any) -> bool:
    """Whether this is a whole state of accelerate's. The Trainer's random states have other keys."""
    states = tree.get(RANDOM_STATES) if isinstance(tree, Mapping) else None
    return isinstance(states, list) and any(isinstance(own, Mapping) and "torch_manual_seed" in own for own in states)


def _check_has_one_model(state: SavedState) -> None:
    further = list(filter(_FURTHER.fullmatch, state.names))
    if further:
        raise BridgeError(
            f"{state.location} has several models or optimizers ({listed(further)}), and nothing says which belong "
            "together. Such a folder is not read whole. Open each file by itself, and pass a dict of them."
        )


def _ranks_of_fsdp(state: SavedState) -> int:
    """How many ranks wrote FSDP's weights. Nothing else shows that the last rank's random states are lost."""
    if weights.FSDP_FOLDER not in state.names:
        return 0
    ranks = map(_DATA_FILE.fullmatch, state.files.checkpoint(weights.FSDP_FOLDER).files)
    return max((int(match[1]) + 1 for match in ranks if match), default=0)


def _add_model_and_optimizer(state: SavedState, param_names: Sequence[str]) -> None:
    name = weights.fsdp_weights(state) or state.first_of(weights.SAFETENSORS, weights.TORCH)
    if name is None:
        raise BridgeError(
            f"{state.location} has no {weights.SAFETENSORS}, {weights.TORCH} or FSDP weights. If a hook saved the "
            f"model elsewhere, open that and {ACCELERATES_FILE} each by itself, and pass a dict of the two."
        )
    weights.add_weights(state, name, weights.read_weights(state, name))
    optimizer = FSDP_OPTIMIZER_FOLDER if name == weights.FSDP_FOLDER else ACCELERATES_FILE
    if optimizer in state.names:
        add_optimizer(state, optimizer, param_names, Naming())
    elif "scheduler.bin" in state.names or not any(map(_RANDOM_STATE.fullmatch, state.names)):
        raise Unfinished(state.location, f"{optimizer} is missing")


def _check_is_finished(state: SavedState) -> None:
    """accelerate writes the weights, then the optimizer, then the scheduler, and later the random states."""
    if RANDOM_STATES in state.tree:
        if _is_scheduled(state.tree.get(OPTIMIZER)) and not _may_have_scheduler(state):
            state.notes.append(
                f"{state.location} has no scheduler.bin, though its optimizer had a scheduler. Either the file is "
                "lost, or accelerate was not given that scheduler."
            )
        return
    if "scheduler" not in state.tree and _is_scheduled(state.tree.get(OPTIMIZER)):
        raise Unfinished(state.location, "its scheduler and its random states are missing")
    state.notes.append(f"{state.location} has no random states, which accelerate saves last. It may lack other files.")


def _is_scheduled(optimizer: object) -> bool:
    return isinstance(optimizer, Mapping) and any("initial_lr" in group for group in optimizer["param_groups"])


def _may_have_scheduler(state: SavedState) -> bool:
    """In its own file, in DeepSpeed's, or as a custom checkpoint."""
    return "scheduler" in state.tree or bool(pace.schedulers_in(state.tree))


def _note_doubtful_counts(state: SavedState) -> None:
    """The training loop is the user's own, so what does not fit may be meant."""
    tree = state.tree
    if not pace.shows_steps(tree):
        state.notes.append(
            f"The optimizer in {state.location} keeps no step, and its scheduler may count processes or epochs. "
            "Optax's count is the scheduler's, and need not be the number of steps."
        )
    steps = steps_taken(tree.get(OPTIMIZER))
    scheduler = pace.schedulers_in(tree).get("scheduler", {})
    epoch = schedulers.count_of(scheduler)
    if steps is None or epoch is None or pace.paces(tree, epoch, steps):
        return
    if rates_differ(tree[OPTIMIZER], scheduler):
        state.notes.append(
            f"In {state.location}, the scheduler is at {epoch}, with other rates than the optimizer at step {steps}. "
            "Unless the training loop sets the rates itself, they are not of one save."
        )
