"""Names with placeholders, such as `layers.{n}.weight`, that both match and produce names."""

import itertools
import re
from collections.abc import Mapping, Sequence

from bridge.core.errors import BridgeError

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)(\*?)\}")
INDEX = re.compile(r"(?<![A-Za-z0-9])\d+(?![A-Za-z0-9])")


def numbered(name: str) -> str:
    """`name`, with a placeholder for each index in it: {n}, {n1} and so on."""
    numbers = itertools.count()
    return INDEX.sub(lambda _: f"{{n{next(numbers) or ''}}}", name)


def placeholders(text: str) -> dict[str, bool]:
    """Each placeholder's name, and whether it spans several segments."""
    if not text or re.search(r"[{}*]", _PLACEHOLDER.sub("", text)):
        raise BridgeError(f"{text!r} is not a name. Write {{n}} for one segment, and {{path*}} for several.")
    return {name: bool(star) for name, star in _PLACEHOLDER.findall(text)}


class Pattern:
    """`choices` restrict a placeholder to some labels, or with None to numbers. Spans are held with dots."""

    def __init__(self, text: str, separator: str, choices: Mapping[str, Sequence[str] | None]) -> None:
        self.text, self.separator = text, separator
        self.names = placeholders(text)
        parts, seen = _PLACEHOLDER.split(text), set()
        expression = re.escape(parts[0])
        for name, star, literal in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            if name not in choices:
                allowed = ".+?" if star else "[^./]+?"
            else:
                allowed = "|".join(map(re.escape, choices[name] or ())) or "0|[1-9][0-9]{0,8}"
            expression += (f"(?P={name})" if name in seen else f"(?P<{name}>{allowed})") + re.escape(literal)
            seen.add(name)
        self._expression = re.compile(expression, re.DOTALL)

    def match(self, name: str) -> dict[str, str] | None:
        found = self._expression.fullmatch(name)
        return found and {key: value.replace(self.separator, ".") for key, value in found.groupdict().items()}

    def format(self, values: Mapping[str, str]) -> str:
        return _PLACEHOLDER.sub(lambda m: values[m[1]].replace(".", self.separator if m[2] else "."), self.text)
