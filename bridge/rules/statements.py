"""The statements that describe how a torch model's names and layouts correspond to a JAX model's."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from bridge.core.errors import BridgeError, InvalidValue
from bridge.rules import layouts
from bridge.rules.layouts import REST, Axes
from bridge.rules.patterns import placeholders

Size = int | str | Sequence[str] | Mapping[str, int | str]
ROOT_SCALE = re.compile(r"(1\s*/\s*)?sqrt\(([\w ]+)\)")
T = TypeVar("T")


class Statement:
    def _data(self) -> dict[str, Any]:
        """The fields that are not at their defaults, as TOML and JSON hold them."""
        specs = fields(self)  # type: ignore[arg-type]
        defaults: dict[str, Any] = {s.name: s.default if s.default_factory is MISSING else {} for s in specs}
        given = {name: _plain(getattr(self, name)) for name in defaults}
        return {name: value for name, value in given.items() if value != _plain(defaults[name])}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._data().items())})"

    @contextmanager
    def _checking(self, name: str) -> Iterator[None]:
        try:
            yield
        except BridgeError as error:
            raise InvalidValue(f"{name}: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(child) for key, child in value.items()}
    return [_plain(child) for child in value] if isinstance(value, list | tuple) else value


@dataclass(frozen=True, repr=False)
class Rule(Statement):
    """A torch name, a JAX path, and the einops layout that takes the one to the other.

    It serves both directions, and moves a parameter's optimizer slots too. A placeholder in only one of the names is
    an axis on the other side. docs/rules.md describes every field.

    >>> Rule("layers.{layer}.q.weight", "layers/query/kernel", "(h d) e -> e layer h d", sizes={"h": 4}).jax
    'layers/query/kernel'
    """

    torch: str
    jax: str
    layout: str | None = None
    sizes: Mapping[str, Size] = field(default_factory=dict)
    _: KW_ONLY
    collection: str | None = None
    flip: Sequence[str] = ()
    scale: float | str = 1.0
    offset: float = 0.0
    variant: str | None = None

    def __post_init__(self) -> None:
        with self._checking("torch"):
            in_torch = placeholders(self.torch)
        with self._checking("jax"):
            in_jax = placeholders(self.jax)
            for name, spans in (in_torch | in_jax).items():
                if (spans or in_torch.get(name)) and in_torch.get(name) != in_jax.get(name):
                    raise BridgeError(f"{{{name}*}} must stand in both names, since a path cannot be an axis.")
        with self._checking("layout"):
            left, right = (set(layouts.names(side)) for side in self._axes())
            for name in in_torch.keys() & in_jax.keys() & (left | right):
                raise BridgeError(f"{name} is a placeholder in both names, so it cannot be an axis.")
            for name in sorted((left | in_torch.keys()) ^ (right | in_jax.keys())):
                remedy = "is a placeholder in one name only" if name in in_torch | in_jax else "is on one side only"
                raise BridgeError(f"{name} {remedy}, so the other side of the arrow needs it as an axis.")
        axes = left | right
        with self._checking("sizes"):
            for name, size in self.sizes.items():
                self._check_size(name, size, axes, name in in_torch | in_jax)
        with self._checking("flip"):
            if isinstance(self.flip, str) or not set(self.flip) <= axes:
                raise BridgeError(f"it must be a list of the layout's axes, not {self.flip!r}.")
        with self._checking("scale"):
            root = ROOT_SCALE.fullmatch(self.scale) if isinstance(self.scale, str) else None
            if not (
                root and set(root[2].split()) <= axes
                if isinstance(self.scale, str)
                else math.isfinite(self.scale) and self.scale
            ):
                raise BridgeError(
                    f'it must be a number other than 0, "sqrt(AXES)" or "1/sqrt(AXES)", not {self.scale!r}.'
                )
        if not math.isfinite(self.offset):
            raise InvalidValue(f"offset: it must be a finite number, not {self.offset!r}.")

    @staticmethod
    def _check_size(name: str, size: Size, axes: set[str], is_placeholder: bool) -> None:
        if name not in axes and not (is_placeholder and isinstance(size, list | tuple)):
            raise BridgeError(f"{name} is not an axis of the layout.")
        if isinstance(size, Mapping | list | tuple):
            if not is_placeholder:
                raise BridgeError(f"{name} has labels, so one of the names needs the placeholder {{{name}}}.")
            if not size or len(set(size)) != len(size) or not all(isinstance(label, str) for label in size):
                raise BridgeError(f"the labels of {name} must be distinct strings.")
        for number in size.values() if isinstance(size, Mapping) else [] if isinstance(size, list | tuple) else [size]:
            if not (number.isidentifier() if isinstance(number, str) else type(number) is int and number > 0):
                raise BridgeError(f"{name} must be a positive whole number or the name of a size, not {number!r}.")

    def _axes(self) -> tuple[Axes, Axes]:
        """The two sides of the layout. With none given, a lone placeholder is a new leading axis."""
        if self.layout is not None:
            return layouts.parse(self.layout)
        in_torch, in_jax = placeholders(self.torch), placeholders(self.jax)
        left = [(name,) for name in in_jax if name not in in_torch]
        right = [(name,) for name in in_torch if name not in in_jax]
        return (*left, (REST,)), (*right, (REST,))


@dataclass(frozen=True, repr=False)
class Fuse(Statement):
    """Says that the optimizer holds as one parameter, `whole`, what the model's state has as several `parts`.

    `layout` and `sizes` take the whole to the parts, as a Rule's do. Both names are torch's.
    """

    whole: str
    parts: str
    layout: str | None = None
    sizes: Mapping[str, Size] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._rule()

    def _rule(self) -> Rule:
        return Rule(self.whole, self.parts, self.layout, self.sizes)


@dataclass(frozen=True, repr=False)
class _OneSided(Statement):
    torch: str | None = None
    jax: str | None = None
    reason: str = ""

    def __post_init__(self) -> None:
        if bool(self.torch) == bool(self.jax):
            raise InvalidValue("torch, jax: give a glob as exactly one of the two.")


@dataclass(frozen=True, repr=False)
class Skip(_OneSided):
    """Entries that only one side has, and that the conversion leaves behind."""


@dataclass(frozen=True, repr=False)
class Keep(_OneSided):
    """Entries that only one side has, whose values come from `like`, or on the way back from bridge.json."""


@dataclass(frozen=True, repr=False)
class Tie(Statement):
    """A torch name that is the same tensor as `to`. It is checked to be, left out in JAX, and made again in torch.

    An `optional` tie holds only where the checkpoints show one.
    """

    torch: str
    to: str
    _: KW_ONLY
    optional: bool = False

    def __post_init__(self) -> None:
        if self.torch == self.to:
            raise InvalidValue("to: a name cannot be tied to itself.")


@dataclass(frozen=True, repr=False)
class Sections(Statement):
    """Where the model, its copies and the optimizer are, where detection is not enough.

    Args:
        model: The model's paths, as (torch, JAX), with slashes between the keys.
        optimizer: The optimizer's, likewise.
        param_names: The optimizer's parameters, in the order of its groups, when its state is keyed by index.
        outline: The JAX paths of the optimizer's state, to stand in for `like`.
        step_offset: What the JAX trainer adds to the count to number a step folder.
        lr_in_trace: Whether an Optax chain applies the learning rate before its `trace`, as `optax.rmsprop` does.
        copies: The paths of further trees that the model's rules apply to, such as an EMA, each as (torch, JAX). A
            last step that ends in a dot is a prefix of flat keys, as in "ema/module.".

    Raises:
        BridgeError: If `model`, `optimizer` or a copy is not a pair of paths.

    >>> Sections(copies=[("ema", "ema_params")]).copies
    (('ema', 'ema_params'),)
    """

    model: tuple[str, str] | None = None
    optimizer: tuple[str, str] | None = None
    _: KW_ONLY
    param_names: Sequence[str] = ()
    outline: Sequence[str] = ()
    step_offset: int | None = None
    lr_in_trace: bool | None = None
    copies: Sequence[tuple[str, str]] = ()

    def __post_init__(self) -> None:
        for name, pair in (("model", self.model), ("optimizer", self.optimizer)):
            if pair is not None and (isinstance(pair, str) or len(pair) != 2):
                raise InvalidValue(f'{name}: give two paths, torch\'s and JAX\'s, as in ("app/model", "params").')
        object.__setattr__(self, "param_names", tuple(self.param_names))
        if not isinstance(self.copies, list | tuple) or not all(map(_is_pair_of_paths, self.copies)):
            raise InvalidValue('copies: give a list of pairs, torch\'s path and JAX\'s, as in [("ema", "ema_params")].')
        object.__setattr__(self, "copies", tuple(map(tuple, self.copies)))


def _is_pair_of_paths(pair: object) -> bool:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        return False
    return all(isinstance(path, str) and path.strip("/") for path in pair)


KINDS: dict[str, type] = {"rule": Rule, "fuse": Fuse, "skip": Skip, "keep": Keep, "tie": Tie, "sections": Sections}


class Rules(list):
    """A list of statements that can be read from and written as TOML.

    >>> print(Rules([Tie("head.weight", to="embed.weight")]).to_toml())
    [[tie]]
    torch = "head.weight"
    to = "embed.weight"
    <BLANKLINE>
    """

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Rules":
        from bridge.rules.rule_files import read

        return cls(read(Path(path).expanduser()))

    def to_toml(self) -> str:
        from bridge.rules.rule_files import write

        return write(as_data(self))

    def __repr__(self) -> str:
        return "Rules([\n" + "".join(f"    {statement!r},\n" for statement in self) + "])"


def collect(rules: Any) -> Rules:
    """The statements in a `rules` argument: a statement, the path of a TOML file, or a list of those."""
    if isinstance(rules, Statement):
        return Rules([rules])
    if isinstance(rules, str | os.PathLike):
        return Rules.load(rules)
    if isinstance(rules, Mapping | bytes) or not hasattr(rules or (), "__iter__"):
        raise InvalidValue(f"rules must be Rule, Skip, Keep, Tie and Sections, or a TOML file's path, not {rules!r}.")
    return Rules(statement for part in rules or () for statement in collect(part))


def of_kind(rules: Sequence[Statement], kind: type[T]) -> list[T]:
    return [statement for statement in rules if isinstance(statement, kind)]


def sections_of(rules: Sequence[Statement]) -> Sections:
    """All the Sections as one. A later field replaces an earlier one."""
    return Sections(**{name: value for part in of_kind(rules, Sections) for name, value in part._data().items()})


def named_sizes(rules: Sequence[Statement]) -> list[str]:
    """The sizes that the rules ask for by name."""
    sizes = [size for rule in rules if isinstance(rule, Rule | Fuse) for size in rule.sizes.values()]
    widths = [width for size in sizes if isinstance(size, Mapping) for width in size.values()]
    return list(dict.fromkeys(size for size in sizes + widths if isinstance(size, str)))


def with_sizes(rules: Sequence[Statement], sizes: Mapping[str, int]) -> Rules:
    """With numbers in place of the names of sizes, where `sizes` has them."""

    def settled(size: Any) -> Any:
        if isinstance(size, Mapping):
            return {label: settled(width) for label, width in size.items()}
        return sizes.get(size, size) if isinstance(size, str) else size

    named = [isinstance(s, Rule | Fuse) and settled(s.sizes) != s.sizes for s in rules]
    return Rules(replace(s, sizes=settled(s.sizes)) if has else s for s, has in zip(rules, named, strict=True))  # type: ignore


def as_data(rules: Sequence[Statement]) -> dict[str, Any]:
    data: dict[str, Any] = {word: [s._data() for s in rules if isinstance(s, kind)] for word, kind in KINDS.items()}
    return {word: value for word, value in (data | {"sections": sections_of(rules)._data()}).items() if value}


def from_data(data: Mapping[str, Any]) -> Rules:
    return Rules(
        KINDS[word](**item) for word, items in data.items() for item in ([items] if word == "sections" else items)
    )
