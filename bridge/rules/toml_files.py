"""Reading the TOML that users write, with errors that name the file, the table and the field."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from bridge.core.errors import BridgeError, Problems, nearest


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid")


T = TypeVar("T", bound=Table)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BridgeError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise BridgeError(f"{path} is not UTF-8, which TOML requires. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        line = re.search(r"line (\d+)", str(error))
        shown = " That line is " + ascii(text.split("\n")[int(line[1]) - 1][:200]) if line else ""  # shows odd spaces
        raise BridgeError(f"{path} is not valid TOML: {error}.{shown}") from error


def validated(model: type[T], data: Any, where: str, problems: Problems) -> T | None:
    """`data` as a `model`, or None once its faults are in `problems`."""
    if not isinstance(data, Mapping):
        problems.add(where, "it must be a table of fields.")
        return None
    try:
        return model.model_validate(data)
    except ValidationError as error:
        faults: dict[str, str] = {}
        for fault in error.errors():
            name = str(fault["loc"][0])
            unknown = f"there is no such field.{nearest(name, model.model_fields)}"
            message = {"extra_forbidden": unknown, "missing": "it is missing."}.get(fault["type"])
            faults.setdefault(name, message or f"{fault['msg']}, not {fault['input']!r}.")
        for name, message in faults.items():
            problems.add(where, f"{name}: {message}")
        return None


def tables(document: Mapping[str, Any], word: str) -> list[Any]:
    """The `[[word]]` tables. A lone `[word]` can only mean one of them."""
    found = document.get(word, [])
    return found if isinstance(found, list) else [found]
