"""Hugging Face's conventions: `hf://` sources, and the names of the weights and of the files beside them."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from bridge.core.errors import BridgeError
from bridge.core.text import listed
from bridge.formats import shard_index
from bridge.formats.checkpoint import Folder

# The names that `from_pretrained` looks for, in its order. Each may have an index in its place.
WEIGHTS = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
COMPANIONS = (
    "*config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*piece*.model",
    "chat_template.*",
)


def is_companion(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in COMPANIONS)


class Download(NamedTuple):
    """The local copy of what a URL names, and the other files that the Hub has in that folder, if it can be asked."""

    path: Path
    listing: list[str]


class _Address(NamedTuple):
    repository: str
    revision: str | None
    path: str


def download(url: str) -> Download:
    """Fetch the weights, config and tokenizer of `hf://ORG/NAME[@REVISION][/PATH]`.

    The path is a subfolder, an index or a file.
    """
    addresses = list(_addresses(url))
    try:
        import huggingface_hub  # noqa: F401
    except ImportError as error:
        raise BridgeError(f"{url} needs huggingface_hub. Install it with: pip install huggingface_hub") from error
    for address in addresses[:-1]:
        with suppress(BridgeError):
            return _download(url, address)
    return _download(url, addresses[-1])


def _addresses(url: str) -> Iterator[_Address]:
    """What a URL may mean. A revision can have slashes in it, so where it ends is found by trying."""
    match = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:/([^@]+?))?(?:@(.+?))?/?", url)
    if not match or ".." in url.split("/"):
        raise BridgeError(f"{url} does not name a model. Write hf://ORG/NAME, or hf://ORG/NAME@REVISION/PATH.")
    repository, path, revision = match.groups()
    if path or not revision:
        yield _Address(repository, revision, path or "")
        return
    parts = revision.split("/")
    for end in range(len(parts), 0, -1):
        yield _Address(repository, "/".join(parts[:end]), "/".join(parts[end:]))


def _download(url: str, address: _Address) -> Download:
    from huggingface_hub import snapshot_download

    is_file = shard_index.is_index(address.path) or address.path.endswith(_SUFFIXES)
    subfolder, _, name = address.path.rpartition("/") if is_file else (address.path, "", "")
    prefix = glob.escape(f"{subfolder}/" if subfolder else "")

    def fetch(patterns: Sequence[str], nested: bool = False) -> Path:
        allowed = [prefix + pattern for pattern in patterns]
        try:
            root = snapshot_download(
                address.repository,
                revision=address.revision,
                allow_patterns=allowed,
                ignore_patterns=None if nested else f"{prefix}*/*",
            )
        except Exception as error:
            raise BridgeError(f"{url} cannot be downloaded. Check its name and your access: {error}") from error
        return Path(root, subfolder)

    for weights in [glob.escape(name)] if name else (*WEIGHTS, "*.safetensors"):
        patterns = (
            [weights] if name else [weights, f"{weights}.index*.json" if "*" in weights else f"{weights}.index.json"]
        )
        folder = fetch([*patterns, *COMPANIONS])
        if found := [file for pattern in patterns for file in folder.glob(pattern)]:
            for index in (file for file in found if shard_index.is_index(file.name)):
                shards = shard_index.shard_names(index)
                for shard in shards:
                    Folder(folder).locate(shard)
                fetch([glob.escape(shard) for shard in shards], nested=True)
            return Download(folder / name, _listing(address, subfolder))
    listing = _listing(address, subfolder)
    if name or not listing:
        raise BridgeError(f"{url} has no safetensors or pytorch_model.bin weights. Name a file or a subfolder.")
    others = listed([file for file in listing if file.endswith(_SUFFIXES)] or listing, 10)
    raise BridgeError(f"{url} has no weights at its top level. Add a file or a subfolder to the URL. It has {others}.")


def _listing(address: _Address, subfolder: str) -> list[str]:
    from huggingface_hub import list_repo_files

    prefix = f"{subfolder}/" if subfolder else ""
    try:
        names = list_repo_files(address.repository, revision=address.revision)
    except Exception:  # offline, where the cached copy is all that there is
        return []
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
