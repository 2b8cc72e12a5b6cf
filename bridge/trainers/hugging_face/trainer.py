"""The checkpoint-N folder that transformers' Trainer writes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.errors import BridgeError, Damaged, Unfinished
from bridge.core.tree import KeyPath, branch
from bridge.formats.pretrained import ADAPTER_CONFIG
from bridge.optimizers import schedulers
from bridge.planning.clock import OPTIMIZER
from bridge.storage.store import Location
from bridge.trainers.base import Run, Trainer
from bridge.trainers.deepspeed import counters as engine
from bridge.trainers.hugging_face import trainer_state, weights, zero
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
from bridge.trainers.hugging_face.trainers_model import add_adapter, add_pretrained
from bridge.trainers.peft.folder import WEIGHT_FILES, has_adapter

_SIDE_FILE = re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|trainer_state)(_\d+)?\.\w+")
_OPTIMIZER_FILE = "optimizer.pt"
_OPTIMIZER_BESIDE = {weights.FSDP_FILE: ACCELERATES_FILE, weights.FSDP_FOLDER: FSDP_OPTIMIZER_FOLDER}
_SCHEDULER = "scheduler"
_SCHEDULER_FILE = "scheduler.pt"
_SCALER = "scaler"
_SCALER_FILE = "scaler.pt"
_ONLY_RANDOM_STATE = "rng_state.pth"
_OTHER_FILES = (*weights.PLAIN, *WEIGHT_FILES, *_OPTIMIZER_BESIDE, _OPTIMIZER_FILE, trainer_state.ARGUMENTS_FILE)
_SIGNS_OF_A_START = (
    [trainer_state.ARGUMENTS_FILE, _OPTIMIZER_FILE],
    [trainer_state.ARGUMENTS_FILE, weights.FSDP_FILE],
    [weights.FSDP_FOLDER, _SCHEDULER_FILE],
)


class Transformers(Trainer):
    """The Trainer, with one process, DDP, FSDP or DeepSpeed, and with a whole model or an adapter."""

    name = "transformers"

    def recognises(self, location: Location) -> bool:
        """A folder with the Trainer's state and some other file of its. The state comes last, so it may be missing."""
        if not location.is_folder():
            return False
        names = set(location.names())
        if trainer_state.STATE_FILE in names:
            return not names.isdisjoint(_OTHER_FILES) or zero.has_engine(location)
        return any(names.issuperset(signs) for signs in _SIGNS_OF_A_START)

    def opens_whole(self, folder: Location) -> bool:
        """Where there are no weights but FSDP's shards or ZeRO's partitions."""
        names = set(folder.names())
        is_sharded = weights.FSDP_FOLDER in names or zero.has_engine(folder)
        return is_sharded and names.isdisjoint([*weights.PLAIN, *WEIGHT_FILES])

    def is_side_file(self, name: str) -> bool:
        """The optimizer, the scheduler, the loss scaler, the random states and the arguments, accelerate's too."""
        return bool(_SIDE_FILE.fullmatch(name))

    def read(self, location: Location, param_names: Sequence[str]) -> Run:
        """All of a checkpoint. With `save_only_model`, it has no optimizer, scheduler or random states."""
        state = SavedState(location)
        weights.check_ranks_are_joined(state)
        _add_model_and_optimizer(state, param_names)
        if _SCHEDULER_FILE in state.names:  # DeepSpeed may have saved one too
            state.add_torch_file("trainer_scheduler" if _SCHEDULER in state.tree else _SCHEDULER, _SCHEDULER_FILE)
        if _SCALER_FILE in state.names:
            state.add_torch_file(_SCALER, _SCALER_FILE, is_needed=False)
        trainer_state.add_trainer_state(state)
        _add_random_states(state)
        trainer_state.add_arguments(state)
        _check_is_finished(state)
        _check_is_one_step(state)
        state.output_checks.append(_check_output_is_one_step)
        return state.run(self)

    def steps_in(self, tree: Any) -> int | None:
        """The scheduler's count, which leaves out the steps that were skipped, or else `global_step`."""
        if not trainer_state.is_trainers(tree):
            return None
        scheduled = _scheduled_steps(tree)
        return trainer_state.global_step(tree) if scheduled is None else scheduled

    def counters_at(self, tree: Any, step: int, count: int) -> Mapping[KeyPath, Any]:
        """`global_step` stays ahead of the optimizer by the steps that the loss scaler skipped."""
        counters = trainer_state.counters_after(tree, count - step)
        if zero.engines_steps(tree) is not None:
            counters.update(engine.counters_at(tree, step, count))
        return counters

    def warnings_at(self, tree: Any, step: int, count: int) -> Sequence[str]:
        """Of a scheduler that cannot be moved."""
        if schedulers.follows_a_metric(_scheduler(tree)):
            return ["like's scheduler follows a metric, and stays as it is: it has seen none of the steps since."]
        return []

    def scheduler_count(self, tree: Any, root: KeyPath, step: int, count: int) -> int | None:
        """The Trainer steps its scheduler with the optimizer, wherever that began, unless it follows a metric."""
        scheduler = branch(tree, root)
        epoch = schedulers.count_of(scheduler)
        if epoch is None or schedulers.follows_a_metric(scheduler):
            return epoch
        return epoch + count - step


def _add_model_and_optimizer(state: SavedState, param_names: Sequence[str]) -> None:
    if zero.has_engine(state.location):
        _check_has_no_adapter(state, "DeepSpeed")
        zero.add_engine(state, param_names)
        weights.add_second_copy(state)
        return
    fsdp = weights.fsdp_weights(state)
    naming = _add_fsdp(state, fsdp) if fsdp else _add_unsharded(state)
    optimizer = _OPTIMIZER_BESIDE[fsdp] if fsdp else _OPTIMIZER_FILE
    if optimizer in state.names:
        add_optimizer(state, optimizer, param_names, naming)
    elif fsdp:
        raise Unfinished(state.location, f"{optimizer} is missing")


def _check_has_no_adapter(state: SavedState, strategy: str) -> None:
    if has_adapter(state.location):
        raise BridgeError(
            f"{state.location} is a PEFT adapter that was trained with {strategy}, and that is not read whole. Open "
            f"it without whole for the adapter's weights, or open each of {strategy}'s files or folders by itself."
        )


def _add_fsdp(state: SavedState, name: str) -> Naming:
    _check_has_no_adapter(state, "FSDP")
    weights.add_weights(state, name, weights.read_weights(state, name))
    weights.add_second_copy(state)
    return Naming()


def _add_unsharded(state: SavedState) -> Naming:
    others = [name for name in state.names if has_adapter(state.location / name)]
    if others and state.first_of(*weights.PLAIN) is None and _OPTIMIZER_FILE in state.names:
        raise BridgeError(
            f"{state.location} has named adapters in {', '.join(others)}, and such a run is not read whole. Open each "
            f"of those folders and {_OPTIMIZER_FILE} by itself."
        )
    if name := state.first_of(*weights.PLAIN):
        return add_pretrained(state, name)
    if has_adapter(state.location):
        return add_adapter(state)
    steps = [name for name in state.names if name.startswith("checkpoint-")]
    if steps:
        latest = max(steps, key=lambda name: (len(name), name))
        raise BridgeError(f"{state.location} holds the steps of a run. Name one, such as {state.location / latest}.")
    raise Unfinished(state.location, f"{_lost_weights(state)} is missing")


def _lost_weights(state: SavedState) -> str:
    """The file that would have led to the weights."""
    if ADAPTER_CONFIG in state.names:
        return WEIGHT_FILES[0]
    return weights.lost_file(state.names)


def _add_random_states(state: SavedState) -> None:
    if _ONLY_RANDOM_STATE in state.names:
        add_random_states(state, _ONLY_RANDOM_STATE)
    else:  # the files are numbered only if there are several
        add_random_states(state, "rng_state_{}.pth", max(trainer_state.processes_of(state), 2))


def _check_is_finished(state: SavedState) -> None:
    """The Trainer takes the optimizer and the scheduler only if it finds both, and says nothing otherwise."""
    if OPTIMIZER in state.tree and _SCHEDULER not in state.tree:
        raise Unfinished(state.location, f"{_SCHEDULER_FILE} is missing")
    if OPTIMIZER not in state.tree and (_SCHEDULER in state.tree or RANDOM_STATES in state.tree):
        for fsdp_weights, optimizer in _OPTIMIZER_BESIDE.items():
            if optimizer in state.names:
                raise Unfinished(state.location, f"{fsdp_weights} is missing, which FSDP saves beside {optimizer}")
        raise BridgeError(
            f"{state.location} lacks {_OPTIMIZER_FILE}, so the Trainer would resume with a fresh optimizer. Copy the "
            "checkpoint again. If the file was deleted to save room, open the folder without whole for its weights."
        )
    if OPTIMIZER in state.tree and RANDOM_STATES not in state.tree:
        state.notes.append(
            f"{state.location} lacks the random states ({_ONLY_RANDOM_STATE}) that the Trainer saves with its "
            "optimizer, so a resumed run draws other random numbers."
        )


def _scheduler(tree: Any) -> Mapping[str, Any]:
    scheduler = tree.get(_SCHEDULER)
    return scheduler if isinstance(scheduler, Mapping) else {}


def _scheduled_steps(tree: Any) -> int | None:
    """The scheduler's count, if that is of steps."""
    scheduler = _scheduler(tree)
    return None if schedulers.follows_a_metric(scheduler) else schedulers.count_of(scheduler)


def _optimizers_steps(tree: Any) -> int | None:
    return zero.engines_steps(tree) or steps_taken(tree.get(OPTIMIZER))


def _mixed_steps(tree: Any) -> str:
    """What shows that the entries are of different saves, if anything does.

    The optimizer falls behind `global_step` by the steps that a loss scaler skips, and the scheduler may be with
    either. Without a scaler, both fall behind only if they were begun anew.
    """
    steps = _optimizers_steps(tree)
    scheduled = _scheduled_steps(tree)
    total = trainer_state.global_step(tree)
    if total is None or OPTIMIZER not in tree:
        return ""
    may_be_behind = _SCALER in tree or scheduled != total
    if steps is not None and (steps > total or (steps < total and not may_be_behind)):
        return f"its optimizer is at step {steps}, and its {trainer_state.STATE_FILE} at step {total}"
    if scheduled not in (None, total) and rates_differ(tree[OPTIMIZER], _scheduler(tree)):
        return f"its scheduler is at step {scheduled}, with other rates than its optimizer at step {steps or total}"
    return ""


def _check_is_one_step(state: SavedState) -> None:
    if fault := _mixed_steps(state.tree):
        raise Damaged(state.location, f"{fault}, so they are not of one save")
    steps = _optimizers_steps(state.tree)
    total = trainer_state.global_step(state.tree)
    if steps not in (None, total) and _SCALER not in state.tree:
        state.notes.append(
            f"In {state.location}, the optimizer is at step {steps}, and {trainer_state.STATE_FILE} at step {total}. "
            "The optimizer was begun anew, or else the files are not of one save."
        )


def _check_output_is_one_step(tree: Any) -> None:
    if fault := _mixed_steps(tree):
        raise BridgeError(
            f"The output would not resume rightly: {fault}. Take them from the same save, or leave {_SCHEDULER} and "
            f"{trainer_state.STATE} out of the source, so that like's move with the optimizer."
        )
