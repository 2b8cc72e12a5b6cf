"""The `statebridge` command."""

from bridge.cli.commands import main

__all__ = ["main"]
