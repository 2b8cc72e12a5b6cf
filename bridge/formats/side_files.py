"""Names what lies in a checkpoint's folder, is no part of the checkpoint, and may hold state."""

import itertools
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from bridge.core.errors import BridgeError
from bridge.core.text import folded
from bridge.formats import dcp, hub, orbax, safetensors
from bridge.formats.torch_file import archive
from bridge.storage.byte_sources import File

_TOOL_FOLDERS = re.compile(r"\.git|\.cache|\.ipynb_checkpoints|__pycache__|\..*\.statebridge-\w{8}")
_NO_STATE = (
    *("readme*", "license*", "notice", "*.md", "*.txt", "*.pdf", "*.png", "*.jpg", "*.jinja"),
    *("*.py", "*.sh", "*.ipynb", "*.yaml", "*.yml", "*.toml"),
    *("*.log", "events.out.tfevents.*", ".git*", "._*", ".ds_store", "thumbs.db", "desktop.ini"),
)
_CHECKPOINT_MARKERS = (dcp.METADATA, orbax.TREE, orbax.STEP)
_MOST_IN_A_FOLDER = 4  # a folder with more files to name is named as a whole
_MOST_UNFOLDED = 20


def names_in(folder: Path, used: Collection[str]) -> list[str]:
    """The files and folders in `folder` that may hold state, but for the files in `used`."""
    parents = set()
    for name in used:
        while (name := os.path.dirname(name)) and name not in parents:
            parents.add(name)
    return fold(list(_left(folder, "", used, parents)))


def fold(names: list[str]) -> list[str]:
    """A long list of names, with those that differ only in a number made one."""
    if len(names) <= _MOST_UNFOLDED:
        return names
    return [name for (name,), _, _ in folded(((name,), ()) for name in names)]


def _left(folder: Path, prefix: str, used: Collection[str], parents: Collection[str]) -> Iterator[str]:
    for entry in sorted(os.listdir(folder)):
        name = prefix + entry
        if name in used:
            continue
        if name in parents:
            yield from _left(folder / entry, f"{name}/", used, parents)
            continue
        inside = list(itertools.islice(_with_state(folder / entry, name), _MOST_IN_A_FOLDER + 1))
        yield from inside if len(inside) <= _MOST_IN_A_FOLDER else [f"{name}/"]


def _with_state(path: Path, name: str) -> Iterator[str]:
    """The files at or below `path` that may hold state. What cannot be looked into is named too."""
    try:
        if not path.is_dir():
            if _may_hold_state(path):
                yield name
        elif _TOOL_FOLDERS.fullmatch(path.name):
            return
        elif path.is_symlink() or any((path / marker).exists() for marker in _CHECKPOINT_MARKERS):
            yield f"{name}/"
        else:
            for entry in sorted(os.listdir(path)):
                yield from _with_state(path / entry, f"{name}/{entry}")
    except (OSError, BridgeError):
        yield name


def _may_hold_state(path: Path) -> bool:
    if not (file := File(path)).size:
        return False
    if archive.is_archive(file) or safetensors.is_safetensors(file):
        return True
    if path.name == "adapter_config.json":  # it has the adapter's scale
        return True
    return not is_harmless(path.name)


def is_harmless(name: str) -> bool:
    """Whether a file's name shows it to be a config, a tokenizer, code, a log or something to read."""
    if name.endswith((".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pkl", ".npy", ".npz")):
        return name.startswith("._")
    return hub.is_companion(name) or any(fnmatchcase(name.lower(), pattern) for pattern in _NO_STATE)


def quantization_warning(folder: Path) -> list[str]:
    """A config is no state, unless it alone says what the stored weights mean."""
    config = folder / "config.json"
    with suppress(BridgeError, OSError):
        if b'"quantization_config"' in File(config).take():
            return [f"{config} has a quantization_config. The weights are read as they are stored, not dequantized."]
    return []


def warning(where: object, left: Collection[str]) -> str:
    return f"{where} also holds {', '.join(left)}. That may be state, and it is not read."
