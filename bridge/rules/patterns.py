"""Names with placeholders, such as `layers.{n}.weight`, that both match and produce names."""

import itertools
import re
from collections.abc import Mapping, Sequence
from functools import cached_property

from bridge.core.errors import BridgeError

Choices = Mapping[str, Sequence[str] | None]  # the labels that a placeholder is held to, or None for numbers

INDEX = re.compile(r"(?<![A-Za-z0-9])\d+(?![A-Za-z0-9])")  # a number that stands alone in a name, as a layer's does
_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)(\*?)\}")
_ONE_SEGMENT = "[^./]+?"
_SEVERAL_SEGMENTS = ".+?"
_NUMBER = "0|[1-9][0-9]{0,8}"


def can_be_spelled(name: str) -> bool:
    """Whether a rule can name this. It has no way to write the characters of its placeholders."""
    return bool(name) and set(name).isdisjoint("{}*")


def numbered(name: str, count: int = 0) -> str:
    """`name`, with a placeholder for each index in it, or for the first `count`: {n}, {n1} and so on."""
    positions = itertools.count()

    def next_placeholder(_: re.Match[str]) -> str:
        position = next(positions)
        return f"{{n{position}}}" if position else "{n}"

    return INDEX.sub(next_placeholder, name, count)


def placeholders(text: str) -> dict[str, bool]:
    """Each placeholder's name, and whether it spans several segments."""
    literal_text = _PLACEHOLDER.sub("", text) if text else ""
    if not text or re.search(r"[{}*]", literal_text):
        raise BridgeError(f"{text!r} is not a name. Write {{n}} for one segment, and {{path*}} for several.")
    return {name: bool(star) for name, star in _PLACEHOLDER.findall(text)}


def steps_of(name: str) -> list[str]:
    """What lies between the dots and slashes of a name."""
    return name.replace("/", ".").split(".")


class Pattern:
    """A name with placeholders.

    The value of a placeholder that spans segments is always held with dots, whatever the pattern's `separator`, so
    that it can go from one side of a rule to the other. For the same reason, the value of one that is held to some
    `numbers` is its position among them.
    """

    def __init__(self, text: str, separator: str, choices: Choices, numbers: Mapping[str, range] | None = None) -> None:
        self._numbers = numbers or {}
        self.text = text
        self.separator = separator
        self.names = placeholders(text)
        self.fixed_steps = [step for step in steps_of(text) if "{" not in step]  # every name that it matches has these
        self._choices = choices

    @cached_property
    def _expression(self) -> re.Pattern[str]:
        return _compile(self.text, self._choices)

    @cached_property
    def _template(self) -> str:
        """The name, for `str.format`."""
        return _PLACEHOLDER.sub(r"{\1}", self.text)

    def match(self, name: str) -> dict[str, str] | None:
        """The placeholders' values in `name`, or None if it does not match."""
        if not self.names:  # inferred rules have thousands of these, and compiling each is slow
            return {} if name == self.text else None
        match = self._expression.fullmatch(name)
        if match is None:
            return None
        values = match.groupdict()
        for key, numbers in self._numbers.items():
            number = int(values[key])
            if number not in numbers:
                return None
            values[key] = str(numbers.index(number))
        if self.separator == ".":
            return values
        return {key: value.replace(self.separator, ".") for key, value in values.items()}

    def format(self, values: Mapping[str, str]) -> str:
        """The name that has these values for its placeholders."""
        spelled = dict(values)
        for name, spans in self.names.items():
            if spans:
                spelled[name] = values[name].replace(".", self.separator)
        for name, numbers in self._numbers.items():
            if values[name].isdecimal():
                spelled[name] = str(numbers.start + numbers.step * int(values[name]))
        return self._template.format_map(spelled)


def _compile(text: str, choices: Choices) -> re.Pattern[str]:
    head, *rest = _PLACEHOLDER.split(text)
    expression = re.escape(head)
    seen = set()
    for start in range(0, len(rest), 3):
        name, star, literal = rest[start : start + 3]
        if name in seen:
            expression += f"(?P={name})"
        else:
            expression += f"(?P<{name}>{_allowed(name, bool(star), choices)})"
        expression += re.escape(literal)
        seen.add(name)
    return re.compile(expression, re.DOTALL)


def _allowed(name: str, spans: bool, choices: Choices) -> str:
    """The regular expression for a placeholder's values."""
    if name not in choices:
        return _SEVERAL_SEGMENTS if spans else _ONE_SEGMENT
    labels = choices[name] or ()
    return "|".join(map(re.escape, labels)) or _NUMBER
