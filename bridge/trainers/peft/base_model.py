"""The base's weights under the names that the adapter has for them, and which of those are tied."""

from collections.abc import Collection, Mapping
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.formats.companions import sections
from bridge.planning.clock import MODEL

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
        may_hide_tie: Whether the config ties a pair whose names are not known.
    """

    def __init__(self, entries: Mapping[str, Any], config: dict[str, Any], names: Collection[str], task: Any) -> None:
        """`entries` are the checkpoint's, `names` are those that the adapter asks for, and `task` is its task_type."""
        self.config = config
        self._entries = entries
        self._added, self._removed = _prefixes(entries, names)
        self.weights = {self._own_name(key): leaf for key, leaf in entries.items() if key.startswith(self._added)}

        is_tied = bool(config) and self.setting(TIE) is not False and task not in _HEADLESS_TASKS
        self.embedding = self._embedding() if is_tied else None
        self.may_hide_tie = is_tied and self.embedding is None
        if self.embedding:
            self.weights.setdefault(HEAD, self.weights[self.embedding])

    def setting(self, field: str) -> Any:
        """A field of the config, or else of one of its parts."""
        return next((section[field] for section in sections(self.config) if field in section), None)

    def key(self, name: str) -> str:
        """What the checkpoint calls a weight."""
        return self._added + name.removeprefix(self._removed)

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
        if self.embedding and name in (self.embedding, HEAD):
            names += [self.embedding, HEAD]
        return list(dict.fromkeys(names))

    def has_vocabulary_rows(self, name: str) -> bool:
        """Whether it is a matrix of the base with a row for each token."""
        weight = self.weights.get(name)
        if not isinstance(weight, LazyTensor) or len(weight.shape) != 2:
            return False
        return weight.shape[0] == self.setting("vocab_size")

    def may_resize(self, name: str) -> bool:
        """Whether a weight's rows may be for tokens or for labels: it is in no numbered layer."""
        return not any(step.isdigit() for step in name.split("."))

    def _own_name(self, key: str) -> str:
        name = key.removeprefix(self._added)
        return name if name == HEAD else self._removed + name

    def _embedding(self) -> str | None:
        kinds = self.config.get("architectures") or ()
        if self.config.get("is_encoder_decoder") or not all(kind.endswith(_LANGUAGE_MODELS) for kind in kinds):
            return None
        names = [_OPT_EMBEDDING] if self.config.get("model_type") == "opt" else _EMBEDDINGS
        return next((name for name in names if name in self.weights), None)


def _prefixes(keys: Collection[str], names: Collection[str]) -> tuple[str, str]:
    """What to put before the adapter's names, and what to take off them first, so that most are the base's keys.

    The weights may lie under a key of the checkpoint. And as in `from_pretrained`, the model or the file may have one
    more level than the other, such as GPT-2's `transformer`.
    """
    own = ["", f"{MODEL}."]
    tops = sorted({_top(key) for key in keys} - {*own})
    deeper = sorted({_top(key) + _top(key.removeprefix(_top(key))) for key in keys if _top(key)} - {*own, *tops})
    extra = sorted({_top(name) for name in names} - {""})
    by_preference = [
        [("", "")],
        [(own[1], "")],
        [(added, "") for added in (*tops, *deeper)],
        [(added, removed) for added in (*own, *tops) for removed in extra],
    ]

    def found(prefixes: tuple[str, str]) -> int:
        added, removed = prefixes
        return sum(added + name.removeprefix(removed) in keys for name in names)

    counts = [{prefixes: found(prefixes) for prefixes in level} for level in by_preference]
    most = max(count for level in counts for count in level.values())
    best = next(filter(None, ([prefixes for prefixes in level if level[prefixes] == most] for level in counts)))
    if len({added for added, _ in best}) > 1:
        places = listed([added.rstrip(".") or "the top" for added, _ in best])
        raise BridgeError(f"The base has the adapter's weights in several places: {places}. Save one of them alone.")
    return best[0]


def _top(name: str) -> str:
    """The first step of a name with its dot, or nothing if there is only one."""
    top, dot, _ = name.partition(".")
    return top + dot if dot else ""
