"""Globs on the names of entries: the shell's, with spans of numbers as plans and errors print them."""

import glob
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

from bridge.core import limits

_RUN = r"\d{1,9}(?:\.\.\d{1,9})?"
_SPAN = re.compile(rf"\{{({_RUN}(?:,{_RUN})*)\}}")


def matches(name: str, globs: Iterable[str], separator: str = ".") -> bool:
    """Whether a glob matches `name` or a branch that holds it."""
    return any(_matches(name, pattern, separator) for pattern in globs)


def _matches(name: str, pattern: str, separator: str) -> bool:
    if name == pattern or name.startswith(pattern + separator):
        return True
    if "{" in pattern and _SPAN.search(pattern):
        return bool(_with_spans(pattern, separator).fullmatch(name))
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}{separator}*")


@lru_cache(maxsize=256)
def _with_spans(pattern: str, separator: str) -> re.Pattern[str]:
    expression = ""
    for position, part in enumerate(_SPAN.split(pattern)):
        expression += _any_of(part) if position % 2 else _translated(part)
    return re.compile(f"{expression}(?:{re.escape(separator)}.*)?", re.DOTALL)


def _any_of(span: str) -> str:
    numbers: list[int] = []
    for run in span.split(","):
        first, _, last = run.partition("..")
        numbers += range(int(first), int(last or first) + 1)[: limits.ENTRIES]
    return f"(?:{'|'.join(map(str, numbers))})"


def _translated(part: str) -> str:
    """Part of a glob as part of an expression. fnmatch's own are greedy for good, so they cannot be joined."""
    wildcards = {"*": ".*", "?": "."}
    expression = ""
    for token in re.findall(r"\[!?.[^]]*\]|.", part, re.DOTALL):
        if len(token) == 1:
            expression += wildcards.get(token, re.escape(token))
        else:
            members = token[1:-1].removeprefix("!")
            negation = "^" if token.startswith("[!") else ""
            expression += f"[{negation}{'-'.join(map(re.escape, members.split('-')))}]"
    return expression


def glob_for(name: str) -> str:
    """A glob that matches `name`, and that can be printed and typed."""
    return "".join(char if char.isprintable() else "?" for char in glob.escape(name))
