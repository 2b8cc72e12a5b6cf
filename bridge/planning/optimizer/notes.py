"""Warnings of how an optimizer's state was read."""

from bridge.planning.context import PlanContext


def add_note(context: PlanContext, note: str) -> None:
    """Warn, unless the plan undoes a conversion, which read the state in the same way and has warned already."""
    if not context.request.undoing:
        context.builder.warn(note)
