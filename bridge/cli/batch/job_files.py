"""Reads JOBS.toml into conversions."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ConfigDict, StrictInt

from bridge.cli.batch import glob_sources, job_paths
from bridge.core.errors import BridgeError, Problems, nearest
from bridge.formats.orbax.options import OrbaxOptions
from bridge.pipeline.convert import Conversion
from bridge.pipeline.plan import Options, checked_options
from bridge.pipeline.reading import Reading
from bridge.rules.presets import make_preset
from bridge.rules.rule_lists import Rules, collect
from bridge.rules.toml_files import TomlTable, read_toml, tables, validated
from bridge.storage.locate import locate
from bridge.storage.store import Location
from bridge.storage.urls import redacted

_HEADINGS = ("defaults", "job")


class Settings(TomlTable):
    """A `[[job]]` table, or `[defaults]`: the options of `convert`, with a `preset` and the values to `set` in it."""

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
    step_prefix: str | None = None
    step_digits: StrictInt | None = None
    orbax_layout: str = "v0"
    numpy_leaves: bool = False
    subtree: str | None = None
    include: str | list[str] = []
    exclude: str | list[str] = []
    dtype: str | None = None
    whole: bool = False
    dequantize: bool = False
    adapter: str | None = None
    max_memory: StrictInt | str = "512MiB"
    overwrite: bool = False


@dataclass
class JobFile:
    """What a file asks for.

    Attributes:
        conversions: One for each source of each job.
        skipped: The matches and globs that give no conversion, each with the reason.
        destinations: A glob for each job's outputs, present and past.
        sources: A glob for each job's sources, present and past.
    """

    conversions: list[Conversion] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    destinations: list[Location] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Job:
    """A `[[job]]` table, with the defaults filled in and its rules read.

    Attributes:
        settings: The table.
        options: What it tells the planner.
        orbax: What it asks of an Orbax output.
        source: The source's full path or URL, which may be a glob.
        destination: The template for each source's destination.
        matches: What `source` matches, or None if it is not a glob.
        outputs: A glob for all the destinations that the job can have.
    """

    settings: Settings
    options: Options
    orbax: OrbaxOptions
    source: str
    destination: str
    matches: dict[str, Location] | None
    outputs: Location


def read(path: str | os.PathLike[str]) -> JobFile:
    """The conversions that a job file asks for. Raises with every mistake in the file."""
    base = job_paths.folder_of(path)
    problems = Problems()
    jobs = _read_jobs(locate(path), base, problems)

    result = JobFile(destinations=[job.outputs for job in jobs.values()])
    result.sources = [_source_glob(job, base) for job in jobs.values()]
    for where, job in jobs.items():
        with problems.about(where):
            sources = _sources(job, jobs.values(), result.skipped)
            result.conversions += [_conversion(job, source, base) for source in sources]
    problems.raise_any("No job was run.")
    return result


def _read_jobs(path: Location, base: str, problems: Problems) -> dict[str, _Job]:
    """The jobs that have no mistake, by how messages refer to them."""
    document = read_toml(path)
    for heading in document:
        if heading not in _HEADINGS:
            problems.add(f"{path}: {heading}", f"the tables are [defaults] and [[job]].{nearest(heading, _HEADINGS)}")
    job_tables = tables(document, "job")
    if not job_tables:
        problems.add(str(path), "it has no [[job]].")
    defaults = validated(Settings, document.get("defaults", {}), f"{path}: defaults", problems) or Settings()

    jobs = {}
    for number, table in enumerate(job_tables, 1):
        where = f"{path}: job {number}"
        own = validated(Settings, table, where, problems)
        if own is None:
            continue
        settings = defaults.model_copy(update=own.model_dump(exclude_unset=True))
        with problems.about(where):
            jobs[where] = _job(settings, base)
    return jobs


def _job(job: Settings, base: str) -> _Job:
    if job.source is None:
        raise BridgeError("source: it is missing.")
    if job.destination is None:
        raise BridgeError("destination: it is missing.")
    options = Options(_rules(job, base), job.direction, job.lr, job.subtree, job.include, job.exclude, job.dtype)
    checked_options(options, job.to, job.max_memory)
    orbax = OrbaxOptions(job.step_prefix, job.step_digits, job.orbax_layout, job.numpy_leaves)
    orbax.check_has(job.step)

    source = job_paths.joined(base, job.source)
    is_glob = job_paths.has_wildcard(job.source) and not locate(source).exists()
    matches = glob_sources.matches(job.source, base) if is_glob else None
    outputs = glob_sources.as_glob(job.destination, base)
    if job.step is not None:
        outputs /= f"{orbax.before_number}[0-9]*"
    return _Job(job, options, orbax, source, job.destination, matches, outputs)


def _source_glob(job: _Job, base: str) -> str:
    """What `fnmatch` matches with any source that the job can have, as reports spell that."""
    if job_paths.has_wildcard(str(job.settings.source)):
        pattern = job_paths.joined(job_paths.escaped(base), str(job.settings.source))
        return redacted(pattern).replace("**/", "*")  # fnmatch's * crosses folders by itself
    return glob.escape(redacted(job.source))


def _rules(job: Settings, base: str) -> Rules:
    """The preset's statements, and then those of each rules file."""
    if job.set and not job.preset:
        raise BridgeError("set: it gives a preset's settings, and the job has no preset.")
    from_preset = make_preset(job.preset, job.set) if job.preset else None
    names = [job.rules] if isinstance(job.rules, str) else job.rules
    files = [job_paths.joined(base, name) for name in names]
    return collect([from_preset, files])


def _sources(job: _Job, jobs: Iterable[_Job], skipped: list[tuple[str, str]]) -> list[str]:
    """A job's sources. The matches that are passed over go in `skipped`."""
    if job.matches is None:
        return [job.source]
    # One job may convert another's exports. But not if they share sources: each would feed on the other's for ever.
    own_matches = set(job.matches)
    rival_outputs = []
    for other in jobs:
        their_matches = other.matches or [other.source]
        if other.source == job.source or not own_matches.isdisjoint(their_matches):
            rival_outputs.append(other.outputs)
    matches = {}
    for text, match in job.matches.items():
        if not glob_sources.is_an_output(match, rival_outputs):
            matches[text] = match
    if not matches:
        skipped.append((redacted(str(job.settings.source)), "nothing matches it yet"))

    templates = (job.destination, job.settings.step, job.settings.like, job.settings.adapter)
    needs_step = any("{step}" in str(template) for template in templates)
    sources = []
    others = list(matches.values())
    for text, match in matches.items():
        reason = glob_sources.why_not_a_source(match, others, needs_step)
        if reason:
            skipped.append((str(match), reason))
        else:
            sources.append(text)
    return sources


def _conversion(job: _Job, source: str, base: str) -> Conversion:
    """The job's conversion of one source."""
    settings = job.settings
    step = _step(settings.step, source)
    destination = job_paths.joined(base, _filled("destination", job.destination, source))
    like = settings.like
    if like:
        like = job_paths.joined(base, _filled("like", like, source))
    adapter = settings.adapter
    if adapter is not None:
        adapter = job_paths.joined(base, _filled("adapter", adapter, source))
    reading = Reading(settings.whole, settings.dequantize, adapter)
    return Conversion(
        source,
        destination,
        settings.to,
        like,
        replace(job.options, reading=reading),
        step,
        settings.item,
        settings.max_memory,
        settings.overwrite,
        resume=True,
        orbax=job.orbax,
    )


def _step(template: int | str | None, source: str) -> int | None:
    if template is None:
        return None
    step = _filled("step", str(template), source)
    if not step.isdecimal():
        raise BridgeError(f'step: it must be a number or "{{step}}", not {template!r}.')
    return int(step)


def _filled(setting: str, template: str, match: str) -> str:
    """A setting's `template`, with the {name}, {stem} and {step} of the source `match`."""
    path = job_paths.name_of(match)
    values = {"name": path.name, "stem": path.stem}
    numbers = re.findall(r"[0-9]+", path.name)
    if numbers:
        values["step"] = str(int(numbers[-1]))

    for key in glob_sources.PLACEHOLDER.findall(template):
        if key not in values:
            reason = f"{path.name} has no number" if key == "step" else "there are only {name}, {stem} and {step}"
            raise BridgeError(f"{setting}: {{{key}}} cannot be filled in: {reason}.")
    return glob_sources.PLACEHOLDER.sub(lambda placeholder: values[placeholder[1]], template)
