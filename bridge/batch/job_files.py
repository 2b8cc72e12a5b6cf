"""Reads JOBS.toml into conversions."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import ConfigDict, StrictInt

from bridge.core.errors import BridgeError, Problems, nearest
from bridge.formats.detect import local_path
from bridge.jobs.converting import Conversion
from bridge.jobs.planning import Options, checked_options
from bridge.mapping.presets import preset
from bridge.mapping.rules import Rules, collect
from bridge.mapping.toml_files import Table, read_toml, tables, validated


class Settings(Table):
    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), populate_by_name=True)

    source: str | None = None
    destination: str | None = None
    to: str | None = None
    rules: str | list[str] = []
    preset: str | None = None
    set: dict[str, int | bool | str] = {}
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


def read(path: Path) -> tuple[list[Conversion], list[str]]:
    """Every conversion that the file asks for, and the globs that match nothing yet."""
    document, problems = read_toml(path), Problems()
    for word in document.keys() - {"defaults", "job"}:
        problems.add(f"{path}: {word}", f"the tables are [defaults] and [[job]].{nearest(word, ['defaults', 'job'])}")
    if not tables(document, "job"):
        problems.add(str(path), "it has no [[job]].")
    defaults = validated(Settings, document.get("defaults", {}), f"{path}: defaults", problems) or Settings()
    conversions, idle = [], []
    for number, table in enumerate(tables(document, "job"), 1):
        if own := validated(Settings, table, where := f"{path}: job {number}", problems):
            job = defaults.model_copy(update=own.model_dump(exclude_unset=True))
            with problems.about(where):
                found = list(_expanded(job, path.absolute().parent))
                conversions += found
                idle += [] if found else [str(job.source)]
    problems.raise_any("No job was run.")
    return conversions, idle


def _expanded(job: Settings, base: Path) -> Iterator[Conversion]:
    if job.source is None or job.destination is None:
        raise BridgeError(f"{'source' if job.source is None else 'destination'}: it is missing.")
    if job.set and not job.preset:
        raise BridgeError("set: it gives a preset's settings, and the job has no preset.")

    def located(text: str) -> str:
        return text if text.startswith("hf://") else str(base / local_path(text))

    files = [job.rules] if isinstance(job.rules, str) else job.rules
    rules = Rules([*(preset(job.preset, **job.set) if job.preset else ()), *collect([located(file) for file in files])])
    options = Options(rules, job.direction, job.lr, job.subtree, job.include, job.exclude, job.dtype)
    checked_options(options, job.to, job.max_memory)

    source = located(job.source)
    sources = [source]
    if not source.startswith("hf://") and re.search(r"[*?[]", job.source) and not os.path.exists(source):
        matches = glob.glob(os.path.expanduser(job.source), root_dir=base, recursive=True)
        sources = sorted(
            (str(base / match) for match in matches), key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name)
        )
    for match in sources:
        step = None if job.step is None else _filled("step", str(job.step), match)
        if step is not None and not step.isdecimal():
            raise BridgeError(f'step: it must be a number or "{{step}}", not {job.step!r}.')
        destination = base / local_path(_filled("destination", job.destination, match))
        like = job.like and located(_filled("like", job.like, match))
        yield Conversion(
            match,
            destination,
            job.to,
            like,
            options,
            int(step) if step else None,
            job.item,
            job.max_memory,
            job.overwrite,
        )


def _filled(field: str, template: str, match: str) -> str:
    name = Path(match).name
    values = {"name": name, "stem": Path(match).stem}
    if numbers := re.findall(r"[0-9]+", name):
        values["step"] = str(int(numbers[-1]))

    def value(found: re.Match[str]) -> str:
        if found[1] not in values:
            reason = f"{name} has no number" if found[1] == "step" else "there are only {name}, {stem} and {step}"
            raise BridgeError(f"{field}: {found[0]} cannot be filled in: {reason}.")
        return values[found[1]]

    return re.sub(r"\{([^{}]*)\}", value, template)
