"""The base's weights under the names that the adapter has for them, and which of those are tied."""

from collections.abc import Collection, Mapping
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.formats.companions import CONFIG, sections
from bridge.trainers.peft.loaded_names import LoadedNames
from bridge.trainers.peft.naming import naming_for

HEAD = "lm_head.weight"
TIE = "tie_word_embeddings"
# The input embeddings that transformers' language models tie to HEAD.
_EMBEDDINGS = (
    "model.embed_tokens.weight",
    "model.language_model.embed_tokens.weight",
    "model.text_model.embed_tokens.weight",
    "transformer.wte.weight",
    "transformer.word_embeddings.weight",
    "backbone.embeddings.weight",
)
_OPT_EMBEDDING = "model.decoder.embed_tokens.weight"  # other models with this name call their heads otherwise
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "Model")
_HEADLESS_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")


class BaseModel:
    """A base checkpoint as the adapter's model has it.

    Attributes:
        config: Its config.json, which may be empty.
        weights: Its entries by the model's names. A tied head that the file leaves out is there too.
        embedding: The name of the input embedding that the config ties to HEAD, if that pair is known.
        ties: The names of each parameter that the config gives several.
        may_hide_tie: Whether the config ties a pair whose names are not known.
    """

    def __init__(
        self,
        entries: Mapping[str, Any],
        config: dict[str, Any],
        names: Collection[str],
        task: Any,
        loaded: LoadedNames | None = None,
    ) -> None:
        """Match the checkpoint's `entries` to the `names` that an adapter with this task_type asks for.

        `loaded` is what transformers makes of the entries, if it was asked.
        """
        self.config = config
        self._entries = entries
        self._keys = loaded.keys if loaded else {}
        named = _as_loaded(entries, loaded) if loaded else entries
        naming = naming_for(named, names)
        self._naming = naming
        self.weights = {naming.name(key): leaf for key, leaf in named.items() if key.startswith(naming.section)}
        self.ties: list[list[str]] = []
        for keys in loaded.ties if loaded else ():
            self._add_tie([naming.name(key) for key in keys if key.startswith(naming.section)])

        is_tied = bool(config) and self.setting(TIE) is not False and task not in _HEADLESS_TASKS
        self.embedding = self._embedding() if is_tied else None
        self.may_hide_tie = is_tied and self.embedding is None and loaded is None
        if self.embedding:
            self.weights.setdefault(HEAD, self.weights[self.embedding])
            if HEAD not in self._tie_of(self.embedding):
                self._add_tie([self.embedding, HEAD])
            if HEAD not in self._tie_of(self.embedding):  # the file has a head with other values
                self.embedding = None

    def setting(self, field: str) -> Any:
        """A field of the config, or else of one of its parts."""
        return next((section[field] for section in sections(self.config) if field in section), None)

    def key(self, name: str) -> str:
        """What the checkpoint calls a weight."""
        key = self._naming.key(name)
        return self._keys.get(key, key)

    def stores(self, name: str) -> bool:
        """Whether the checkpoint has a weight of this name."""
        return self.key(name) in self._entries

    def is_new_head(self, name: str) -> bool:
        """Whether a name lies in a top-level module that the base does not have."""
        top = name.partition(".")[0]
        return not any(other.partition(".")[0] == top for other in self.weights)

    def tied_to(self, name: str) -> list[str]:
        """The names of the one parameter that has this name. That is among them."""
        weight = self.weights[name]
        names = [other for other, leaf in self.weights.items() if leaf is weight]
        return list(dict.fromkeys([*names, *self._tie_of(name)]))

    def has_vocabulary_rows(self, name: str) -> bool:
        """Whether it is a matrix of the base with a row for each token."""
        weight = self.weights.get(name)
        if not isinstance(weight, LazyTensor) or len(weight.shape) != 2:
            return False
        return weight.shape[0] == self.setting("vocab_size")

    def may_resize(self, name: str) -> bool:
        """Whether a weight's rows may be for tokens or for labels: it is in no numbered layer."""
        return not any(step.isdigit() for step in name.split("."))

    def _add_tie(self, names: list[str]) -> None:
        alike = [name for name in names if _may_be_one(self.weights[names[0]], self.weights[name])]
        if len(alike) > 1:
            self.ties.append(alike)

    def _tie_of(self, name: str) -> list[str]:
        return next((names for names in self.ties if name in names), [])

    def _embedding(self) -> str | None:
        kinds = self.config.get("architectures") or []
        if not isinstance(kinds, list) or not all(isinstance(kind, str) for kind in kinds):
            raise BridgeError(f"The base's {CONFIG} has {kinds!r:.60} for its architectures. Make it a list of names.")
        if self.config.get("is_encoder_decoder") or not all(kind.endswith(_LANGUAGE_MODELS) for kind in kinds):
            return None
        names = [_OPT_EMBEDDING] if self.config.get("model_type") == "opt" else _EMBEDDINGS
        return next((name for name in names if name in self.weights), None)


def _as_loaded(entries: Mapping[str, Any], loaded: LoadedNames) -> dict[str, Any]:
    """The entries by the model's names, with the tied weights that the file leaves out."""
    names = {key: name for name, key in loaded.keys.items()}
    named = {names.get(key, key): leaf for key, leaf in entries.items()}
    for first, *others in loaded.ties:
        for name in others:
            named.setdefault(name, named[first])
    return named


def _may_be_one(first: Any, second: Any) -> bool:
    """Whether two stored matrices begin alike. transformers too unties a pair whose values differ."""
    if first is second or not (isinstance(first, LazyTensor) and isinstance(second, LazyTensor)):
        return True
    if repr(first) != repr(second):
        return False
    start = next(first.pieces(first.box), None)
    return first.load(start).tobytes() == second.load(start).tobytes()
