"""From a path as the user wrote it to a location. This is where a store is chosen."""

import os
import re
from pathlib import Path

from bridge.core.errors import BridgeError
from bridge.storage.local import on_disk
from bridge.storage.store import Location

_URL = re.compile(r"[A-Za-z][\w+.-]+://")


def locate(given: str | os.PathLike[str] | Location) -> Location:
    """The location that a source or a destination names."""
    if isinstance(given, Location):
        return given
    return on_disk(local_path(given))


def local_path(given: str | os.PathLike[str]) -> Path:
    """The path on this machine, with `~` expanded. A URL is refused."""
    text = os.fspath(given)
    if _URL.match(text):
        raise BridgeError(f"{text} is a URL. Use a local or mounted path; a source may also be hf://ORG/NAME.")
    if not text or "\0" in text:
        raise BridgeError(f"{text!r} is not a path.")
    return Path(text).expanduser()
