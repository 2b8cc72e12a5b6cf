"""Rules as TOML."""

import json
import re
from collections.abc import Mapping
from dataclasses import MISSING, fields
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import create_model

from bridge.core.errors import Problems, nearest
from bridge.rules.statements import KINDS, Statement
from bridge.rules.toml_files import Table, read_toml, tables, validated


@cache
def _model(kind: type) -> type[Table]:
    required = {spec.name for spec in fields(kind) if spec.default is spec.default_factory is MISSING}
    specs: dict[str, Any] = {spec.name: (spec.type, ... if spec.name in required else None) for spec in fields(kind)}
    return create_model(kind.__name__, __base__=Table, **specs)


def read(path: Path) -> list[Statement]:
    document, problems, statements = read_toml(path), Problems(), []
    for word in document:
        if word not in KINDS:
            problems.add(f"{path}: {word}", f"the tables are {', '.join(KINDS)}.{nearest(word, KINDS)}")
            continue
        for number, data in enumerate(tables(document, word), 1):
            name = data.get("torch") or data.get("jax") if isinstance(data, Mapping) else None
            where = f"{path}: {word} {number}" + (f" ({name})" if name else "")
            if table := validated(_model(KINDS[word]), data, where, problems):
                with problems.about(where):
                    statements.append(KINDS[word](**table.model_dump(exclude_unset=True)))
    if not document:
        problems.add(str(path), "it holds no rules.")
    problems.raise_any("No rule was applied.")
    return statements


def _inline(value: Any) -> str:
    """Libraries write nested tables as sections of their own, which would scatter a rule's sizes."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(_pair(*pair) for pair in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _pair(key: str, value: Any) -> str:
    return f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else _inline(key)} = {_inline(value)}"


def write(data: Mapping[str, Any]) -> str:
    parts = []
    for word in data:
        header = f"[{word}]" if word == "sections" else f"[[{word}]]"
        parts += ["\n".join([header, *(_pair(*pair) for pair in table.items()), ""]) for table in tables(data, word)]
    return "\n".join(parts)
