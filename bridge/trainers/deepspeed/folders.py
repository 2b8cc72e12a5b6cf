"""The names in DeepSpeed's folders. A save folder has a tag folder for each step, and a file that names the latest."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass

from bridge.core.errors import BridgeError, Damaged, Unfinished
from bridge.core.text import listed
from bridge.storage.store import Location
from bridge.trainers.run_files import RunFiles

LATEST = "latest"
LATEST_UNIVERSAL = "latest_universal"
MODEL_STATES = "mp_rank_00_model_states.pt"
UNIVERSAL = "zero"  # the folder with a folder for each parameter
PARTITION = re.compile(r"(?P<prefix>bf16_)?zero_pp_rank_\d+_?mp_rank_\d+_optim_states\.pt")

_SCRIPT = "zero_to_fp32.py"  # DeepSpeed copies it into each save folder
_STATES = re.compile(r"((bf16_)?zero_pp_rank_\d+_?)?mp_rank_\d+_(model|optim)_states\.pt")
_NOT_READ = {
    "a mixture of experts": re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_.*|expp_rank_\d+_.*"),
    "pipeline parallelism": re.compile(r"layer_\d+-.*model_states\.pt"),
    "tensor or pipeline parallelism": re.compile(r"(.*_)?mp_rank_0*[1-9]\d*_(model|optim)_states\.pt"),
    "NVMe offload": re.compile("offloaded_tensors"),
}


@dataclass(frozen=True)
class Tag:
    """The folder of one step.

    Attributes:
        files: The files of the folder that the user named, which is this one or the save folder around it.
        prefix: Its name in that folder, or "" if it is that folder.
    """

    files: RunFiles
    prefix: str = ""

    @property
    def location(self) -> Location:
        """Where it is."""
        return self.files.location / self.prefix

    def path(self, *names: str) -> str:
        """The name that `files` has for something in it."""
        return posixpath.join(self.prefix, *names)


def is_tag_folder(folder: Location) -> bool:
    """Whether it holds some of the files of one step."""
    return any(map(_STATES.fullmatch, folder.names()))


def is_save_folder(folder: Location) -> bool:
    """Whether it names its latest step as DeepSpeed does, and has something else of DeepSpeed's."""
    if (folder / LATEST_UNIVERSAL).is_file():
        return True
    if not (folder / LATEST).is_file():
        return False
    return (folder / _SCRIPT).is_file() or bool(tags_in(folder))


def tags_in(folder: Location) -> list[str]:
    """The names of the tag folders in a save folder."""
    return [name for name in folder.folders() if is_tag_folder(folder / name)]


def find_tag(files: RunFiles) -> Tag:
    """The step to read: the folder itself, or the one that it names as its latest."""
    folder = files.location
    if is_tag_folder(folder):
        return Tag(files)
    # A run that resumes from a universal checkpoint goes on to write `latest`, so that one is never the older.
    pointer = LATEST if (folder / LATEST).is_file() else LATEST_UNIVERSAL
    name = files.content(pointer).decode(errors="replace").strip()
    if name in ("", ".", "..") or re.search(r"[/\\\0\n]", name):
        raise Damaged(folder / pointer, f"it holds {name[:100]!r}, which is no name of a folder beside it")
    if not (folder / name).is_folder():
        others = tags_in(folder)
        remedy = f"Name one of the steps that are there: {listed(others)}." if others else "Copy the checkpoint again."
        raise BridgeError(f"{folder / pointer} names the step {name}, and there is no such folder. {remedy}")
    return Tag(files, name)


def rank_model_states(rank: int) -> str:
    """The name of a rank's model states at stage 3."""
    return f"zero_pp_rank_{rank}_{MODEL_STATES}"


def rank_partition(names: Iterable[str], where: Location) -> str:
    """The name of a rank's partition among `names`, with {rank} in place of its number."""
    matches = [match for match in map(PARTITION.fullmatch, names) if match]
    patterns = {re.sub(r"pp_rank_\d+", "pp_rank_{rank}", match[0]) for match in matches}
    if not patterns:
        reason = "it has none of ZeRO's *_optim_states.pt, which hold the master weights and the optimizer"
        if (where / MODEL_STATES).is_file():
            reason += f". Name its {MODEL_STATES} for the weights in their training dtype, under the key module"
        raise Unfinished(where, reason)
    if len(patterns) > 1:
        raise Damaged(where, "it has the partitions of two runs, of which one has the prefix bf16_")
    return patterns.pop()


def check_names(tag: Tag) -> None:
    """Refuse a layout that shows in the names of the files, and that is not read."""
    names = tag.location.names()
    for feature, pattern in _NOT_READ.items():
        telling = list(filter(pattern.fullmatch, names))
        if telling:
            raise not_read(tag.location, f"{feature} ({listed(telling, 2)})")


def not_read(where: Location, feature: str) -> BridgeError:
    """The error for a checkpoint that was saved with a feature whose layout is not known."""
    return BridgeError(
        f"{where} is a DeepSpeed checkpoint that was saved with {feature}, and statebridge does not read those. "
        "Gather the state with the trainer that saved it, and convert that."
    )
