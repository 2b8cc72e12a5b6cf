"""Warnings of how an optimizer's state was read."""

from bridge.mapping.crossing import Crossing


def add_note(crossing: Crossing, note: str) -> None:
    """The way back reads a state as the way there did, and that has given the warning already."""
    if not crossing.request.undoing:
        crossing.draft.notes[note] = None
