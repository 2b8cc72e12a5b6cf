"""torch.save's entry in the registry: how it is recognised, written and replaced."""

from functools import partial

from bridge.core import dtypes
from bridge.formats import pretrained, shard_index
from bridge.formats.base import Evidence, Format, Listing, Match, WeightFiles, WriteRequest
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.torch_file import NAME, SUFFIXES, archive, reader
from bridge.formats.torch_file.writer import TorchWriter
from bridge.formats.writer import Writer
from bridge.planning.sections import Framework
from bridge.storage.store import Location


def _by_magic_number(file: Location) -> Match | None:
    if archive.is_archive(file.open()):
        return Match(partial(reader.read_file, file))
    return None


def _by_suffix(listing: Listing) -> Match | WeightFiles | None:
    indexes = [name for name in listing.files if shard_index.is_index(name) and ".bin." in name]
    if indexes:
        return WeightFiles(indexes)
    names = [name for name in listing.files if name.endswith(SUFFIXES)]
    if len(names) > 1:
        return Match(partial(reader.read_ranks, listing.location, names), rank_files=names)
    return WeightFiles(names) if names else None


class TorchFile(Format):
    """One torch.save file, Hugging Face's shards of them, or a folder with one for each rank."""

    name = NAME
    title = "torch.save"
    side = Framework.TORCH
    keeps_manifest = True
    suffixes = SUFFIXES
    dtypes = dtypes.IN_TORCH
    file_probes = {Evidence.SIGNATURE: _by_magic_number}
    folder_probes = {
        Evidence.STANDARD_NAME: partial(pretrained.find_weights, pretrained.TORCH_WEIGHTS),
        Evidence.SUFFIX: _by_suffix,
    }

    def writer(self, request: WriteRequest) -> Writer:
        """One file, whatever its name."""
        return TorchWriter(request.tree, request.manifest, request.budget)

    def owns_folder(self, checkpoint: Checkpoint) -> bool:
        """Only where the weights are named by Hugging Face's convention."""
        return pretrained.has_conventional_name(checkpoint.files)
