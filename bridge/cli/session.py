"""What surrounds every command: the ranks of torchrun, signals, and where results and errors go."""

import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer

from bridge.core.errors import BridgeError
from bridge.core.ranks import Ranks
from bridge.core.remedies import Dialect, speaking
from bridge.core.text import printable


def _complain(kind: str, message: object) -> None:
    text = str(message) if isinstance(message, BridgeError) else printable(str(message))
    print(f"{kind}: {text}", file=sys.stderr)


@contextmanager
def session(shared: bool = False, dialect: Dialect = Dialect.COMMAND) -> Iterator[Ranks]:
    """If the work can be `shared` and torchrun started this process, the team is its ranks."""
    warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that staged output is removed
    try:
        with speaking(dialect), _ranks(shared) as ranks:
            yield ranks
    except BrokenPipeError:
        raise typer.Exit(1) from None
    except (BridgeError, OSError, MemoryError) as error:
        _complain("error", error if str(error) else "out of memory")
        raise typer.Exit(1) from None


@contextmanager
def _ranks(shared: bool) -> Iterator[Ranks]:
    if not (shared and _is_one_of_several_ranks()):
        yield Ranks()
        return
    import torch.distributed as dist

    from bridge.pytorch.process_groups import GroupRanks

    dist.init_process_group("gloo")
    try:
        yield GroupRanks(dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def _is_one_of_several_ranks() -> bool:
    """A cluster's shell may export a job's size and address. Only a launcher marks each process that it starts."""
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ or "LOCAL_RANK" in os.environ
    return is_launched and "MASTER_ADDR" in os.environ and int(os.environ.get("WORLD_SIZE") or 1) > 1


def show(result: Any, as_json: bool, ranks: Ranks, warnings: Sequence[str] = ()) -> None:
    """Print a result on the first rank, and exit with 1 if it is not ok.

    The result has its `warnings` among its notes. They go to stderr as well, unless a person is reading stdout.
    """
    if ranks.rank == 0 and (as_json or not sys.stdout.isatty()):
        for warning in warnings:
            _complain("warning", warning)
    if ranks.rank == 0 and as_json:
        print(result.to_json())
    elif ranks.rank == 0:
        from rich.console import Console

        Console(width=None if sys.stdout.isatty() or "COLUMNS" in os.environ else 200).print(result, crop=False)
    if not getattr(result, "ok", True):
        sys.stdout.flush()
        ranks.all_gather(None)  # torchrun stops every rank as soon as one fails, and the first has to print before that
        raise typer.Exit(1)
