"""Opens the checkpoint at a path, with what the formats and the trainers know, and accounts for what else is there."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from bridge.core.errors import BridgeError, NotACheckpoint, StoreFailure, Unfinished, if_readable, parsing
from bridge.core.extents import Extent
from bridge.core.prefetch import prefetch_on_demand
from bridge.core.remedies import opening_with
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.core.tree import flatten
from bridge.core.values import Refused
from bridge.formats import (
    detect,
    flax_msgpack,
    hub,
    npz,
    orbax,
    pretrained,
    registry,
    shard_index,
    side_files,
    torch_file,
)
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.claim import check_is_finished, leftover_files
from bridge.formats.pickles.opaque import carried
from bridge.pipeline.reading import AS_STORED, Reading
from bridge.storage.locate import is_url, local_path, locate
from bridge.storage.remote import unchanged
from bridge.storage.store import Location
from bridge.storage.urls import redacted
from bridge.trainers.base import Run
from bridge.trainers.peft.merge import merged, open_adapter
from bridge.trainers.quantized.dequantize import dequantized
from bridge.trainers.registry import trainer_of, trainers

_SEARCH_DEPTH = 2  # how far below a folder that is no checkpoint to look for one to suggest
_MOST_TRIED = 3  # of those
_MOST_PROBED = 20  # of its files


def open_checkpoint(source: str | os.PathLike[str] | Location, reading: Reading = AS_STORED) -> Checkpoint:
    """Read a checkpoint's metadata, and name in its notes whatever else in its folder may hold state."""
    location, others = _found(source, whole=reading.whole)
    with unchanged(location):
        return _opened(location, source, others, reading)


def _opened(location: Location, source: object, others: Sequence[str], reading: Reading) -> Checkpoint:
    with parsing(location):
        check_is_finished(location)
    checkpoint = read_run(location, reading) or read_checkpoint(location)
    if reading.whole and not isinstance(checkpoint, Run):
        checkpoint = replace(checkpoint, tree=carried(checkpoint.tree))
    adapter = None if reading.adapter is None else _open_adapter(reading.adapter, checkpoint)
    checkpoint = _accounted(checkpoint, source, others, beside=adapter)

    if reading.dequantize:
        with parsing(location):
            checkpoint = dequantized(checkpoint)
    elif location.is_folder():
        checkpoint = replace(checkpoint, notes=(*checkpoint.notes, *side_files.quantization_warning(location)))
    if adapter:
        with parsing(adapter.location):
            checkpoint = merged(checkpoint, adapter)
    return checkpoint


def anchored(source: str | os.PathLike[str]) -> str:
    """A spelling of `source` that means the same after the working directory has changed."""
    return os.fspath(source) if is_url(source) else str(local_path(source).absolute())


def _open_adapter(source: str | os.PathLike[str], base: Checkpoint) -> Checkpoint:
    location, others = _found(source, pretrained.ADAPTERS)
    with unchanged(location), parsing(location):
        adapter = open_adapter(location)
    return _accounted(adapter, source, others, beside=base) if location.is_folder() else adapter


def read_run(location: Location, reading: Reading) -> Run | None:
    """All that a trainer saved at `location`, if `reading` asks for that, or if nothing less has any sense."""
    with parsing(location):
        if not (reading.whole or location.is_folder()):
            return None
        trainer = trainer_of(location)
        if trainer and (reading.whole or trainer.opens_whole(location)):
            return trainer.read(location, reading.param_names)
    return None


def is_part_of_run(checkpoint: Checkpoint) -> bool:
    """Whether a trainer saved it, and it was not opened whole."""
    with parsing(checkpoint.location):
        return not isinstance(checkpoint, Run) and trainer_of(checkpoint.location) is not None


def read_checkpoint(location: Location) -> Checkpoint:
    """The checkpoint at `location` as its format has it, with no account of what lies beside it."""
    with parsing(location):
        checkpoint = _read_folder(location) if location.is_folder() else detect.read_file(location)
        if location.store.is_remote:
            prefetch_on_demand(_scalar_extents(checkpoint))
        for trainer in trainers():
            checkpoint = trainer.amend(checkpoint)
        return checkpoint


def _scalar_extents(checkpoint: Checkpoint) -> Iterator[Extent]:
    """Planning may read every parameter's step, and each lies between two large tensors."""
    for tensor in checkpoint.stored.values():
        if tensor.box.size == 1:
            with if_readable():
                yield from tensor.extents(tensor.box)


def _found(
    source: str | os.PathLike[str] | Location, weights: Sequence[str] = pretrained.WEIGHTS, whole: bool = False
) -> hub.Found:
    """Where a source is and, if that is on the Hub, the other files that it has there."""
    if hub.is_on_hub(source):
        return hub.find(source, weights, whole)
    return hub.Found(locate(source))


def _is_saved_beside_weights(name: str) -> bool:
    return any(trainer.is_side_file(name) for trainer in trainers())


def _accounted(
    checkpoint: Checkpoint, source: object, others: Sequence[str], beside: Checkpoint | None = None
) -> Checkpoint:
    """`checkpoint`, with what was left of its folder. The files of one that is read `beside` it are not left."""
    location = checkpoint.location
    is_run = isinstance(checkpoint, Run)
    with parsing(location):
        if not location.is_folder():
            return replace(checkpoint, notes=(*checkpoint.notes, *_file_warnings(location)))
        left = side_files.names_in(location, checkpoint.files | _files_in(location, beside) | leftover_files(location))
    left += _named_as_state(others)

    notes = []
    if left and not is_run:
        _check_has_weights(checkpoint, left)
    if left:
        warning = side_files.warning(source, left)
        if is_part_of_run(checkpoint):
            warning += f" {whole_remedy()}"
        notes.append(warning)
    elif not is_run and _is_side_file(checkpoint):
        shown = redacted(str(source))
        notes.append(f"{shown} has no weights. All that is read is {listed(sorted(checkpoint.files))}.")
    return replace(checkpoint, left=tuple(left), notes=(*notes, *checkpoint.notes))


def _files_in(folder: Location, other: Checkpoint | None) -> set[str]:
    """The files of `other` that lie in `folder`, by their names there."""
    if other is None or other.location.store != folder.store:
        return set()
    paths = [(other.folder / name).path for name in other.files]
    return {str(path.relative_to(folder.path)) for path in paths if path.is_relative_to(folder.path)}


def whole_remedy() -> str:
    """The sentence that says how to read all of a trainer's folder."""
    return f"To read all that the trainer saved, {opening_with('whole')}."


def _read_folder(folder: Location) -> Checkpoint:
    match = detect.match_folder(folder)
    if match is None:
        raise _no_checkpoint_in(folder)
    for trainer in trainers():
        trainer.check_rank_files(folder, match.rank_files)
    return replace(match.read(), location=folder)


def _file_warnings(file: Location) -> list[str]:
    """The user named this file, so its neighbours are no concern of ours, unless it is only a part of a whole."""
    warnings = shard_index.lone_shard_warning(file)
    for trainer in trainers():
        warnings += trainer.file_warnings(file)
    return warnings


def _named_as_state(files: Sequence[str]) -> list[str]:
    """Those of some files on the Hub that may hold state, going by their names."""
    return side_files.fold([name for name in files if not side_files.is_harmless(posixpath.basename(name))])


def _is_side_file(checkpoint: Checkpoint) -> bool:
    """Whether it is only what some trainer saves beside the weights."""
    return all(map(_is_saved_beside_weights, checkpoint.files))


def _check_has_weights(checkpoint: Checkpoint, left: list[str]) -> None:
    """Refuse a side file, such as a scheduler's, that was all that could be read of a trainer's folder."""
    leaves = flatten(checkpoint.tree).values()
    has_data = any(isinstance(leaf, LazyTensor) and leaf.nbytes for leaf in leaves)
    if has_data and not _is_side_file(checkpoint):
        return
    has_refusals = any(isinstance(leaf, Refused) for leaf in leaves)
    if has_refusals and checkpoint.format != torch_file.NAME:
        return  # planning gives those entries' own causes
    raise BridgeError(
        f"All that can be read as a checkpoint in {checkpoint.location} is {listed(sorted(checkpoint.files))}, and "
        f"that holds no weights. The folder also has {', '.join(left)}. Name the file or the folder that you want."
    )


def _no_checkpoint_in(folder: Location) -> BridgeError:
    """The error for a folder that is no checkpoint, which suggests one inside it that does open."""
    held = folder.names()
    if not held:
        return Unfinished(folder, "it is an empty folder, and not a checkpoint")
    inside = sorted(_checkpoints_in(folder, _SEARCH_DEPTH), key=lambda name: (len(name), name.split("/")))
    if not inside:
        return NotACheckpoint(
            f"{folder} is not a checkpoint in a known format: {registry.titles()}. It holds {listed(held, 10)}."
            f"{_file_advice(folder, held)}"
        )
    contents = f"no checkpoint itself, but has {listed(inside, 10)} inside"
    if _are_steps(inside):
        contents = "the steps of a run"
    errors = []
    for name in reversed(inside[-_MOST_TRIED:]):
        try:
            open_checkpoint(folder / name)
        except StoreFailure:
            raise
        except BridgeError as error:
            errors.append(error)
        else:
            return BridgeError(f"{folder} holds {contents}. Name one of them, such as {folder / name}.")
    return BridgeError(f"{folder} holds {contents}, and the last cannot be read. {errors[0]}")


def _file_advice(folder: Location, names: list[str]) -> str:
    """A sentence that names a file in `folder` which is read only by its own name, if there is one."""
    suffixes = ("", flax_msgpack.SUFFIX, npz.SUFFIX)
    likely = [name for name in names if (folder / name).suffix.lower() in suffixes and not name.startswith(".")]
    likely.sort(key=lambda name: (len(name), name), reverse=True)
    for name in likely[:_MOST_PROBED]:
        with suppress(OSError), if_readable():
            if detect.match_file(folder / name):
                return f" Name the file itself, such as {folder / name}."
    return ""


def _are_steps(names: list[str]) -> bool:
    """Whether the names all end in a number, and differ in nothing but their numbers."""
    unnumbered = {re.sub(r"\d+", "", name) for name in names}
    return len(unnumbered) == 1 and all(re.search(r"\d$", name) for name in names)


def _checkpoints_in(folder: Location, depth: int, prefix: str = "") -> Iterator[str]:
    """The relative names of the folders, down to `depth` below this one, that look like checkpoints."""
    for name in folder.folders():
        if name.startswith(".") or orbax.TEMPORARY in name:
            continue
        try:
            match = detect.match_folder(folder / name) or trainer_of(folder / name)
        except OSError:
            continue
        if match:
            yield prefix + name
        elif depth > 1:
            yield from _checkpoints_in(folder / name, depth - 1, f"{prefix}{name}/")
