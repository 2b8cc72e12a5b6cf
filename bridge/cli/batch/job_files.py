"""Reads JOBS.toml into conversions."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, StrictInt

from bridge.cli.batch import glob_sources
from bridge.core.errors import BridgeError, Problems, nearest
from bridge.pipeline.convert import Conversion
from bridge.pipeline.plan import Options, checked_options
from bridge.rules.presets import make_preset
from bridge.rules.statements import Rules, collect
from bridge.rules.toml_files import TomlTable, read_toml, tables, validated
from bridge.storage.locate import local_path


class Settings(TomlTable):
    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), populate_by_name=True)

    source: str | None = None
    destination: str | None = None
    to: str | None = None
    rules: str | list[str] = []
    preset: str | None = None
    set: dict[str, Any] = {}
    like: str | None = None
    direction: str | None = None
    lr: float | list[float] | None = None
    step: StrictInt | str | None = None
    item: str | list[str] = "default"
    subtree: str | None = None
    include: str | list[str] = []
    exclude: str | list[str] = []
    dtype: str | None = None
    max_memory: StrictInt | str = "512MiB"
    overwrite: bool = False


@dataclass
class JobFile:
    """What a file asks for.

    Attributes:
        conversions: One for each source of each job.
        skipped: The matches and globs that give no conversion, each with the reason.
        destinations: A glob for each job's outputs, present and past.
    """

    conversions: list[Conversion] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    destinations: list[str] = field(default_factory=list)


def read(path: Path) -> JobFile:
    """Raises with every mistake in the file."""
    document, problems = read_toml(path), Problems()
    for word in document.keys() - {"defaults", "job"}:
        problems.add(f"{path}: {word}", f"the tables are [defaults] and [[job]].{nearest(word, ['defaults', 'job'])}")
    if not tables(document, "job"):
        problems.add(str(path), "it has no [[job]].")
    defaults = validated(Settings, document.get("defaults", {}), f"{path}: defaults", problems) or Settings()
    base = path.absolute().parent
    jobs: dict[str, _Job] = {}
    for number, table in enumerate(tables(document, "job"), 1):
        if own := validated(Settings, table, where := f"{path}: job {number}", problems):
            with problems.about(where):
                jobs[where] = _job(defaults.model_copy(update=own.model_dump(exclude_unset=True)), base)

    result = JobFile(destinations=[job.outputs for job in jobs.values()])
    for where, job in jobs.items():
        with problems.about(where):
            sources = _sources(job, jobs.values(), result.skipped)
            result.conversions += [_conversion(job, source, base) for source in sources]
    problems.raise_any("No job was run.")
    return result


@dataclass(frozen=True)
class _Job:
    settings: Settings
    options: Options
    source: str
    destination: str
    matches: list[str] | None  # None unless `source` is a glob
    outputs: str  # a glob


def _located(text: str, base: Path) -> str:
    return text if text.startswith("hf://") else str(base / local_path(text))


def _job(job: Settings, base: Path) -> _Job:
    if job.source is None or job.destination is None:
        raise BridgeError(f"{'source' if job.source is None else 'destination'}: it is missing.")
    if job.set and not job.preset:
        raise BridgeError("set: it gives a preset's settings, and the job has no preset.")
    files = [job.rules] if isinstance(job.rules, str) else job.rules
    from_preset = make_preset(job.preset, job.set) if job.preset else ()
    rules = Rules([*from_preset, *collect([_located(file, base) for file in files])])
    options = Options(rules, job.direction, job.lr, job.subtree, job.include, job.exclude, job.dtype)
    checked_options(options, job.to, job.max_memory)

    source = _located(job.source, base)
    is_glob = not source.startswith("hf://") and re.search(r"[*?[]", job.source) and not os.path.exists(source)
    matches = glob_sources.matches(job.source, base) if is_glob else None
    outputs = glob_sources.as_glob(job.destination, base)
    if job.step is not None:
        outputs = os.path.join(outputs, "[0-9]*")
    return _Job(job, options, source, job.destination, matches, outputs)


def _sources(job: _Job, jobs: Iterable[_Job], skipped: list[tuple[str, str]]) -> list[str]:
    """A job's sources. The matches that are passed over go in `skipped`."""
    if job.matches is None:
        return [job.source]
    # One job may convert another's exports. But not if they share sources: each would feed on the other's for ever.
    found = set(job.matches)
    rivals = [other for other in jobs if other.source == job.source or found & set(other.matches or [other.source])]
    matches = [match for match in job.matches if not glob_sources.is_an_output(match, (one.outputs for one in rivals))]
    needs_step = "{step}" in f"{job.destination} {job.settings.step} {job.settings.like}"
    sources = []
    for match in matches:
        if reason := glob_sources.why_not_a_source(match, matches, needs_step):
            skipped.append((match, reason))
        else:
            sources.append(match)
    if not matches:
        skipped.append((str(job.settings.source), "nothing matches it yet"))
    return sources


def _conversion(job: _Job, source: str, base: Path) -> Conversion:
    settings = job.settings
    step = None if settings.step is None else _filled("step", str(settings.step), source)
    if step is not None and not step.isdecimal():
        raise BridgeError(f'step: it must be a number or "{{step}}", not {settings.step!r}.')
    return Conversion(
        source,
        base / local_path(_filled("destination", job.destination, source)),
        settings.to,
        settings.like and _located(_filled("like", settings.like, source), base),
        job.options,
        int(step) if step else None,
        settings.item,
        settings.max_memory,
        settings.overwrite,
    )


def _filled(setting: str, template: str, match: str) -> str:
    name = Path(match).name
    values = {"name": name, "stem": Path(match).stem}
    if numbers := re.findall(r"[0-9]+", name):
        values["step"] = str(int(numbers[-1]))

    def value(found: re.Match[str]) -> str:
        if found[1] not in values:
            reason = f"{name} has no number" if found[1] == "step" else "there are only {name}, {stem} and {step}"
            raise BridgeError(f"{setting}: {found[0]} cannot be filled in: {reason}.")
        return values[found[1]]

    return glob_sources.PLACEHOLDER.sub(value, template)
