"""Tells whether an output was made from the same source and options."""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bridge.core.errors import BridgeError
from bridge.formats.checkpoint import Folder
from bridge.formats.detect import open_checkpoint
from bridge.formats.manifest import Manifest
from bridge.jobs.converting import Conversion
from bridge.mapping.rules import as_data

NOTE = "batch"


def files(path: Any) -> list[tuple[str, int, int]]:
    """The name, size and time of every file of a checkpoint."""
    if path is None or str(path).startswith("hf://"):
        return [] if path is None else files(open_checkpoint(path).path)
    found = []
    for file in sorted([Path(path), *Path(path).rglob("*")]):
        with suppress(FileNotFoundError):
            if not file.is_dir():
                stat = file.stat()
                found.append((os.path.relpath(file, path), stat.st_size, stat.st_mtime_ns))
    return found


def stamp_of(job: Conversion) -> str:
    options = replace(job.options, rules=as_data(job.options.rules))
    facts = files(job.source), files(job.like), options, job.to, job.step, job.item
    return hashlib.sha256(repr(facts).encode(errors="backslashreplace")).hexdigest()


def stamp_at(destination: Path) -> str | None:
    """The stamp of a batch's output. It is empty for one that is damaged, and None if no batch made it."""
    with suppress(BridgeError):
        return open_checkpoint(destination).manifest.notes.get(NOTE)
    for folder in (destination, *destination.glob("*/")):
        with suppress(BridgeError):
            if NOTE in Manifest.parse(Folder(folder)[Manifest.FILE].take(), folder).notes:
                return ""
    return None
