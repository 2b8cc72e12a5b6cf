"""Which of the paths that a job's glob matches are its sources."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from bridge.cli.batch import fingerprints
from bridge.core.errors import BridgeError, NotACheckpoint
from bridge.pipeline.checkpoints import read_checkpoint
from bridge.pipeline.staging import MARK
from bridge.storage.local import on_disk
from bridge.storage.locate import local_path

PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
# What trainers and download tools call a save until it is complete, or while they delete it.
_TEMPORARY = re.compile(r"\.orbax-checkpoint-tmp|^tmp[-_].*\d$|[._-](tmp|temp|partial|incomplete|deleting)$")


def matches(pattern: str, base: Path) -> list[str]:
    """What a glob matches, with numbers in their order."""
    found = [str(base / match) for match in glob.glob(os.path.expanduser(pattern), root_dir=base, recursive=True)]
    found = [match for match in found if MARK not in match]
    return sorted(found, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))


def why_not_a_source(match: str, others: Sequence[str], needs_step: bool) -> str | None:
    """Why a match is only something that lies among a trainer's steps. None if it is to be converted."""
    path = Path(match)
    if _TEMPORARY.search(path.name):
        return "it is a temporary copy"
    if re.search(r"[0-9]", path.name) or len(others) < 2:
        return None
    if needs_step and path.is_symlink():
        return "it is a link, and has no step in its name"
    if needs_step and any(re.search(r"[0-9]", Path(other).name) for other in others):
        return "it has no step in its name"
    return None if _may_be_a_checkpoint(path) else "it is not a checkpoint"


def _may_be_a_checkpoint(path: Path) -> bool:
    if path.is_dir() and not any(path.iterdir()):
        return False
    with suppress(BridgeError):
        try:
            read_checkpoint(on_disk(path))
        except NotACheckpoint:
            return False
    return True


def as_glob(template: str, base: Path) -> str:
    """A glob for every destination that a job's template can give."""
    pattern = "*".join(map(glob.escape, PLACEHOLDER.split(str(local_path(template)))[::2]))
    return os.path.normpath(os.path.join(glob.escape(str(base)), pattern))


def is_an_output(match: str, destinations: Iterable[str]) -> bool:
    """Whether a match is an export that a batch made at one of these globs, or a folder or a part of such exports."""
    parts = Path(os.path.normpath(match)).parts
    for destination in destinations:
        steps = Path(destination).parts
        shared = min(len(parts), len(steps))
        if not all(map(fnmatchcase, parts[:shared], steps[:shared])):
            continue
        if len(parts) < len(steps) and not any("*" in step for step in steps[:shared]):
            return True  # the folder that the exports go in
        exports = glob.iglob(os.path.join(glob.escape(str(Path(*parts[:shared]))), *steps[shared:]))
        if any(fingerprints.is_ours(Path(export)) for export in exports):
            return True
    return False
