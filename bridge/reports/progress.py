"""A progress bar in bytes, for a terminal or a notebook."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bridge.reports.table import size
from bridge.types import Progress, ProgressCallback

_QUIET_SECONDS = 0.5


@contextmanager
def shown(progress: Progress) -> Iterator[ProgressCallback | None]:
    """The callback for a `progress` argument: its own, a bar if True, and by default a bar in notebooks only."""
    if callable(progress):
        yield progress
    elif progress is not False and _in_notebook():
        with _notebook_bar() as callback:
            yield callback
    elif progress and sys.stderr.isatty():
        with _terminal_bar() as callback:
            yield callback
    else:
        yield None


def _in_notebook() -> bool:
    if "ipykernel" not in sys.modules:
        return False
    shell = sys.modules["IPython"].get_ipython()
    return hasattr(shell, "kernel")


@contextmanager
def _terminal_bar() -> Iterator[ProgressCallback]:
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = bars.BarColumn(), bars.DownloadColumn(True), bars.TransferSpeedColumn(), bars.TimeRemainingColumn()
    with bars.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def _notebook_bar() -> Iterator[ProgressCallback]:
    from IPython.display import HTML, display

    handle = display(HTML(""), display_id=True)
    last = time.monotonic()

    def update(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last > _QUIET_SECONDS:
            last = time.monotonic()
            bar = f'<progress value="{done}" max="{total}"></progress>'
            handle.update(HTML(f"{bar} {size(done)} of {size(total)}"))

    try:
        yield update
    finally:
        handle.update(HTML(""))
