"""Finds presets by name: the built-in ones, and those that other packages declare as entry points."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

from bridge.core.errors import BridgeError, InvalidValue, nearest
from bridge.rules.presets import hf_maxtext, torchtitan
from bridge.types import RulesLike

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

PresetFunction = Callable[..., RulesLike]  # its parameters are the preset's settings

ENTRY_POINT_GROUP = "statebridge.presets"
AUTO = "auto"


class Program(Enum):
    """Whose checkpoints one side of a preset is for."""

    TORCHTITAN = "torchtitan"
    HUGGING_FACE = "Hugging Face"
    MAXTEXT = "MaxText"


class BuiltIn(NamedTuple):
    """A preset of our own.

    Attributes:
        function: Gives its rules.
        sides: Whose its rules' first names are, and whose their second.
        model_types: Those of the configs that it is for.
        assumes: What else those configs must say, for the other side to compute the same.
    """

    function: PresetFunction
    sides: tuple[Program, Program]
    model_types: tuple[str, ...]
    assumes: Mapping[str, Sequence[bool | str]] = {}

    @property
    def is_within_torch(self) -> bool:
        """Whether both its sides are torch's."""
        return Program.MAXTEXT not in self.sides


_TITAN_MAXTEXT = (Program.TORCHTITAN, Program.MAXTEXT)
_TITAN_HF = (Program.TORCHTITAN, Program.HUGGING_FACE)
_HF_MAXTEXT = (Program.HUGGING_FACE, Program.MAXTEXT)
_LLAMA = ("llama", "mistral")
_QWEN3 = ("qwen3", "qwen3_moe")
# MaxText takes the first for its 4B and 12B, and the second for its 27B.
_GEMMA3_SCALARS = {"query_pre_attn_scalar": ["head_dim", "hidden_size / num_attention_heads"]}

BUILT_IN = {
    "torchtitan-llama-maxtext": BuiltIn(torchtitan.llama_maxtext, _TITAN_MAXTEXT, _LLAMA),
    "torchtitan-qwen3-maxtext": BuiltIn(torchtitan.qwen3_maxtext, _TITAN_MAXTEXT, _QWEN3),
    "torchtitan-llama-hf": BuiltIn(torchtitan.llama_hf, _TITAN_HF, _LLAMA),
    "torchtitan-qwen3-hf": BuiltIn(torchtitan.qwen3_hf, _TITAN_HF, _QWEN3),
    "hf-llama-maxtext": BuiltIn(hf_maxtext.llama, _HF_MAXTEXT, _LLAMA),
    "hf-mixtral-maxtext": BuiltIn(hf_maxtext.mixtral, _HF_MAXTEXT, ("mixtral",)),
    "hf-qwen2-maxtext": BuiltIn(hf_maxtext.qwen2, _HF_MAXTEXT, ("qwen2",)),
    "hf-qwen3-maxtext": BuiltIn(hf_maxtext.qwen3, _HF_MAXTEXT, ("qwen3",)),
    "hf-qwen3-moe-maxtext": BuiltIn(hf_maxtext.qwen3_moe, _HF_MAXTEXT, ("qwen3_moe",)),
    "hf-gemma2-maxtext": BuiltIn(hf_maxtext.gemma2, _HF_MAXTEXT, ("gemma2",)),
    "hf-gemma3-maxtext": BuiltIn(hf_maxtext.gemma3, _HF_MAXTEXT, ("gemma3", "gemma3_text"), _GEMMA3_SCALARS),
    "hf-deepseek3-maxtext": BuiltIn(hf_maxtext.deepseek3, _HF_MAXTEXT, ("deepseek_v3",), {"rope_interleave": [True]}),
    "hf-gpt-oss-maxtext": BuiltIn(hf_maxtext.gpt_oss, _HF_MAXTEXT, ("gpt_oss",)),
}


def load(name: str) -> PresetFunction:
    """The function of a preset. A built-in name wins, and then no installed package is looked at."""
    if name in BUILT_IN:
        return BUILT_IN[name].function
    installed = _installed()
    if name not in installed:
        known = [*BUILT_IN, AUTO, *installed]
        raise InvalidValue(f"There is no preset {name!r}. The presets are {', '.join(known)}.{nearest(name, known)}")
    return _import(name, installed[name])


def descriptions() -> dict[str, str]:
    """One line about each preset: the start of its function's docstring, or why it cannot be loaded."""
    lines = {name: _summary(preset.function) for name, preset in BUILT_IN.items()}
    lines[AUTO] = "The one of those that fits config.json and the names on both sides."
    for name, entry_points in _installed().items():
        try:
            lines[name] = _summary(_import(name, entry_points))
        except BridgeError as error:
            lines[name] = str(error)
    return lines


def _summary(function: PresetFunction) -> str:
    docstring = inspect.getdoc(function) or ""
    return docstring.partition("\n")[0]


def _installed() -> dict[str, list["EntryPoint"]]:
    """The entry points of other packages, by name. None of them is imported yet."""
    from importlib import metadata

    by_name: dict[str, list[EntryPoint]] = {}
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        if entry_point.name not in (*BUILT_IN, AUTO):
            by_name.setdefault(entry_point.name, []).append(entry_point)
    return dict(sorted(by_name.items()))


def _import(name: str, entry_points: list["EntryPoint"]) -> PresetFunction:
    origins = " and ".join(sorted(map(_origin, entry_points)))
    if len({entry_point.value for entry_point in entry_points}) > 1:
        raise BridgeError(f"The preset {name} is declared more than once, as {origins}. Uninstall all but one.")

    failure = f"The preset {name} cannot be loaded from {origins}"
    try:
        function = entry_points[0].load()
    except (Exception, SystemExit) as error:
        raise BridgeError(f"{failure}: {type(error).__name__}: {error}. Mend or reinstall that package.") from error
    if not callable(function):
        raise BridgeError(f"{failure}: it must be a function that returns rules, not a {type(function).__name__}.")
    return function


def _origin(entry_point: "EntryPoint") -> str:
    if entry_point.dist is None:
        return entry_point.value
    return f"{entry_point.value} in the package {entry_point.dist.name}"
