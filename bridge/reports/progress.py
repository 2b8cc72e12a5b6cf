"""A progress bar in bytes, for a terminal or a notebook."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bridge.reports.sheet import size
from bridge.types import ProgressCallback

_QUIET_SECONDS = 0.5


@contextmanager
def shown(progress: bool | ProgressCallback | None) -> Iterator[ProgressCallback | None]:
    """The callback for a `progress` argument: its own, a bar if True, and by default a bar in notebooks only."""
    in_notebook = "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
    if callable(progress):
        yield progress
    elif progress is False or not (in_notebook or (progress and sys.stderr.isatty())):
        yield None
    else:
        with (_notebook_bar if in_notebook else _terminal_bar)() as callback:
            yield callback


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

    handle, last = display(HTML(""), display_id=True), time.monotonic()

    def update(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last > _QUIET_SECONDS:
            last = time.monotonic()
            handle.update(HTML(f'<progress value="{done}" max="{total}"></progress> {size(done)} of {size(total)}'))

    try:
        yield update
    finally:
        handle.update(HTML(""))
