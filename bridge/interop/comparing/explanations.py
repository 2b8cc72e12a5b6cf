"""Puts the first difference, and what could not be compared, into words."""

from collections.abc import Iterator, Sequence

import torch

from bridge.core.text import folded_lines, listed
from bridge.core.tree import dotted
from bridge.interop.comparing.alignment import Error
from bridge.interop.comparing.causes import Cause, cause_before, cause_inside
from bridge.interop.comparing.counterparts import Counterparts
from bridge.interop.comparing.steps import Step, WholeStep
from bridge.pytorch.names import ancestors
from bridge.reports.comparison import Verdict

_NO_CAUSE = "None of the usual causes fits."


def explained(
    steps: Sequence[Step], index: int, verdict: Verdict, counterparts: Counterparts | None
) -> tuple[Cause | None, str]:
    """The cause of a step's difference, if a usual one fits, and the sentences that tell of it."""
    step = steps[index]
    name = step.name or "The model"
    if step.is_leaf and verdict is Verdict.WRONG:
        cause = cause_inside(step, counterparts)
        advice = cause.advice if cause else _what_else_inside(step, steps)
        return cause, f"{name} is wrong: it gives another output for the same input. {advice}"
    if step.is_leaf and step.has_same_input():
        return None, f"{name} is right, and has enlarged a difference that was within the tolerance. Try a smaller one."

    previous = next((one for one in reversed(steps[:index]) if one.is_leaf), None)
    after = previous.name if previous else "the model's input"
    if step.is_leaf:
        block = ancestors(step.name)[-1] if step.name else ""
        place = f"{name} is right, but was given wrong inputs. Look in {block or 'the model'}, after {after}."
    else:
        place = f"{name} differs, and the layers compared in it do not. Look at what it does after {after}."
    cause = cause_before(step, counterparts)
    if cause:
        return cause, f"{place} {cause.advice}"
    unseen = _not_compared(steps, slice(previous.position if previous else 0, step.position))
    if unseen:
        return None, f"{place} {_NO_CAUSE} The fault may be in {unseen}, which was not compared."
    return None, f"{place} {_NO_CAUSE}"


def _what_else_inside(step: Step, steps: Sequence[Step]) -> str:
    is_scanned = any(one.counterpart.paths == step.counterpart.paths and one.name != step.name for one in steps)
    order = ", and that Flax runs its layers in torch's order" if is_scanned else ""
    return f"{_NO_CAUSE} Check its settings, such as padding, heads or training mode{order}."


def _not_compared(steps: Sequence[Step], positions: slice) -> str:
    """The layers with weights that ran at these positions, and have no step."""
    compared = {step.name for step in steps}
    calls = [call for call in steps[-1].run.calls[positions] if call.name not in compared]
    names = [call.name for call in calls if next(call.module.parameters(recurse=False), None) is not None]
    return listed(folded_lines(names), 10)


def notes_on(steps: Sequence[Step], whole_error: Error | None) -> Iterator[str]:
    """What could not be compared, or not well."""
    whole = steps[-1]
    assert isinstance(whole, WholeStep)
    unpaired = [dotted(path) for path in whole.run.results if path not in whole.pairs]
    if whole_error is None:
        ours = [array.shape for array in whole.run.results.values()]
        theirs = [array.shape for array in whole.results.values()]
        yield f"The models' outputs cannot be compared: torch's have the shapes {ours}, and Flax's {theirs}."
    elif unpaired:
        yield f"Flax returns nothing like these of torch's outputs: {listed(folded_lines(unpaired))}."
    if unseen := _not_compared(steps, slice(None)):
        yield f"Not compared, for want of a rule or of the same call in Flax: {unseen}."
    if any(parameter.dtype in (torch.bfloat16, torch.float16) for parameter in whole.module.parameters()):
        yield "The torch model computes in 16 bits, whose rounding exceeds the default tolerance. Compare its .float()."
