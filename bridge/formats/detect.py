"""Finds the checkpoint at a path, tells its format from its content, and accounts for what else is there."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from bridge.core.errors import BridgeError, Damaged, NotACheckpoint, Unfinished, nearest, parsing
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.core.tree import flatten
from bridge.core.values import Refused
from bridge.formats import hub, orbax, safetensors, safetensors_ranks, shard_index, side_files
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.dcp import reader as dcp_reader
from bridge.formats.orbax import aggregate, stores
from bridge.formats.orbax import reader as orbax_reader
from bridge.formats.torch_file import archive, deepspeed
from bridge.formats.torch_file import reader as torch_reader
from bridge.storage.byte_sources import File

Reader = Callable[[], Checkpoint]
_NUMBERED_SHARD = re.compile(r"-\d+-of-(?!0*1\.)\d+\.")
_DEFAULT_SHARD = re.compile(r"(model|diffusion_pytorch_model)-\d+-of-(?!0*1\.)\d+\.safetensors")
_SIDE_FILE = re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states|training_args)(_\d+)?\.\w+")
_SEARCH_DEPTH = 2  # how far below a folder that is no checkpoint to look for one to suggest


def local_path(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path)
    if re.match(r"[A-Za-z][\w+.-]+://", text):
        raise BridgeError(f"{text} is a URL. Use a local or mounted path; a source may also be hf://ORG/NAME.")
    if not text or "\0" in text:
        raise BridgeError(f"{text!r} is not a path.")
    return Path(text).expanduser()


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Read a checkpoint's metadata, and name in its notes whatever else in its folder may hold state."""
    listing: list[str] = []
    if isinstance(source, str) and source.startswith("hf://"):
        path, listing = hub.download(source)
    else:
        path = local_path(source)
    checkpoint = read(path)
    with parsing(path):
        if not path.is_dir():
            return replace(checkpoint, notes=(*checkpoint.notes, *_shard_warning(path), *deepspeed.warning(path)))
        left = side_files.names_in(path, checkpoint.files)
    checkpoint = replace(checkpoint, notes=(*checkpoint.notes, *side_files.quantization_warning(path)))
    remote = [name for name in listing if not (path / name).exists() and not side_files.is_harmless(Path(name).name)]
    if not (left := left + side_files.fold(remote)):
        if _is_side_file(checkpoint):
            note = f"{source} has no weights. All that is read is {listed(sorted(checkpoint.files))}."
            return replace(checkpoint, notes=(note, *checkpoint.notes))
        return checkpoint
    _check_substance(checkpoint, left)
    return replace(checkpoint, left=tuple(left), notes=(side_files.warning(source, left), *checkpoint.notes))


def read(path: Path) -> Checkpoint:
    """The checkpoint at `path`, with no account of what lies beside it."""
    with parsing(path):
        if not path.exists():
            near = nearest(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
            raise BridgeError(f"{path} does not exist.{near}")
        if reader := reader_for(path):
            return replace(reader(), path=path) if path.is_dir() else reader()
        if path.is_dir():
            raise _no_checkpoint_in(path)
        if path.suffix in (".safetensors", *torch_reader.SUFFIXES):
            raise _unknown_start(path)
        if path.is_file() and aggregate.is_aggregate(File(path)):
            raise BridgeError(
                f"{path} is a msgpack file. If an early Orbax wrote it, name its folder. If flax.training.checkpoints "
                "did, load it with flax.serialization.msgpack_restore, and pass that tree as the source."
            )
    raise NotACheckpoint(f"{path} is not a checkpoint in a known format: DCP, torch.save, safetensors or Orbax.")


def _is_side_file(checkpoint: Checkpoint) -> bool:
    """Whether it is only a file that the Hugging Face Trainer or accelerate saves beside the weights."""
    return all(map(_SIDE_FILE.fullmatch, checkpoint.files))


def _check_substance(checkpoint: Checkpoint, left: list[str]) -> None:
    """Refuse a side file, such as a scheduler's, that was all that could be read of a trainer's folder."""
    leaves = flatten(checkpoint.tree).values()
    if any(isinstance(leaf, LazyTensor) and leaf.nbytes for leaf in leaves) and not _is_side_file(checkpoint):
        return
    if any(isinstance(leaf, Refused) for leaf in leaves) and checkpoint.format != "torch":
        return  # planning gives those entries' own causes
    raise BridgeError(
        f"All that can be read as a checkpoint in {checkpoint.path} is {listed(sorted(checkpoint.files))}, and that "
        f"holds no weights. The folder also has {', '.join(left)}. Name the file or the folder that you want."
    )


def _shard_warning(file: Path) -> list[str]:
    """The user named this file, so its neighbours are no concern of ours, unless it is only a part of a whole."""
    if shard_index.is_index(file.name):
        return []
    for index in filter(shard_index.is_index, sorted(os.listdir(file.parent))):
        with suppress(BridgeError):
            names = shard_index.shard_names(file.parent / index)
            if file.name in names and len(names) > 1:
                others = listed([name for name in names if name != file.name])
                return [f"{file} is one shard, and {others} are not read. For them all, name {file.parent / index}."]
    if _NUMBERED_SHARD.search(file.name):
        return [f"{file} is named as one shard of several. The others are not read."]
    return []


def _unknown_start(file: Path) -> BridgeError:
    head = File(file).take(0, min(file.stat().st_size, 32))
    if head.startswith(b"version https://git-lfs"):
        return BridgeError(f"{file} is a Git LFS pointer, and not the file itself. Fetch it with: git lfs pull")
    if not head.strip(b"\0") or len(head) < 9:
        return Damaged(file, "it is empty, or its start was never written")
    return BridgeError(
        f"{file} does not begin as a torch.save or safetensors file does. If it is a plain pickle or another "
        "library's format, load it there and save it with torch.save. If not, it is damaged: copy it again."
    )


def _no_checkpoint_in(folder: Path) -> BridgeError:
    """The error for a folder that is no checkpoint, which suggests one inside it that does open."""
    if not any(folder.iterdir()):
        return Unfinished(folder, "it is an empty folder, and not a checkpoint")
    inside = sorted(_checkpoints_in(folder, _SEARCH_DEPTH), key=lambda path: (len(str(path)), path))
    if not inside:
        held = listed(sorted(os.listdir(folder)), 10)
        return NotACheckpoint(
            f"{folder} is not a checkpoint in a known format: DCP, torch.save, safetensors or Orbax. It holds {held}."
        )
    names = [str(path.relative_to(folder)) for path in inside]
    is_run = all(re.search(r"\d$", name) for name in names) and len({re.sub(r"\d+", "", name) for name in names}) == 1
    found = "the steps of a run" if is_run else f"no checkpoint itself, but has {listed(names, 10)} inside"
    errors = []
    for candidate in reversed(inside[-3:]):
        try:
            open_checkpoint(candidate)
            return BridgeError(f"{folder} holds {found}. Name one of them, such as {candidate}.")
        except BridgeError as error:
            errors.append(error)
    return BridgeError(f"{folder} holds {found}, and the last cannot be read. {errors[0]}")


def _checkpoints_in(folder: Path, depth: int) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.name.startswith(".") and orbax_reader.TEMPORARY not in entry.name:
            try:
                is_checkpoint = bool(_folder_reader(entry))
            except OSError:
                continue
            if is_checkpoint:
                yield entry
            elif depth > 1:
                yield from _checkpoints_in(entry, depth - 1)


def reader_for(path: Path) -> Reader | None:
    """What reads the checkpoint at `path`, or None if it does not look like one."""
    if path.is_dir():
        return _folder_reader(path)
    if shard_index.is_index(path.name):
        return partial(shard_index.read, path)
    if not path.is_file():
        return None
    if path.suffix in (".distcp", ".metadata") or path.name == ".metadata":
        raise BridgeError(f"{path} is one file of a DCP checkpoint. Name its folder, {path.parent}.")
    if archive.is_archive(file := File(path)):
        return partial(torch_reader.read_file, path)
    return partial(safetensors_ranks.read_file, path) if safetensors.is_safetensors(file) else None


def _folder_reader(path: Path) -> Reader | None:
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("._"))  # macOS leaves those
    names = [entry.name for entry in entries if not entry.is_dir()]
    if any(name.endswith(".distcp") for name in names) or dcp_reader.metadata_files(path):
        return partial(dcp_reader.read, path)
    if orbax_reader.is_tree(path) or stores.MANIFEST in names or orbax_reader.TEMPORARY in path.name:
        return partial(orbax_reader.read, path)

    folders = [entry for entry in entries if entry.is_dir()]
    has_items = any(map(orbax_reader.is_tree, folders))
    if has_items and orbax.STEP in names:
        return partial(orbax_reader.read, path)
    for weights in hub.WEIGHTS:
        if found := [name for name in (f"{weights}.index.json", weights) if name in names]:
            return partial(_read_one_of, path, found)
    are_steps = any(re.search(r"\d$", folder.name) for folder in folders)
    if orbax.STEP in names or (has_items and not are_steps):
        return partial(orbax_reader.read, path)
    return _unconventional_reader(path, names)


def _unconventional_reader(path: Path, names: list[str]) -> Reader | None:
    """For a folder whose weights have none of the names that `from_pretrained` looks for."""
    if ranks := list(filter(safetensors_ranks.is_rank_file, names)):
        return partial(safetensors_ranks.read_ranks, path, ranks)
    indexes = list(filter(shard_index.is_index, names))
    is_variant = all(".index.json" not in name or name.count(".") > 3 for name in indexes)
    if is_variant and (orphans := list(filter(_DEFAULT_SHARD.fullmatch, names))):
        return partial(_read_one_of, path, orphans)  # a variant does not stand in for weights that lost their index
    in_safetensors = [name for name in indexes if ".safetensors." in name]
    unnamed = [name for name in indexes if name not in in_safetensors and ".bin." not in name]
    found = in_safetensors or [name for name in unnamed if _names_weights(path / name)]
    found = found or [name for name in names if name.endswith(".safetensors")]
    found = found or [name for name in indexes if ".bin." in name]
    if found:
        return partial(_read_one_of, path, found)
    files = [path / name for name in names if name.endswith(torch_reader.SUFFIXES)]
    if len(files) > 1:
        return partial(torch_reader.read_ranks, path, files)
    return partial(_read_one_of, path, [files[0].name]) if files else None


def _names_weights(index: Path) -> bool:
    with suppress(BridgeError):
        return all(name.endswith((".safetensors", *torch_reader.SUFFIXES)) for name in shard_index.shard_names(index))
    return False


def _read_one_of(folder: Path, names: list[str]) -> Checkpoint:
    """The weights in `folder`, if these indexes and files are only one set of them."""
    if shard_index.is_index(names[0]):
        shards = shard_index.shard_names(folder / names[0])
        names = [name for name in names if name not in shards]
        if len(names) == 2 and not any((folder / shard).exists() for shard in shards):
            return read(folder / names[1])  # saving again, whole, removes the shards and leaves their index
    elif any(map(_NUMBERED_SHARD.search, names)):
        raise Unfinished(folder, f"it holds numbered shards, and no {safetensors.INDEX}")
    if len(names) > 1:
        held = ", ".join(side_files.fold(names))
        raise BridgeError(f"{folder} holds more than one set of weights: {held}. Name one of them.")
    return read(folder / names[0])
