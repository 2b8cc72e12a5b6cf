"""What surrounds every command: the ranks of torchrun, signals, and where results and errors go."""

import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from bridge.core.errors import BridgeError
from bridge.core.team import Team
from bridge.reports.sheet import printable


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {printable(str(message), keep=chr(10))}", file=sys.stderr)


@contextmanager
def session(shared: bool = False) -> Iterator[Team]:
    """If the work can be `shared` and torchrun started this process, the team is its ranks."""
    warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that staged output is removed
    try:
        if shared and int(os.environ.get("WORLD_SIZE") or 1) > 1 and "MASTER_ADDR" in os.environ:
            import torch.distributed as dist

            from bridge.pytorch.teams import GroupTeam

            dist.init_process_group("gloo")
            try:
                yield GroupTeam(dist.group.WORLD)
            finally:
                dist.destroy_process_group()
        else:
            yield Team()
    except (BridgeError, OSError, MemoryError) as error:
        if not isinstance(error, BrokenPipeError):
            _complain("error", str(error) or "out of memory")
        raise typer.Exit(1) from None


def show(result: Any, as_json: bool, team: Team) -> None:
    """Print a result on the first rank, and exit with 1 if it is not ok."""
    if team.rank == 0 and as_json:
        print(result.to_json())
    elif team.rank == 0:
        from rich.console import Console

        Console(width=None if sys.stdout.isatty() or "COLUMNS" in os.environ else 200).print(result)
    if not getattr(result, "ok", True):
        sys.stdout.flush()
        team.exchange(None)  # torchrun stops every rank as soon as one fails, and the first has to print before that
        raise typer.Exit(1)
