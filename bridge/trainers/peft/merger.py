"""Finds each update's weight, and works out what the model computes with while the adapter is loaded."""

from collections.abc import Mapping
from typing import Any

from bridge.core.elementwise import Agreeing
from bridge.core.errors import BridgeError, Problems, nearest
from bridge.core.rounding import rounded
from bridge.core.tensor import LazyTensor
from bridge.core.values import Refused
from bridge.trainers.peft import apply
from bridge.trainers.peft.base_model import HEAD, TIE, BaseModel
from bridge.trainers.peft.config import AdapterConfig
from bridge.trainers.peft.orientation import Orientations
from bridge.trainers.peft.updates import Update, module_of


class Merger:
    """Applies the updates in two rounds, since ties hold through the first and not through the second.

    Loading an adapter writes its saved embeddings, biases and tokens into the base's parameters, and so into all the
    names that are tied to those. Its factors and its `modules_to_save` then belong to one module each.
    """

    def __init__(self, base: BaseModel, updates: Mapping[str, Update], config: AdapterConfig, problems: Problems):
        self._base = base
        self._updates = updates
        self._config = config
        self._problems = problems
        self._orientations = Orientations(updates, base, config)
        self._values: dict[str, LazyTensor] = {}

    def weights(self) -> dict[str, LazyTensor]:
        """The weights that differ from the base's, by name, in its dtypes. Those that are still tied are one object."""
        placed = [name for name in self._updates if self._has_place(name)]
        for step in (self._load_value, self._load_tokens, self._adapt):
            for name in placed:
                with self._problems.about(self._updates[name].key):
                    step(name, self._updates[name])
        self._keep_ensured_tie()

        distinct: dict[LazyTensor, LazyTensor] = {}
        for name, value in self._values.items():
            distinct.setdefault(value, rounded(value, self._base.weights.get(name, value).dtype))
        return {name: distinct[value] for name, value in self._values.items()}

    def _has_place(self, name: str) -> bool:
        fault = self._place_fault(name, self._updates[name], self._base.weights.get(name))
        if fault:
            self._problems.add(self._updates[name].key, fault)
        return not fault

    def _place_fault(self, name: str, update: Update, weight: Any) -> str:
        base = self._base
        if isinstance(weight, Refused):
            return f"the base's {base.key(name)} {weight.reason}."
        if isinstance(weight, LazyTensor):
            return self._hidden_tie_fault(name, update)
        if update.is_copy and base.is_new_head(name):
            return self._other_head_fault(update)
        if update.addend is not None:
            return "the base's layer has no bias to add it to, so no merged weights equal the adapter."
        return f"the base has no {base.key(name)}.{nearest(base.key(name), map(base.key, base.weights))}"

    def _other_head_fault(self, update: Update) -> str:
        """A head for the vocabulary is not new if the base has one under another name, as GPT-NeoX's file does."""
        base = self._base
        assert update.value is not None
        matrices = [base.weights[name] for name in base.weights if base.has_vocabulary_rows(name)]
        if update.value.shape[:1] != (base.setting("vocab_size"),) or len(update.value.shape) != 2:
            return ""
        if len(set(matrices)) < 2 and not base.may_hide_tie:
            return ""
        return "the base may have this head under another name, or tied, and would go on using that. Merge with PEFT."

    def _hidden_tie_fault(self, name: str, update: Update) -> str:
        """The file may leave out a head that is tied to this embedding, and that must not change with it."""
        base = self._base
        parts_them = update.is_copy or update.a is not None
        if not (parts_them and base.may_hide_tie and base.has_vocabulary_rows(name)):
            return ""
        is_alone = sum(map(base.has_vocabulary_rows, base.weights)) == 1
        if not is_alone and not base.setting(TIE):
            return ""
        return (
            "the base's config ties this weight to another, which the adapter does not change with it, and whose name "
            "is not known. Save the base with both, and with a config that does not tie them."
        )

    def _current(self, name: str) -> LazyTensor:
        return self._values[name] if name in self._values else self._base.weights[name]

    def _load_value(self, name: str, update: Update) -> None:
        if update.value is None or update.is_copy:
            return
        value = apply.replaced(self._base.weights[name], update.value, self._base.may_resize(name))
        earlier = self._values.get(name)
        if earlier is not None and earlier is not value:
            if repr(earlier) != repr(value):
                raise BridgeError(f"it is {value!r}, and is tied in the base to a weight that becomes {earlier!r}.")
            value = Agreeing([earlier, value], f"The base ties {name} to a weight that the adapter makes another.")
        self._values |= dict.fromkeys(self._base.tied_to(name), value)

    def _load_tokens(self, name: str, update: Update) -> None:
        if update.rows is None or self._repeats_tokens(name):
            return
        value = apply.with_tokens(name, self._current(name), update.rows, self._config)
        self._values[name] = value
        if name == HEAD:  # the head follows the embedding, and not the other way round
            return
        for tied in self._base.tied_to(name):
            if not self._has_tokens(tied) or self._repeats_tokens(tied):
                self._values[tied] = value

    def _has_tokens(self, name: str) -> bool:
        return name in self._updates and self._updates[name].rows is not None

    def _repeats_tokens(self, name: str) -> bool:
        """A tied head shares the embedding's trained rows, unless the config gives it others. PEFT may save both."""
        embedding = self._base.embedding
        if name != HEAD or embedding is None or not self._has_tokens(embedding):
            return False
        return self._config.token_indices(module_of(HEAD)) in ([], self._config.token_indices(module_of(embedding)))

    def _adapt(self, name: str, update: Update) -> None:
        if update.value is not None and update.is_copy:
            weight = self._base.weights.get(name, update.value)
            self._values[name] = apply.replaced(weight, update.value, self._base.may_resize(name))
        if update.addend is not None:
            self._values[name] = apply.with_addend(name, self._current(name), update.addend, self._config)
        if update.a is not None and update.b is not None:
            weight = self._current(name)
            transpose = self._orientations.has_inputs_first(name, update, weight)
            self._values[name] = apply.with_factors(name, weight, update, self._config, transpose)

    def _keep_ensured_tie(self) -> None:
        """With `ensure_weight_tying`, the head shares the embedding's copy, and the adapter need not repeat that."""
        embedding = self._base.embedding
        if not self._config.values.get("ensure_weight_tying") or not embedding or embedding not in self._updates:
            return
        if not embedding.endswith(".embed_tokens.weight"):  # PEFT knows it by this name, and ignores GPT-2's wte
            return
        if self._updates.get(HEAD, Update()).a is None and embedding in self._values:
            self._values[HEAD] = self._values[embedding]
