"""What a folder's config says of its quantisation, and the refusal of every kind that is not FP8 or MXFP4."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bridge.core.errors import BridgeError, parsing
from bridge.core.remedies import option
from bridge.formats.companions import CONFIG, QUANTIZATION_FIELDS, QUANTIZATION_FILES, Companions, json_object, sections

FBGEMM = "fbgemm_fp8"
SUPPORTED = "Only FP8, and MXFP4 as gpt-oss stores it, can be dequantized"

_DEFAULT_BLOCKS = {"fp8": (128, 128), "mxfp8": (1, 32)}
_MODELOPT_BLOCKS = {"FP8": None, "FP8_PER_CHANNEL_PER_TOKEN": None, "FP8_PB_WO": (128, 128), "MXFP8": (1, 32)}

BlockSize = tuple[int, int]


@dataclass(frozen=True)
class Scheme:
    """How a model was quantised.

    Attributes:
        method: Its `quant_method`, or nothing if no config names one.
        blocks: The rows and columns that share a scale, for each group of layers that has such blocks.
    """

    method: str = ""
    blocks: tuple[BlockSize, ...] = ()


class _Unsupported(BridgeError):
    """Its argument says what the weights are quantised with."""


def scheme_of(companions: Companions, where: object) -> Scheme:
    """The scheme that these files describe. Raises for one whose weights cannot be restored."""
    name, settings = _settings(companions)
    if not settings:
        return Scheme()
    file = f"The {name} of {where}"
    try:
        with parsing(file):
            method = _method(settings)
            blocks = [_checked(block, file) for block in _blocks(method, settings) if block is not None]
    except _Unsupported as kind:
        raise BridgeError(
            f"{where} is quantised with {kind}. {SUPPORTED}. Dequantize it with the library that its {name} names, or "
            f"leave out {option('dequantize')} to move its tensors as they are stored."
        ) from None
    return Scheme(method, tuple(dict.fromkeys(blocks)))


def _settings(companions: Companions) -> tuple[str, Any]:
    """The name of the file that describes the quantisation, and what it says. That is empty if none does."""
    for section in sections(json_object(companions)):
        for field in QUANTIZATION_FIELDS:
            if section.get(field):
                return CONFIG, section[field]
    for name in QUANTIZATION_FILES:
        if settings := json_object(companions, name):
            return name, settings.get("quantization", settings)
    return CONFIG, {}


def _method(settings: Mapping[str, Any]) -> str:
    if "quant_algo" in settings:
        return "modelopt"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return str(settings.get("quant_method", "a method that its config does not name")).lower()


def _blocks(method: str, settings: Mapping[str, Any]) -> list[Any]:
    if method in _DEFAULT_BLOCKS:
        if settings.get("expert_dtype", "fp8") != "fp8":
            raise _Unsupported(f"{method}, with experts in {settings['expert_dtype']}")
        return [settings.get("weight_block_size", _DEFAULT_BLOCKS[method])]
    if method == "compressed-tensors":
        return _compressed_tensors_blocks(settings)
    if method == "modelopt":
        layers = (settings.get("quantized_layers") or {}).values()
        return [_modelopt_block(layer) for layer in layers or [settings]]
    if method in (FBGEMM, "mxfp4"):
        return []
    raise _Unsupported(method)


def _compressed_tensors_blocks(settings: Mapping[str, Any]) -> list[Any]:
    if settings.get("transform_config"):
        raise _Unsupported("compressed-tensors, after the rotations of its transform_config")
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _Unsupported(f"compressed-tensors, in the format {sparsity}")
    blocks = []
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights")
        if not weights:
            continue
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        if kind != "float8":
            raise _Unsupported(f"compressed-tensors, to {kind} ({group.get('format') or settings.get('format')})")
        if weights.get("strategy") == "block":
            blocks.append(_block_structure(weights.get("block_structure")))
        elif weights.get("strategy") == "group":
            blocks.append((1, weights.get("group_size")))
    return blocks


def _block_structure(value: Any) -> Any:
    """Older versions wrote it as "128x128"."""
    return [int(size) for size in value.split("x")] if isinstance(value, str) else value


def _modelopt_block(settings: Mapping[str, Any]) -> Any:
    algorithm = settings.get("quant_algo")
    if algorithm is None:  # only the cache is quantised
        return None
    if algorithm.upper() not in _MODELOPT_BLOCKS:
        raise _Unsupported(f"modelopt's {algorithm}")
    if algorithm.upper() == "FP8_PB_WO" and settings.get("group_size"):
        return (settings["group_size"],) * 2
    return _MODELOPT_BLOCKS[algorithm.upper()]


def _checked(block: Any, file: str) -> BlockSize:
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not is_pair or not all(type(size) is int and size > 0 for size in block):
        raise BridgeError(f"{file} gives {block!r} as the size of a block, and not two lengths.")
    return block[0], block[1]
