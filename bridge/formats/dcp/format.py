"""DCP's entry in the registry: how it is recognised, written and replaced."""

import re
from functools import partial

from bridge.core import dtypes
from bridge.core.errors import BridgeError
from bridge.formats.base import Evidence, Format, Listing, Match, WriteRequest
from bridge.formats.dcp import METADATA, NAME, metadata, reader
from bridge.formats.dcp.writer import DcpWriter
from bridge.formats.folder import CheckpointFolder
from bridge.formats.manifest import Manifest
from bridge.formats.writer import Writer
from bridge.planning.sections import Framework
from bridge.storage.store import Location

_OUR_FILES = re.compile(r"\.metadata|__\d+_\d+\.distcp")


def _refuse_part(file: Location) -> None:
    if file.suffix in (".distcp", METADATA) or file.name == METADATA:
        raise BridgeError(f"{file} is one file of a DCP checkpoint. Name its folder, {file.parent}.")


def _by_file_names(listing: Listing) -> Match | None:
    has_data = any(name.endswith(".distcp") for name in listing.files)
    if has_data or metadata.files_in(listing.location):
        return Match(partial(reader.read, listing.location))
    return None


class Dcp(Format):
    """A folder of `torch.distributed.checkpoint`."""

    name = NAME
    title = "DCP"
    side = Framework.TORCH
    keeps_manifest = True
    suffixes = (".dcp",)
    dtypes = dtypes.IN_TORCH
    file_probes = {Evidence.RESERVED_NAME: _refuse_part}
    folder_probes = {Evidence.RESERVED_NAME: _by_file_names}

    def writer(self, request: WriteRequest) -> Writer:
        """A folder, whatever its name."""
        return DcpWriter(request.tree, request.manifest, request.budget)

    def claim_output(self, folder: CheckpointFolder, manifest: Manifest) -> bool:
        """Our bridge.json vouches for `.metadata`."""
        if METADATA not in manifest.files:
            return False
        folder.claim(*filter(_OUR_FILES.fullmatch, folder.location.names()))
        return True
