"""Lines the calls of the two models up, and judges each: is the module wrong, or was it only given wrong inputs?"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from bridge.core.tree import KeyPath
from bridge.interop.comparing.alignment import Error, Features, Freedom, Tolerance, closest, fits
from bridge.interop.comparing.calls import Call, floats
from bridge.interop.comparing.counterparts import Counterpart
from bridge.interop.comparing.flax_run import FlaxRun, Path
from bridge.interop.comparing.results import Results, paired_results
from bridge.interop.comparing.torch_run import TorchRun
from bridge.pytorch.names import ancestors
from bridge.reports.comparison import Verdict

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_WHOLE_MODEL = Counterpart(((),), Features(), Features())


@dataclass
class Step:
    """One call of a torch module, with the same call of its counterpart.

    Attributes:
        run: The torch model's run.
        position: The call's place in that.
        counterpart: The Flax module.
        flax: Its call.
        is_leaf: Whether no module inside it has a counterpart.
        tolerance: What counts as the same.
    """

    run: TorchRun
    position: int
    counterpart: Counterpart
    flax: Call
    is_leaf: bool
    tolerance: Tolerance

    @property
    def name(self) -> str:
        """Torch's name for the module."""
        return self.run.calls[self.position].name

    @property
    def module(self) -> nn.Module:
        """The torch module."""
        return self.run.calls[self.position].module

    @property
    def torch(self) -> Call:
        """Its call."""
        return self.run.calls[self.position].call

    def error_of(self, outputs: Sequence[np.ndarray]) -> Error | None:
        """How far Flax's output is from the first of these."""
        if not outputs:
            return None
        expected = floats(list(outputs))[0]
        aligned = closest(expected, floats(self.flax.outputs), self.tolerance, self.counterpart.outputs)
        return aligned.error if aligned else None

    def agrees_with(self, outputs: Sequence[np.ndarray]) -> bool:
        """Whether these outputs of the torch module are Flax's."""
        error = self.error_of(outputs)
        return error is not None and error.is_tolerated

    def flax_inputs(self) -> list[np.ndarray]:
        """The torch call's inputs, with Flax's values wherever Flax had such an input."""
        inputs = []
        for expected in self.torch.inputs:
            is_float = expected.dtype.kind in "fc"
            alike = [array for array in self.flax.inputs if (array.dtype.kind in "fc") == is_float]
            aligned = closest(expected, alike, self.tolerance, self.counterpart.inputs)
            inputs.append(aligned.array if aligned else expected)
        return inputs

    def has_same_input(self) -> bool:
        """Whether the first input of the two calls is the same, as far as can be told."""
        if not self.torch.inputs:
            return True
        return self.tolerance.error(self.torch.inputs[0], self.flax_inputs()[0]).is_tolerated

    def has_same_rows(self) -> bool:
        """Whether each feature of the first input has the same values in the two calls, in whatever order."""
        if not self.torch.inputs:
            return True
        ours = _sorted_columns(self.torch.inputs[0])
        theirs = _sorted_columns(self.flax_inputs()[0])
        return self.tolerance.error(ours, theirs).is_tolerated

    def replayed(self, weights: Mapping[str, Tensor] | None = None) -> list[np.ndarray]:
        """What the torch module makes of Flax's inputs, with these weights in the place of its own."""
        with suppress(Exception):  # it is the user's code, on arguments that it was not written for
            return self.run.alone(self.position, self.flax_inputs(), weights)
        return []

    def verdict(self, error: Error | None) -> Verdict:
        """What is to be said of a call with this error."""
        if error is not None and error.is_tolerated:
            return Verdict.SAME
        if not self.name and not self.is_leaf:
            return Verdict.WRONG
        is_right = self.agrees_with(self.replayed()) if self.is_leaf else not self.has_same_input()
        return Verdict.WRONG_INPUTS if is_right else Verdict.WRONG


def _sorted_columns(array: np.ndarray) -> np.ndarray:
    return np.sort(array.reshape(-1, array.shape[-1]), axis=0) if array.ndim and array.size else array


@dataclass
class WholeStep(Step):
    """The call of the whole models, all of whose results count.

    Attributes:
        results: Flax's results, by their paths.
    """

    results: Results

    @property
    def _freedom(self) -> Freedom:
        has_channels = any(isinstance(call.module, CONVOLUTIONS) for call in self.run.calls)
        return Freedom.CHANNELS_LAST if has_channels else Freedom.NONE

    @property
    def pairs(self) -> dict[KeyPath, KeyPath]:
        """The path of Flax's result for each of torch's that has one."""
        return paired_results(self.run.results, self.results, self._freedom)

    def error_of(self, outputs: Sequence[np.ndarray]) -> Error | None:
        """The largest error of the results that both models have. None, if there are none, or one has another shape."""
        if not outputs:
            return None
        ours = dict(zip(self.run.results, outputs, strict=False))
        errors = []
        for path, other in self.pairs.items():
            aligned = closest(
                ours[path], [self.results[other]], self.tolerance, self.counterpart.outputs, self._freedom
            )
            if aligned is None:
                return None
            errors.append(aligned.error)
        return max(errors, default=None)


def lined_up(run: TorchRun, flax: FlaxRun, counterparts: Mapping[str, Counterpart], tolerance: Tolerance) -> list[Step]:
    """A step for each of torch's calls that Flax has made too, in running order. The last is the whole model's.

    A Flax module's calls go to torch's in turn, which pairs a scanned layer, and an embedding that is also the head.
    """
    waiting = {path: list(calls) for path, calls in flax.calls.items()}
    paired: dict[int, Call] = {}
    for position, (name, _, _, ours) in enumerate(run.calls[:-1]):
        if name in counterparts and ours.outputs:
            theirs = _next_call(floats(ours.outputs)[0], counterparts[name].paths, waiting)
            if theirs:
                paired[position] = theirs
    outer = {ancestor for position in paired for ancestor in ancestors(run.calls[position].name)}
    steps = []
    for position, theirs in paired.items():
        name = run.calls[position].name
        steps.append(Step(run, position, counterparts[name], theirs, name not in outer, tolerance))
    call = Call(flax.inputs, list(flax.results.values()))
    counterpart = counterparts.get("", _WHOLE_MODEL)
    return [*steps, WholeStep(run, len(run.calls) - 1, counterpart, call, not steps, tolerance, flax.results)]


def _next_call(expected: np.ndarray, paths: Sequence[Path], waiting: Mapping[Path, list[Call]]) -> Call | None:
    """Take the first call of a Flax module that has an output like `expected`."""
    if len(paths) > 1:
        return _joined(expected, [waiting[path].pop(0) for path in paths if waiting[path]])
    calls = waiting[paths[0]]
    for index, call in enumerate(calls):
        if any(fits(expected.shape, output) for output in call.outputs):
            return calls.pop(index)
    return None


def _joined(expected: np.ndarray, parts: Sequence[Call]) -> Call | None:
    """The calls of the layers that torch has fused, as one."""
    outputs = [part.outputs[0] for part in parts]
    if not expected.size or sum(output.size for output in outputs) != expected.size:
        return None
    rows = [output.reshape(*expected.shape[:-1], -1) for output in outputs]
    return Call(parts[0].inputs, [np.concatenate(rows, axis=-1)])


def without_harmless(steps: Sequence[Step], verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Clear the differences that come only of how the two models are written.

    A block whose difference reaches no later layer ends elsewhere in one of them, as when that adds the residual
    outside it. A layer that is right, in a model that is right, may have taken the same rows in another order.
    """
    if verdicts[-1] is Verdict.SAME:
        verdicts = [
            Verdict.HARMLESS if verdict is Verdict.WRONG_INPUTS and step.has_same_rows() else verdict
            for step, verdict in zip(steps, verdicts, strict=True)
        ]
    cleared = list(verdicts)
    reaches_a_layer = True
    for index in reversed(range(len(steps))):
        step, verdict = steps[index], verdicts[index]
        if step.is_leaf or not step.name:
            reaches_a_layer = verdict.is_fault and not (step.name and step.has_same_input())
        elif verdict.is_fault and not reaches_a_layer and not _holds_a_difference(index, steps, verdicts):
            cleared[index] = Verdict.HARMLESS
    return cleared


def _holds_a_difference(index: int, steps: Sequence[Step], verdicts: Sequence[Verdict]) -> bool:
    inside = [number for number in range(index) if steps[index].name in ancestors(steps[number].name)]
    return any(steps[number].is_leaf and verdicts[number].is_fault for number in inside)
