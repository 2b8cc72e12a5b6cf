"""Decides what overwriting a destination deletes: the files of the old checkpoint, and nothing else."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bridge.core.errors import BridgeError
from bridge.core.remedies import option
from bridge.core.text import listed
from bridge.formats import dcp, detect, hub, orbax, safetensors, safetensors_ranks, shard_index, side_files
from bridge.formats.checkpoint import Checkpoint, Folder, Outline, files_under
from bridge.formats.manifest import Manifest
from bridge.formats.orbax import reader as orbax_reader
from bridge.formats.orbax import zarr
from bridge.storage.byte_sources import File

_ELSEWHERE = "Remove it, or choose another name."
_STEP_FILES = (orbax.STEP, orbax.COMMITTED, Manifest.FILE)
_OUR_DCP = re.compile(r"\.metadata|__\d+_\d+\.distcp")
_OUR_SHARDS = re.compile(r"model\.safetensors\.index\.json|model-\d{5}-of-\d{5}\.safetensors")


@dataclass(frozen=True)
class Replacement:
    """What becomes of an existing destination.

    Attributes:
        path: The destination.
        deleted: The old checkpoint's files, relative to `path`. If `path` is a file, that is just "".
        notes: Warnings of what stays, and of what will be different.
    """

    path: Path
    deleted: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()

    @property
    def deleted_paths(self) -> tuple[str, ...]:
        return tuple(str(self.path / name) for name in sorted(self.deleted))

    def kept(self, root: Path) -> Iterator[str]:
        """What stays of the old folder, which is now at `root`: each file, link and folder, parents first."""
        emptied = {str(parent) for name in self.deleted for parent in Path(name).parents}

        def visit(prefix: str) -> Iterator[str]:
            for entry in sorted(os.listdir(root / prefix)):
                name = prefix + entry
                if (root / name).is_dir() and not (root / name).is_symlink():
                    inside = list(visit(f"{name}/"))
                    if inside or name not in emptied:
                        yield from (name, *inside)
                elif name not in self.deleted and name not in emptied:
                    yield name

        return visit("") if root.is_dir() else iter(())


def plan_replacement(destination: Path, overwrite: bool, outline: Outline) -> Replacement:
    """What writing an output with this outline would delete.

    Raises:
        BridgeError: If `destination` exists, and either `overwrite` is false or it is not exactly one checkpoint.
    """
    if not destination.exists():
        return Replacement(destination)
    deleted = _old_files(destination, outline, overwrite)
    replacement = _with_companions(destination, deleted, outline)
    kept = list(replacement.kept(destination))
    if kept and not outline.is_folder:
        raise BridgeError(
            f"{destination} is a folder that also holds {listed(kept)}, so it is not overwritten with a file. "
            "Choose another name."
        )
    if mounts := [name for name in kept if os.path.ismount(destination / name)]:
        raise BridgeError(f"{destination} has a file system mounted at {mounts[0]}, so it is not overwritten.")
    if not overwrite:
        raise BridgeError(f"{destination} exists. Choose another name, or pass {option('overwrite', True)}.")
    return replace(replacement, notes=(*replacement.notes, *_warnings(replacement, outline)))


def _warnings(replacement: Replacement, outline: Outline) -> Iterator[str]:
    """How the programs that read the old checkpoint could go wrong with the new one."""
    path, deleted = replacement.path, replacement.deleted
    if outline.items or not path.is_dir() or not deleted:
        return
    if stale := side_files.names_in(path, deleted):
        yield f"{path} also holds {', '.join(stale)}. That stays as it is, and may not fit the new checkpoint."
    if orbax.STEP in deleted and not orbax_reader.is_tree(path):
        yield (
            f"{path} is a CheckpointManager's step, and what replaces it is not. For the manager to go on restoring "
            "it, name the item's folder inside it."
        )
    for name in sorted(name for name in deleted if name.startswith(("diffusion_pytorch_model.", "adapter_model."))):
        yield f"The new weights in {path} are not called {name}, so diffusers or PEFT will not find them."


def _old_files(destination: Path, outline: Outline, overwrite: bool) -> set[str]:
    """Without `overwrite`, a refusal says only that the destination exists: to overwrite it would be no remedy."""
    try:
        if not destination.is_dir():
            return _file(destination)
        if outline.items and _is_step(destination):
            return _step_files(destination, outline.items)
        return _folder_files(destination)
    except BridgeError as error:
        outcome = "is not overwritten" if overwrite else "exists, and is nothing that statebridge overwrites"
        raise BridgeError(f"{destination} {outcome}: {error}") from error


def _file(path: Path) -> set[str]:
    if shard_index.is_index(path.name) or detect.reader_for(path) is None:
        raise BridgeError(f"it is not a checkpoint. {_ELSEWHERE}")
    for index in filter(shard_index.is_index, os.listdir(path.parent)):
        shards = []
        with suppress(BridgeError):
            shards = shard_index.shard_names(path.parent / index)
        if path.name in shards and len(shards) > 1:
            raise BridgeError(f"it is only one shard of {index}. Name its folder, or choose another name.")
    return {""}


def _folder_files(path: Path) -> set[str]:
    if not any(path.iterdir()):
        return set()
    try:
        old = detect.read(path)
    except BridgeError as error:
        if ours := _files_of_our_output(path) or _files_of_our_step(path):
            return ours
        raise BridgeError(f"it is not exactly one checkpoint. {_ELSEWHERE} Reading it gives: {error}") from error
    if len(old.items) > 1:
        raise BridgeError(
            f"it holds several checkpoints or items ({listed(old.items)}). Name the one to replace, or write a step "
            f"with {option('step')} and {option('item')}."
        )
    if not _is_the_folder(old):
        if ours := _files_of_our_output(path):
            return ours
        tops = sorted({name.partition("/")[0] for name in old.files})
        raise BridgeError(
            f"it is not a checkpoint itself, but a folder that holds {listed(tops)}. Name what is to be replaced, or "
            "choose another name."
        )
    return set(old.files)


def _is_the_folder(old: Checkpoint) -> bool:
    """Whether the folder's metadata or its format's convention makes these files its checkpoint."""
    if old.format == "orbax":
        return not old.items or orbax.STEP in old.files
    conventional = (*hub.WEIGHTS, "adapter_model.safetensors", "adapter_model.bin")
    return old.format == "dcp" or any(
        name in conventional or shard_index.is_index(name) or safetensors_ranks.is_rank_file(name) for name in old.files
    )


def _is_step(path: Path) -> bool:
    if orbax_reader.is_tree(path):
        return False
    return (path / orbax.STEP).is_file() or any(orbax_reader.is_tree(item) for item in path.glob("*/"))


def _step_files(step: Path, items: tuple[str, ...]) -> set[str]:
    """The step's own metadata, and the items that are written again. Its other items stay."""
    files = {name for name in _STEP_FILES if (step / name).is_file()}
    for item in items:
        if (step / item).exists():
            files |= {f"{item}/{name}" for name in _item_files(step, item)}
    return files


def _item_files(step: Path, item: str) -> set[str]:
    with suppress(BridgeError):
        if files := orbax_reader.read_item(Folder(step), item).files:
            return set(files)
    if (ours := _files_of_our_output(step / item)) or not any(files_under(step / item)):
        return ours
    raise BridgeError(f"its item {item} is not a pytree or JSON that can be read. {_ELSEWHERE}")


def _files_of_our_step(step: Path) -> set[str]:
    """For a step whose only item is a damaged output of ours."""
    items = [path.name for path in step.glob("*/")]
    if (step / orbax.STEP).is_file() and len(items) == 1 and _files_of_our_output(step / items[0]):
        return _step_files(step, (items[0],))
    return set()


def _files_of_our_output(path: Path) -> set[str]:
    """The files that a bridge.json stands for, where the format's own metadata is lost or no longer fits it."""
    folder = Folder(path)
    try:
        manifest = Manifest.parse(folder[Manifest.FILE].take(), path)
    except BridgeError:
        return set()
    if orbax.TREE in manifest.files:
        folder.claim(*manifest.files, orbax.STEP, orbax.COMMITTED)
        for name in manifest.checksums:
            folder.claim_under(name, zarr.FILES)
    elif "items" not in manifest.notes:
        pattern = _OUR_DCP if dcp.METADATA in manifest.files else _OUR_SHARDS
        folder.claim(*filter(pattern.fullmatch, os.listdir(path)))
    else:
        return set()
    return set(folder.used)


def _with_companions(destination: Path, deleted: set[str], outline: Outline) -> Replacement:
    """A config or a tokenizer gives way to `like`'s only if we copied it there ourselves, and it is unchanged."""
    copied: dict[str, int] = {}
    if outline.companions and Manifest.FILE in deleted:
        with suppress(BridgeError):
            manifest = Manifest.parse(File(destination / Manifest.FILE).take(), destination)
            copied = manifest.notes.get(safetensors.COPIED, {})
    notes = []
    for new in outline.companions:
        if not (old := destination / new.name).is_file() or (crc := File(old).crc()) == File(new).crc():
            continue
        if copied.get(new.name) == crc:
            deleted = deleted | {new.name}
        else:
            notes.append(f"{old} stays as it is, and differs from {new}. Copy that over it if it should not.")
    return Replacement(destination, frozenset(deleted), tuple(notes))


def check_source_is_safe(source: Checkpoint, destination: Path) -> None:
    """Raise if a file of the source lies at or in `destination`, or is reached through a link that does."""
    if not destination.exists():
        return
    for name in (*source.files, *source.left):
        if any(hop.is_relative_to(destination) for hop in _hops(source.folder / name)):
            raise BridgeError(
                f"The destination {destination} holds the source's {name}, through a link. Choose another name."
            )


def _hops(path: Path) -> Iterator[Path]:
    """Each place that the system goes through to open `path`."""
    seen = set()
    while (path := Path(os.path.realpath(path.parent), path.name)) not in seen:
        seen.add(path)
        yield path
        if not path.is_symlink():
            return
        path = path.parent / os.readlink(path)
