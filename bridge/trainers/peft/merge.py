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
from bridge.trainers.hugging_face.architecture import Unknown
from bridge.trainers.peft.base_model import TIE, BaseModel
from bridge.trainers.peft.config import AdapterConfig
from bridge.trainers.peft.coverage import coverage_notes
from bridge.trainers.peft.folder import CONFIG, CONFIG_FILE, has_adapter, read_adapter
from bridge.trainers.peft.loaded_names import loaded_names
from bridge.trainers.peft.mergeable import check_mergeable
from bridge.trainers.peft.merger import Merger
from bridge.trainers.peft.trainer import Peft
from bridge.trainers.peft.updates import TASK_HEADS, Update, updates_of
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
    base, doubt = _base_for(updates, config, entries, json_object(companions))
    weights = Merger(base, updates, config, problems).weights()
    problems.raise_any(outcome + doubt)

    notes = [*adapter.notes, *coverage_notes(updates, config, base)]
    for names in base.ties:
        if len({weights.get(name) for name in names}) == 1:
            weights = {name: weight for name, weight in weights.items() if name not in names or base.stores(name)}
            continue
        weights |= {name: base.weights[name] for name in names if name not in weights}
        notes.append(_parted_note(names, base))
        if base.embedding in names:
            companions = _with_setting(companions, TIE, False)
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


def _base_for(
    updates: Mapping[str, Update], config: AdapterConfig, entries: Mapping[str, Any], base_config: dict[str, Any]
) -> tuple[BaseModel, str]:
    """The base, and a sentence for an error if transformers was needed and could not tell its names.

    Importing transformers takes seconds, so it is asked only if the file's keys leave something open.
    """
    task = config.values.get("task_type")
    stored = BaseModel(entries, base_config, updates, task)
    heads = TASK_HEADS.get(str(task), ())
    is_placed = all(name in stored.weights or name.partition(".")[0] in heads for name in updates)
    if is_placed and not (stored.may_hide_tie and any(map(stored.has_vocabulary_rows, updates))):
        return stored, ""
    try:
        loaded = BaseModel(entries, base_config, updates, task, loaded_names(entries, base_config))
    except Unknown as reason:
        return stored, f" Names that the base gets only as it is loaded are not known, since {reason}."
    # An adapter from before transformers renamed these weights has the file's names.
    return max(loaded, stored, key=lambda base: len(updates.keys() & base.weights.keys())), ""


def _parted_note(names: list[str], base: BaseModel) -> str:
    *others, last = names
    parted = f"The adapter does not treat {', '.join(others)} and {last} as one, so they are no longer tied"
    if base.embedding in names:
        return (
            f"{parted}, and {TIE} is false in the config. That computes what the adapter does, where PEFT's "
            "merge_and_unload may not."
        )
    return (
        f"{parted}. The config still ties them, since in models such as T5, {TIE} changes more than the tie. "
        "transformers 5 keeps apart weights that differ, but its older versions and other loaders may not."
    )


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
    rows = [weight.shape[0] for name, weight in weights.items() if base.has_vocabulary_rows(name)]
    lengths = [length for length in rows if length != base.setting(_VOCABULARY)]
    if not lengths:
        own = {file.name: file.open().crc() for file in companions if pretrained.is_tokenizer(file.name)}
        other = [file.name for file in tokenizer if file.open().crc() != own.get(file.name)]
        if not other:
            return companions, []
        return companions, [
            f"The base's tokenizer is kept, though the adapter has another {listed(other)}. If it was trained with "
            "other tokens or another chat template, copy its tokenizer to the output."
        ]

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
