"""How an output becomes its destination, whole or not at all. Each kind of store has its own way.

Writers only fill a location. Everything that needs a file system (renames, locks, links and permissions) lies behind
the two functions here, in staging.py, overwrite.py and kept_files.py.
"""

from pathlib import Path
from typing import Protocol

from bridge.formats.writer import Footprint
from bridge.pipeline.overwrite import Replacement, plan_replacement
from bridge.pipeline.staging import Staging
from bridge.storage.local import disk_path
from bridge.storage.store import Location


class PendingOutput(Protocol):
    """An output that is being written, and that no reader of the destination sees yet. One rank holds it.

    Attributes:
        location: Where the writer is to put the output. Nothing is there at first.
        scratch: A folder that every rank sees, for files that they leave for each other. It is removed at the end.
    """

    location: Location
    scratch: Path

    def commit(self) -> None:
        """Make the finished output the destination."""

    def close(self) -> None:
        """Remove all that is left: an output that was not committed, or the one that it replaced."""


def preview_output(destination: Location, overwrite: bool, footprint: Footprint) -> Replacement:
    """What committing an output would delete. It changes nothing, and raises if the destination cannot be written."""
    return plan_replacement(disk_path(destination), overwrite, footprint)


def begin_output(destination: Location, overwrite: bool, nbytes: int, footprint: Footprint) -> PendingOutput:
    """Make room for an output of about `nbytes`. The caller must close the result."""
    return Staging(disk_path(destination), overwrite, nbytes, footprint)
