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
from bridge.trainers.hugging_face import weights
from bridge.trainers.hugging_face.optimizer import ACCELERATES_FILE, FSDP_OPTIMIZER_FOLDER, Naming, add_optimizer
from bridge.trainers.hugging_face.random_states import RANDOM_STATES, add_random_states
from bridge.trainers.hugging_face.saved_state import SavedState

_RANDOM_STATE = re.compile(r"random_states_\d+\.pkl")
_FURTHER = re.compile(r"(model|pytorch_model|pytorch_model_fsdp|optimizer)_[1-9]\d*(\.bin|\.safetensors)?")
# Each of these files is an entry, under the name before its suffix.
_ENTRY_FILE = re.compile(r"(scheduler|sampler|dl_state_dict)(_\d+)?\.bin|scaler\.pt|custom_checkpoint_\d+\.pkl")
_CUSTOM = "custom_checkpoint_"
_MOST_HALVINGS = 32  # of the loss scale, beyond those that undo its growth


class Accelerate(Trainer):
    """accelerate, with one process, DDP or FSDP."""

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
        """FSDP's files have no format in common."""
        names = folder.names()
        if not set(weights.PLAIN).isdisjoint(names):
            return False
        if weights.FSDP_FOLDER in names:
            return FSDP_OPTIMIZER_FOLDER in names or any(map(_RANDOM_STATE.fullmatch, names))
        return weights.FSDP_FILE in names and ACCELERATES_FILE in names

    def read(self, location: Location, param_names: Sequence[str]) -> Run:
        """The weights, the optimizer, and an entry for each other file."""
        state = SavedState(location)
        weights.check_ranks_are_joined(state)
        _check_has_one_model(state)
        name = weights.fsdp_weights(state) or state.first_of(weights.SAFETENSORS, weights.TORCH)
        if name is None:
            raise BridgeError(
                f"{location} has no {weights.SAFETENSORS}, {weights.TORCH} or FSDP weights. If a hook saved the model "
                f"elsewhere, open that and {ACCELERATES_FILE} each by itself, and pass a dict of the two."
            )
        weights.add_weights(state, name, weights.read_weights(state, name))

        optimizer = FSDP_OPTIMIZER_FOLDER if name == weights.FSDP_FOLDER else ACCELERATES_FILE
        if optimizer in state.names:
            add_optimizer(state, optimizer, param_names, Naming())
        for file in filter(_ENTRY_FILE.fullmatch, state.names):
            key = file.partition(".")[0]
            state.add_torch_file(key, file, is_needed=not key.startswith("dl_state_dict"))
        add_random_states(state, "random_states_{}.pkl")
        _check_is_finished(state, optimizer)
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
        return {path: value + count - step for path, value in counters.items() if value in in_step}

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
    interval = number(tree.get("scaler", {}).get("growth_interval"))
    return _MOST_HALVINGS + step // interval if interval else 0


def _check_has_one_model(state: SavedState) -> None:
    further = list(filter(_FURTHER.fullmatch, state.names))
    if further:
        raise BridgeError(
            f"{state.location} has several models or optimizers ({listed(further)}), and nothing says which belong "
            "together. Such a folder is not read whole. Open each file by itself, and pass a dict of them."
        )


def _check_is_finished(state: SavedState, optimizer: str) -> None:
    """accelerate writes the weights, then the optimizer, then the scheduler, and later the random states."""
    if OPTIMIZER not in state.tree and ("scheduler" in state.tree or RANDOM_STATES not in state.tree):
        raise Unfinished(state.location, f"{optimizer} is missing")
    if RANDOM_STATES in state.tree:
        return
    if not any(key.startswith("scheduler") for key in state.tree) and _is_scheduled(state.tree[OPTIMIZER]):
        raise Unfinished(state.location, "its scheduler and its random states are missing")
    state.notes.append(f"{state.location} has no random states, which accelerate saves last. It may lack other files.")


def _is_scheduled(optimizer: Mapping[str, Any]) -> bool:
    return any("initial_lr" in group for group in optimizer["param_groups"])
