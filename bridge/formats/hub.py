"""Hugging Face's conventions: `hf://` sources, shard indexes, and the files beside the weights."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from bridge.core.errors import BridgeError, Damaged, parsing
from bridge.core.extents import Extent
from bridge.formats.checkpoint import Folder, read_json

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


def download(url: str) -> Path:
    """The local copy of `hf://ORG/NAME` or `hf://ORG/NAME@REVISION`: its weights, config and tokenizer."""
    match = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:@(.+?))?/?", url)
    if not match:
        raise BridgeError(f"{url} does not name a model. Write hf://ORG/NAME, or hf://ORG/NAME@REVISION.")
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise BridgeError(f"{url} needs huggingface_hub. Install it with: pip install huggingface_hub") from error

    for weights in ("model*.safetensors", "*.safetensors", "pytorch_model*.bin"):
        wanted = [weights, f"{weights}.index.json", *COMPANIONS]
        try:
            folder = Path(snapshot_download(match[1], revision=match[2], allow_patterns=wanted, ignore_patterns="*/*"))
        except Exception as error:
            raise BridgeError(f"{url} cannot be downloaded. Check its name and your access: {error}") from error
        if any(folder.glob(weights)):
            return folder
    raise BridgeError(f"{url} has no safetensors or pytorch_model.bin weights at its top level.")


def read_index(folder: Folder, index: str, read: Callable[[Extent], Mapping[str, Any]]) -> dict[str, Any]:
    """The entries of every shard that an index names, once it is certain that each is there exactly once."""
    entries: dict[str, Any] = {}
    with parsing(folder.path / index):
        weight_map = read_json(folder[index])["weight_map"]
        shards = {name: read(folder[name]) for name in dict.fromkeys(weight_map.values())}
        for key, name in weight_map.items():
            if key not in shards[name]:
                raise Damaged(folder.path, f"{index} puts {key} in {name}, which lacks it")
        for name, shard in shards.items():
            if twice := entries.keys() & shard.keys():
                raise Damaged(folder.path, f"{min(twice)} is in {name} and in another shard")
            entries |= shard
    return entries
