"""Warns where a config.json describes another model than the rules are for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bridge.pipeline.source import Source
from bridge.rules.rule_lists import Rules, sections_of


def assumption_notes(rules: Rules, source: Source, like: Source | None) -> Iterator[str]:
    """A warning for each setting in either end's config that has none of the values which `Sections.assumes` lists."""
    assumed = sections_of(rules).assumes
    if not assumed:
        return
    for end in filter(None, (source, like)):
        settings = _with_text_model(end.settings())
        for name, stated in assumed.items():
            values = _values(stated, settings) if type(settings.get(name)) is int else stated
            if name in settings and values and settings[name] not in values:
                yield (
                    f"The config.json in {end.folder} has {name} = {settings[name]!r:.80}, and the rules assume "
                    f"{' or '.join(map(repr, stated))}. The converted model computes something else, unless the "
                    "other side is set to match."
                )


def _with_text_model(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config keeps most of its language model's settings one level down."""
    text_model = config.get("text_config")
    return text_model | config if isinstance(text_model, dict) else config


def _values(stated: Sequence[Any], settings: Mapping[str, Any]) -> list[Any]:
    """The values of a number, with those that name other settings, or a quotient of two, worked out if they all can."""
    values = []
    for value in stated:
        if isinstance(value, str):
            dividend, _, divisor = (name.strip() for name in value.partition("/"))
            numbers: list[Any] = [settings.get(dividend), settings.get(divisor) if divisor else 1]
            if not all(type(number) is int and number for number in numbers):
                return []
            value = numbers[0] // numbers[1]
        values.append(value)
    return values
