"""The folder that accelerate's `save_state` writes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.errors import BridgeError, Unfinished
from bridge.core.scalars import number
from bridge.core.text import counted, listed
from bridge.core.tree import KeyPath, branch, dotted, flatten
from bridge.optimizers.schedulers import EPOCH
from bridge.planning.clock import OPTIMIZER
from bridge.storage.store import Location
from bridge.trainers.base import Run, Trainer
from bridge.trainers.deepspeed import counters as engine
from bridge.trainers.hugging_face import weights, zero
from bridge.trainers.hugging_face.optimizer import ACCELERATES_FILE, FSDP_OPTIMIZER_FOLDER, Naming, add_optimizer
from bridge.trainers.hugging_face.random_states import RANDOM_STATES, add_random_states
from bridge.trainers.hugging_face.saved_state import SavedState

_RANDOM_STATE = re.compile(r"random_states_\d+\.pkl")
_DATA_FILE = re.compile(r"__(\d+)_\d+\.distcp")
_FURTHER = re.compile(r"(model|pytorch_model|pytorch_model_fsdp|optimizer)_[1-9]\d*(\.bin|\.safetensors)?")
# Each of these files is an entry, under the name before its suffix.
_ENTRY_FILE = re.compile(r"(scheduler|sampler|dl_state_dict)(_\d+)?\.bin|scaler\.pt|custom_checkpoint_\d+\.pkl")
_CUSTOM = "custom_checkpoint_"
_MOST_HALVINGS = 32  # of the loss scale, beyond those that undo its growth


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
        loaders = [file for file in state.names if file.startswith("dl_state_dict")]
        if loaders:
            state.output_notes.append(f"The place in the data, in {listed(loaders)}, does not move with the step.")
        return state.run(self)

    def counters_at(self, tree: Any, step: int, count: int) -> Mapping[KeyPath, Any]:
        """The user's own counters that stood at the optimizer's step, or ahead of it by steps that were skipped.

        accelerate's own `step`, among the random states, stays. It tells only how far an accumulation has got.
        """
        custom = flatten({key: entry for key, entry in tree.items() if str(key).startswith(_CUSTOM)})
        counters = {path: number(leaf) for path, leaf in custom.items() if path[-1] in ("step", "global_step")}
        in_step = range(step, step + _most_skipped(tree, step) + 1)
        moved = {path: value + count - step for path, value in counters.items() if value in in_step}
        return moved if zero.engines_steps(tree) is None else {**moved, **engine.counters_at(tree, step, count)}

    def scheduler_count(self, tree: Any, root: KeyPath, step: int, count: int) -> int | None:
        """A prepared scheduler steps once for each process, unless batches are split. Its count shows which it did."""
        epoch = number(branch(tree, root).get(EPOCH))
        if epoch is None:
            return None
        processes = len(tree.get(RANDOM_STATES, ())) or 1
        exact = [pace for pace in {1, processes} if epoch == pace * step]
        most = step + _most_skipped(tree, step)
        paces = exact or [pace for pace in {1, processes} if epoch % pace == 0 and step <= epoch // pace <= most]
        if len(paces) != 1:
            raise BridgeError(
                f"{dotted(root)} was at {epoch} when the optimizer was at step {step}, and like has the random states "
                f"of {counted(len(tree.get(RANDOM_STATES, ())), 'rank')}. That does not show whether it steps once for "
                "each process. Use a checkpoint that does, or Keep it and set it yourself."
            )
        return epoch + paces[0] * (count - step)


def _most_skipped(tree: Any, step: int) -> int:
    """How many steps a loss scaler may have skipped. accelerate does not notice when a fused optimizer skips one."""
    if (total := zero.engines_steps(tree)) is not None:
        return max(total - step, 0)
    interval = number(tree.get("scaler", {}).get("growth_interval"))
    return _MOST_HALVINGS + step // interval if interval else 0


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
        return
    if "scheduler" not in state.tree and _is_scheduled(state.tree[OPTIMIZER]):
        raise Unfinished(state.location, "its scheduler and its random states are missing")
    state.notes.append(f"{state.location} has no random states, which accelerate saves last. It may lack other files.")


def _is_scheduled(optimizer: Mapping[str, Any]) -> bool:
    return any("initial_lr" in group for group in optimizer["param_groups"])
