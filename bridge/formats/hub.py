"""`hf://` sources: downloads a model's weights, config and tokenizer from the Hugging Face Hub."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeGuard

from bridge.core.errors import BridgeError
from bridge.core.text import listed
from bridge.formats import pretrained, safetensors, shard_index, torch_file
from bridge.formats.folder import CheckpointFolder
from bridge.storage.local import on_disk
from bridge.storage.store import Location

_URL = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:/([^@]+?))?(?:@(.+?))?/?")
_SUFFIXES = (safetensors.SUFFIX, *torch_file.SUFFIXES)


class Download(NamedTuple):
    """The local copy of what a URL names, and all the files that the Hub has in that folder, if it can be asked."""

    location: Location
    remote_files: list[str]


class _Address(NamedTuple):
    """One reading of a URL. `file` is empty if it names a folder."""

    url: str
    repository: str
    revision: str | None
    subfolder: str
    file: str

    @property
    def prefix(self) -> str:
        """What the names of the subfolder's files begin with."""
        return f"{self.subfolder}/" if self.subfolder else ""


def is_on_hub(path: object) -> TypeGuard[str]:
    """Whether `path` names a repository on the Hugging Face Hub."""
    return isinstance(path, str) and path.startswith("hf://")


def download(
    url: str, weights: Sequence[str] = pretrained.WEIGHTS, is_wanted: Callable[[str], bool] | None = None
) -> Download:
    """Fetch the weights, config and tokenizer of `hf://ORG/NAME[@REVISION][/PATH]`.

    The path is a subfolder, an index or a file. In a folder, `weights` are the names to look for first, and
    `is_wanted` chooses further files by their names.
    """
    *guesses, last = _addresses(url)
    try:
        import huggingface_hub  # noqa: F401
    except ImportError as error:
        raise BridgeError(f"{url} needs huggingface_hub. Install it with: pip install huggingface_hub") from error
    for address in guesses:
        with suppress(BridgeError):
            return _download(address, weights, is_wanted)
    return _download(last, weights, is_wanted)


def _addresses(url: str) -> Iterator[_Address]:
    """What a URL may mean. A revision can have slashes in it, so where it ends is found by trying."""
    match = _URL.fullmatch(url)
    if not match or ".." in url.split("/"):
        raise BridgeError(f"{url} does not name a model. Write hf://ORG/NAME, or hf://ORG/NAME@REVISION/PATH.")
    repository, path, revision = match.groups()
    if path or not revision:
        yield _address(url, repository, revision, path or "")
        return
    parts = revision.split("/")
    for end in range(len(parts), 0, -1):
        yield _address(url, repository, "/".join(parts[:end]), "/".join(parts[end:]))


def _address(url: str, repository: str, revision: str | None, path: str) -> _Address:
    if shard_index.is_index(path) or path.endswith(_SUFFIXES):
        subfolder, _, file = path.rpartition("/")
        return _Address(url, repository, revision, subfolder, file)
    return _Address(url, repository, revision, path, "")


def _download(address: _Address, weights: Sequence[str], is_wanted: Callable[[str], bool] | None) -> Download:
    for patterns in _weight_patterns(address, weights):
        folder = _fetch(address, [*patterns, *pretrained.COMPANIONS])
        if not folder.is_folder():
            continue
        fetched = [name for pattern in patterns for name in folder.names(pattern)]
        for index in filter(shard_index.is_index, fetched):
            _fetch_shards(address, folder / index)
        if not fetched:
            continue
        remote_files = _remote_files(address)
        further = list(filter(is_wanted, remote_files)) if is_wanted and not address.file else []
        if further:
            _fetch(address, [glob.escape(name) for name in further])
        return Download(folder / address.file, remote_files)
    raise _no_weights(address)


def _weight_patterns(address: _Address, names: Sequence[str]) -> list[list[str]]:
    """The globs of each set of weights to try, in turn."""
    if address.file:
        return [[glob.escape(address.file)]]
    standard = [[weights, f"{weights}.index.json"] for weights in names]
    return [*standard, ["*.safetensors", "*.safetensors.index*.json"]]


def _fetch_shards(address: _Address, index: Location) -> None:
    shards = shard_index.shard_names(index)
    folder = CheckpointFolder(index.parent)
    for shard in shards:
        folder.locate(shard)  # refuses a name that leads out of the folder
    _fetch(address, [glob.escape(shard) for shard in shards], nested=True)


def _fetch(address: _Address, patterns: Sequence[str], nested: bool = False) -> Location:
    """Download the subfolder's files that fit `patterns`, and return where its local copy is."""
    from huggingface_hub import snapshot_download

    prefix = glob.escape(address.prefix)
    try:
        root = snapshot_download(
            address.repository,
            revision=address.revision,
            allow_patterns=[prefix + pattern for pattern in patterns],
            ignore_patterns=None if nested else f"{prefix}*/*",
        )
    except Exception as error:
        raise BridgeError(f"{address.url} cannot be downloaded. Check its name and your access: {error}") from error
    return on_disk(root) / address.subfolder


def _remote_files(address: _Address) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        names = list_repo_files(address.repository, revision=address.revision)
    except Exception:  # offline, where the cached copy is all that there is
        return []
    return [name.removeprefix(address.prefix) for name in names if name.startswith(address.prefix)]


def _no_weights(address: _Address) -> BridgeError:
    url = address.url
    files = _remote_files(address)
    if address.file or not files:
        return BridgeError(f"{url} has no safetensors or pytorch_model.bin weights. Name a file or a subfolder.")
    weights = [file for file in files if file.endswith(_SUFFIXES)]
    others = listed(weights or files, 10)
    return BridgeError(f"{url} has no weights at its top level. Add a file or a subfolder to the URL. It has {others}.")
