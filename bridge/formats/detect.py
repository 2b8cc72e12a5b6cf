"""Tells a checkpoint's format from its content."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from bridge.core.errors import BridgeError, Damaged, Unfinished, nearest, parsing
from bridge.core.extents import File
from bridge.formats import hub, orbax, safetensors
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.dcp import reader as dcp_reader
from bridge.formats.manifest import Manifest
from bridge.formats.orbax import reader as orbax_reader
from bridge.formats.torch_file import archive
from bridge.formats.torch_file import reader as torch_reader

_ORBAX_FILES = ("_METADATA", "_CHECKPOINT_METADATA", "_sharding", "_strings.json", "commit_success.txt", "*.ocdbt")
_FILES = ("*.metadata", "*.distcp", "*.safetensors", "*.index.json", "orbax.checkpoint", Manifest.FILE, *_ORBAX_FILES)


def local_path(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path)
    if re.match(r"[A-Za-z][\w+.-]+://", text):
        raise BridgeError(f"{text} is a URL. Use a local or mounted path; a source may also be hf://ORG/NAME.")
    if not text or "\0" in text:
        raise BridgeError(f"{text!r} is not a path.")
    return Path(text).expanduser()


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Read a checkpoint's metadata."""
    path = hub.download(source) if isinstance(source, str) and source.startswith("hf://") else local_path(source)
    with parsing(path):
        if not path.exists():
            near = nearest(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
            raise BridgeError(f"{path} does not exist.{near}")
        if reader := _reader(path):
            return replace(reader(), path=path) if path.is_dir() else reader()
        if path.is_dir():
            if not any(path.iterdir()):
                raise Unfinished(path, "it is an empty folder, and not a checkpoint")
            if steps := sorted((step.name for step in path.iterdir() if _is_step(step)), key=lambda s: (len(s), s)):
                raise BridgeError(f"{path} holds the steps of a run. Name one of them, such as {path / steps[-1]}.")
        elif path.suffix in (".safetensors", *torch_reader.SUFFIXES):
            raise Damaged(path, "it does not begin as a torch.save or safetensors file does (a Git LFS pointer?)")
    raise BridgeError(f"{path} is not a checkpoint in a known format: DCP, torch.save, safetensors or Orbax.")


def _is_step(path: Path) -> bool:
    return path.is_dir() and bool(re.search(r"\d$", path.name))


def _reader(path: Path) -> Callable[[], Checkpoint] | None:
    if path.is_dir():
        return _folder_reader(path)
    if path.name.endswith(".index.json"):
        return partial(safetensors.read_shards if ".safetensors." in path.name else torch_reader.read_shards, path)
    if not path.is_file():
        return None
    if path.suffix in (".distcp", ".metadata") or path.name == ".metadata":
        raise BridgeError(f"{path} is one file of a DCP checkpoint. Name its folder, {path.parent}.")
    file = File(path)
    head = file.take(0, min(file.size, 32))
    if head.startswith(archive.ZIP_MAGIC) or archive.LEGACY_MAGIC in head:
        return partial(torch_reader.read_file, path)
    return partial(safetensors.read_file, path) if head[4:9] == b"\0\0\0\0{" else None


def _folder_reader(path: Path) -> Callable[[], Checkpoint] | None:
    files = sorted(file for file in path.iterdir() if not file.name.startswith("._"))  # macOS leaves those in copies

    def ending(*suffixes: str) -> list[Path]:
        return [file for file in files if file.name.endswith(suffixes)]

    if ending(".distcp") or dcp_reader.metadata_files(path):
        return partial(dcp_reader.read, path)
    has_items = not any(map(_is_step, files)) and any((file / orbax.TREE).is_file() for file in files)
    if ending(orbax.TREE, "manifest.ocdbt") or has_items or ".orbax-checkpoint-tmp" in path.name:
        return partial(orbax_reader.read, path)
    if indexes := ending(".safetensors.index.json"):
        if len(indexes) > 1 or path / "model.safetensors" in files:
            raise BridgeError(f"{path} holds more than one set of weights. Name the index or the file to read.")
        return partial(safetensors.read_shards, indexes[0])
    if found := ending(".safetensors"):
        return partial(safetensors.read_unindexed, path, found)
    if indexes := ending(".bin.index.json"):
        return partial(torch_reader.read_shards, indexes[0])
    found = [path / "pytorch_model.bin"] if path / "pytorch_model.bin" in files else ending(*torch_reader.SUFFIXES)
    if len(found) == 1:
        return partial(torch_reader.read_file, found[0])
    return partial(torch_reader.read_ranks, path, found) if found else None


def check_replaceable(path: Path) -> None:
    """Refuse to let overwriting delete anything but one checkpoint."""

    def belongs(entry: Path) -> bool:
        if not entry.is_dir():
            return hub.is_companion(entry.name) or any(fnmatch(entry.name, pattern) for pattern in _FILES)
        inside = (".zarray", "zarr.json", orbax.TREE, "metadata", "data.json", "metrics", "process_0", "manifest.ocdbt")
        return in_orbax and (entry.name == "d" or any((entry / name).exists() for name in inside))

    if path.is_dir() and not any(path.iterdir()):
        return
    if _reader(path) is None:
        raise BridgeError(f"{path} is not a checkpoint, so it is not overwritten. Remove it, or choose another name.")
    if path.is_dir():
        in_orbax = (path / orbax.TREE).exists() or (path / orbax.STEP).exists()
        if stranger := next((entry for entry in sorted(path.iterdir()) if not belongs(entry)), None):
            raise BridgeError(
                f"{path} also holds {stranger.name}, so it is not overwritten. Move that out, or choose another name."
            )
