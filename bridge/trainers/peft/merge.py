"""Merges a LoRA adapter into its base model's weights, and corrects that model's config."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bridge.core.errors import BridgeError, Problems
from bridge.core.remedies import opening_with
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines, listed
from bridge.formats import pretrained, safetensors
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.companions import Companions, edited, json_object, sections
from bridge.planning.clock import MODEL
from bridge.planning.scales import scales_among
from bridge.storage.store import Location
from bridge.trainers.peft.base_model import HEAD, TIE, BaseModel
from bridge.trainers.peft.config import AdapterConfig
from bridge.trainers.peft.folder import CONFIG, CONFIG_FILE, has_adapter, read_adapter
from bridge.trainers.peft.mergeable import check_mergeable
from bridge.trainers.peft.merger import Merger
from bridge.trainers.peft.trainer import Peft
from bridge.trainers.peft.updates import updates_of
from bridge.trainers.revision import companions_of, revised, weights_of
from bridge.trainers.run_files import RunFiles

_VOCABULARY = "vocab_size"


def open_adapter(location: Location) -> Checkpoint:
    """The weights and the config of the adapter that is this folder, or whose weights are this file."""
    if not location.exists():
        raise BridgeError(f"The adapter {location} does not exist.")
    folder, name = (location, None) if location.is_folder() else (location.parent, location.name)
    if not (folder / CONFIG_FILE).is_file():
        inside = [str(folder / child) for child in folder.folders() if has_adapter(folder / child)]
        remedy = f"Name one of {listed(inside)}." if inside and not name else "Name a folder that PEFT saved."
        raise BridgeError(f"{folder} has no {CONFIG_FILE}, which holds an adapter's scale. {remedy}")
    files = RunFiles(folder)
    entries = read_adapter(files, None if name == CONFIG_FILE else name)
    adapter = files.run(Peft(), safetensors.NAME, entries, layout=lambda tree: {})
    return replace(adapter, location=location)


def merged(checkpoint: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    """`checkpoint` with the `adapter`, from `open_adapter`, added to its weights as they are read."""
    config = AdapterConfig(adapter.tree[CONFIG], adapter.folder / CONFIG_FILE)
    check_mergeable(config)
    entries = weights_of(checkpoint)
    _check_not_quantised(entries, checkpoint.location)
    companions = companions_of(checkpoint)

    problems = Problems()
    outcome = f"{adapter.location} was not merged into {checkpoint.location}."
    updates = updates_of(adapter.tree[MODEL], config, problems)
    if not updates:
        problems.add(str(adapter.location), "it has no weights.")
    problems.raise_any(outcome)
    base = BaseModel(entries, json_object(companions), updates, config.values.get("task_type"))
    weights = Merger(base, updates, config, problems).weights()
    problems.raise_any(outcome)

    notes = list(adapter.notes)
    if _parts_tie(base, weights):
        weights.setdefault(HEAD, base.weights[HEAD])
        companions = _with_setting(companions, TIE, False)
        notes.append(
            f"The adapter does not treat {base.embedding} and {HEAD} as one, so they are no longer tied, and {TIE} is "
            "false in the config. That computes what the adapter does, where PEFT's merge_and_unload may not."
        )
    elif base.embedding and not base.stores(HEAD):
        weights.pop(HEAD, None)
    notes += _new_weights_notes(base, weights)
    companions, tokenizer_notes = _with_vocabulary(companions, base, weights, adapter.folder)

    changes = {base.key(name): weight for name, weight in weights.items()}
    result = revised(checkpoint, changes, companions, [*notes, *tokenizer_notes])
    return replace(result, stored=result.stored | adapter.stored, parts=(*result.parts, adapter))


def _check_not_quantised(entries: Mapping[str, Any], where: Location) -> None:
    quantised = folded_lines(scales_among(entries))
    if quantised:
        raise BridgeError(
            f"An adapter cannot be added to the quantised weights of {where}: {listed(quantised, 3)}. To apply their "
            f"scales first, {opening_with('dequantize')}."
        )


def _parts_tie(base: BaseModel, weights: Mapping[str, LazyTensor]) -> bool:
    return base.embedding is not None and weights.get(base.embedding) is not weights.get(HEAD)


def _new_weights_notes(base: BaseModel, weights: Mapping[str, LazyTensor]) -> list[str]:
    """A warning of the heads that the base's config knows nothing of."""
    new = [name for name in weights if name not in base.weights]
    resized = [name for name, weight in weights.items() if base.weights.get(name, weight).shape != weight.shape]
    names = new + [name for name in resized if not base.has_vocabulary_rows(name)]
    if not names:
        return []
    return [
        f"The adapter brings {listed(names)}, which the base lacks or has in another size. Load the result with the "
        "class and the sizes, such as num_labels, that the adapter was trained with."
    ]


def _with_vocabulary(
    companions: Companions, base: BaseModel, weights: Mapping[str, LazyTensor], adapter: Location
) -> tuple[Companions, list[str]]:
    """The config and tokenizer for the merged embeddings. If those were resized, the tokenizer is the adapter's."""
    tokenizer = tuple(file for file in pretrained.companions_in(adapter) if pretrained.is_tokenizer(file.name))
    lengths = {weight.shape[0] for name, weight in weights.items() if base.has_vocabulary_rows(name)}
    lengths.discard(base.setting(_VOCABULARY))
    if not lengths:
        own = {file.name: file for file in companions}
        other = [file.name for file in tokenizer if file.open().crc() != own.get(file.name, file).open().crc()]
        notes = [f"The base's tokenizer is kept, though the adapter has another {listed(other)}."] if other else []
        return companions, notes

    companions = _with_setting(companions, _VOCABULARY, max(lengths))
    if not tokenizer:
        return companions, [f"The adapter resizes the vocabulary to {max(lengths):,}, and has no tokenizer for that."]
    return (*(file for file in companions if not pretrained.is_tokenizer(file.name)), *tokenizer), []


def _with_setting(companions: Companions, field: str, value: object) -> Companions:
    """Set a field in the config and in that of its language model, where they have it. If neither has, add it."""

    def edit(config: dict[str, Any]) -> None:
        holders = [section for section in sections(config) if field in section]
        language = [section for section in holders if section is config or section is config.get("text_config")]
        for section in language or holders[:1] or [config]:
            section[field] = value

    return edited(companions, edit)
