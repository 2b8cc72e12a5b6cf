"""Names what lies in a checkpoint's folder, is no part of the checkpoint, and may hold state."""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from bridge.core.errors import BridgeError, StoreFailure, if_readable
from bridge.core.remedies import opening_with
from bridge.core.text import folded
from bridge.formats import dcp, orbax, pretrained
from bridge.formats.safetensors.reader import is_safetensors
from bridge.formats.torch_file.archive import is_archive
from bridge.storage.several import read_each
from bridge.storage.store import Kind, Location
from bridge.storage.urls import redacted

_TOOL_FOLDERS = re.compile(r"\.git|\.cache|\.ipynb_checkpoints|__pycache__|(\..*)?\.statebridge(-\w{8})?")
_STATE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pkl", ".npy", ".npz", ".msgpack")
_NO_STATE = (
    *("readme*", "license*", "notice", "*.md", "*.txt", "*.pdf", "*.png", "*.jpg", "*.jinja"),
    *("*.py", "*.sh", "*.ipynb", "*.yaml", "*.yml", "*.toml"),
    *("*.log", "events.out.tfevents.*", ".git*", "._*", ".ds_store", "thumbs.db", "desktop.ini"),
)
_CHECKPOINT_MARKERS = (dcp.METADATA, orbax.TREE, orbax.STEP)
_MOST_IN_A_FOLDER = 4  # a folder with more files to name is named as a whole
_MOST_UNFOLDED = 20
_AT_ONCE = 32  # in a bucket, each look is a request


def names_in(folder: Location, used: Collection[str]) -> list[str]:
    """The files and folders in `folder` that may hold state, but for the files in `used`."""
    parents = set()
    for name in used:
        parent = posixpath.dirname(name)
        while parent and parent not in parents:
            parents.add(parent)
            parent = posixpath.dirname(parent)
    return fold(list(_with_state(folder, list(_unused(folder, "", used, parents)))))


def fold(names: list[str]) -> list[str]:
    """A long list of names, with those that differ only in a number made one."""
    if len(names) <= _MOST_UNFOLDED:
        return names
    return [name for (name,), _, _ in folded(((name,), ()) for name in names)]


def is_harmless(name: str) -> bool:
    """Whether a file's name shows it to be a config, a tokenizer, code, a log or something to read."""
    if name.endswith(_STATE_SUFFIXES):
        return name.startswith("._")
    if pretrained.is_companion(name):
        return True
    return any(fnmatchcase(name.lower(), pattern) for pattern in _NO_STATE)


def warning(where: object, left: Collection[str]) -> str:
    """The warning that these names were not read."""
    return f"{redacted(str(where))} also holds {', '.join(left)}. That may be state, and it is not read."


def quantization_warning(folder: Location) -> list[str]:
    """A warning if the folder's config alone says what the stored weights mean."""
    config = folder / "config.json"
    with if_readable(OSError):
        if b'"quantization_config"' in config.open().take():
            return [
                f"{config} has a quantization_config. The weights are read as they are stored, not dequantized. To "
                f"apply the scales of FP8 or MXFP4, {opening_with('dequantize')}."
            ]
    return []


class _Suspect(NamedTuple):
    """A file or a folder to look at, by its relative `name`. It is, or lies in, the unused entry `top`."""

    top: str
    name: str
    kind: Kind


def _unused(folder: Location, prefix: str, used: Collection[str], parents: Collection[str]) -> Iterator[_Suspect]:
    """The topmost entries that hold nothing of the checkpoint."""
    for entry, kind in folder.entries().items():
        name = prefix + entry
        if name in used:
            continue
        if name in parents:
            yield from _unused(folder / entry, f"{name}/", used, parents)
        else:
            yield _Suspect(name, name, kind)


def _with_state(folder: Location, unused: Sequence[_Suspect]) -> Iterator[str]:
    """What may hold state at or below these entries. The search of each stops once it has enough to name it whole."""
    found: dict[str, list[str]] = {suspect.top: [] for suspect in unused}
    pending = list(reversed(unused))
    while pending:
        batch: dict[str, _Suspect] = {}
        while pending and len(batch) < _AT_ONCE:
            suspect = pending.pop()
            if len(found[suspect.top]) <= _MOST_IN_A_FOLDER:
                batch[suspect.name] = suspect
        for name, (named, inside) in read_each(folder, batch, partial(_look_at, folder, batch)).items():
            found[batch[name].top] += named
            pending += reversed(inside)
    for top, names in found.items():
        if len(names) <= _MOST_IN_A_FOLDER:
            yield from sorted(names, key=lambda name: name.split("/"))
        else:
            yield f"{top}/"


def _look_at(folder: Location, suspects: Mapping[str, _Suspect], name: str) -> tuple[list[str], list[_Suspect]]:
    """How to name a suspect if it may hold state or cannot be looked into, and what to look at inside it."""
    top, _, kind = suspects[name]
    location = folder / name
    try:
        if not location.is_folder():
            named = [name] if _may_hold_state(location) else []
            return named, []
        if _TOOL_FOLDERS.fullmatch(location.name):
            return [], []
        if kind is Kind.LINK or _is_a_checkpoint(location):
            return [f"{name}/"], []
        return [], [_Suspect(top, f"{name}/{entry}", kind) for entry, kind in location.entries().items()]
    except StoreFailure:
        raise
    except (OSError, BridgeError):
        return [name], []


def _is_a_checkpoint(folder: Location) -> bool:
    return any((folder / marker).exists() for marker in _CHECKPOINT_MARKERS)


def _may_hold_state(file: Location) -> bool:
    content = file.open()
    if not content.size:
        return False
    if file.name == "adapter_config.json":  # it has the adapter's scale
        return True
    return not is_harmless(file.name) or is_archive(content) or is_safetensors(content)
