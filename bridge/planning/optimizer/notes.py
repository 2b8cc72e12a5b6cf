"""Warnings of how an optimizer's state was read."""

from bridge.planning.context import PlanContext


def add_note(context: PlanContext, note: str) -> None:
    """The way back reads a state as the way there did, and that has given the warning already."""
    if not context.request.undoing:
        context.builder.warn(note)
