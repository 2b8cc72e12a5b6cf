"""Names from files, made fit to show: as plain text, folded over layers, and in short lists."""

import math
import re
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"(?<![A-Za-z0-9])\d{1,9}(?![A-Za-z0-9])")
# In a sentence, only a number that is a step of a name may be folded: not a size, a rate or a count.
_NUMBER_IN_NAME = re.compile(
    r"(?:(?<=[A-Za-z_][./_])|(?<=\d[./])(?=\d+[./][A-Za-z_])|(?<![\w.{/])(?=\d+[./][A-Za-z_]))"
    r"(?:0|[1-9]\d{0,8})(?![A-Za-z0-9])"
)


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a key cannot steer a terminal or forge a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    """A count with its noun: "1 tensor", "1,024 tensors"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def listed(names: Sequence[str], most: int = 5) -> str:
    """The first names, and how many more there are."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text


def folded(rows: Iterable[tuple[tuple[str, ...], tuple]]) -> list[tuple[tuple[str, ...], tuple, int]]:
    """Rows of names and details, with those that differ only in their names' numbers made one: `layers.{0..31}.w`.

    Each row of the result ends with the number of rows that it stands for.
    """
    families: dict[tuple, list[tuple[str, ...]]] = {}
    for names, details in rows:
        outline = tuple(_NUMBER.sub("\0", name) for name in names)
        families.setdefault((outline, details), []).append(names)
    result = []
    for (_, details), members in families.items():
        numbers = [_NUMBER.findall("\n".join(names)) for names in members]
        spanned = _with_spans(members[0], numbers, _NUMBER)
        result.append((spanned, details, len(members)))
    return result


def folded_lines(lines: Iterable[str]) -> list[str]:
    """Sentences, with those that differ only in the numbers inside their names made one.

    A folded name stands for exactly the names that were folded, so it can be used as a glob.
    """
    families: dict[str, list[str]] = {}
    for line in dict.fromkeys(lines):
        outline = _NUMBER_IN_NAME.sub("\0", line)
        families.setdefault(outline, []).append(line)
    return [line for members in families.values() for line in _fold_exactly(members)]


def _fold_exactly(lines: Sequence[str]) -> list[str]:
    """Fold lines of one outline into one, if they have every combination of their numbers, and else into several."""
    numbers = [_NUMBER_IN_NAME.findall(line) for line in lines]
    columns = list(zip(*numbers, strict=True))
    varying = [column for column in dict.fromkeys(columns) if _varies(column)]
    combinations = math.prod(len(set(column)) for column in varying)
    if combinations == len(lines) and not _repeats_in_a_name(lines[0], columns):
        return list(_with_spans(lines[:1], numbers, _NUMBER_IN_NAME))

    parts: dict[str, list[str]] = {}
    for number, line in zip(varying[0], lines, strict=True):
        parts.setdefault(number, []).append(line)
    return [line for part in parts.values() for line in _fold_exactly(part)]


def _varies(column: Sequence[str]) -> bool:
    return len(set(column)) > 1


def _repeats_in_a_name(line: str, columns: Sequence[tuple[str, ...]]) -> bool:
    """Whether two numbers of one name vary together. As spans, they would also match every other pairing."""
    words = [line.count(" ", 0, match.start()) for match in _NUMBER_IN_NAME.finditer(line)]
    varying = [(word, column) for word, column in zip(words, columns, strict=True) if _varies(column)]
    return len(set(varying)) < len(varying)


def _with_spans(texts: Sequence[str], numbers: Sequence[Sequence[str]], pattern: re.Pattern[str]) -> tuple[str, ...]:
    """`texts`, with each number replaced by all the values that it takes in the rows of `numbers`."""
    spans = (_span(column) for column in zip(*numbers, strict=True))
    return tuple(pattern.sub(lambda _: next(spans), text) for text in texts)


def _span(column: Sequence[str]) -> str:
    """The numbers as "{0..3,7}", or the number itself if there is only one."""
    if not _varies(column):
        return column[0]
    runs: list[range] = []
    for number in sorted(set(map(int, column))):
        if runs and runs[-1].stop == number:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    texts = [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return "{" + ",".join(texts) + "}"
