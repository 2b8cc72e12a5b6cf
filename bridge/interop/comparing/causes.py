"""Tries the usual causes at the first difference. One fits if making the same mistake in torch gives Flax's output."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from bridge.core.text import listed
from bridge.interop.comparing.counterparts import Counterparts
from bridge.interop.comparing.steps import Step
from bridge.interop.comparing.torch_run import Hook, TorchCall
from bridge.interop.inference.words import own_words

_EPSILON_NAMES = ("eps", "variance_epsilon", "epsilon", "norm_eps")
_EPSILONS = (1e-6, 1e-5, 1e-3, 1e-4, 1e-2, 1e-7, 1e-8, 1e-12)
_ACTIVATION = re.compile(r"e?lu|activation|tanh|sigmoid|mish|swish", re.IGNORECASE)
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu with approximate=True, which is Flax's default": partial(functional.gelu, approximate="tanh"),
    "gelu with approximate=False": functional.gelu,
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "no activation": lambda x: x,
}
_TO_HALVES = "(h d two) -> (h two d)"
_ROPE_ORDERS = (_TO_HALVES, "(h two d) -> (h d two)")


class Cause(NamedTuple):
    """A cause's short name, and the sentences that say what to do."""

    name: str
    advice: str


def cause_inside(step: Step, counterparts: Counterparts | None) -> Cause | None:
    """Why a module gives another output for the same input."""
    for attempt in (_transposed, _offset, _epsilon):
        if cause := attempt(step):
            return cause
    unlike = counterparts.unlike_weights(step.name, step.tolerance) if counterparts else []
    if not unlike:
        return None
    return Cause("weights", f"Flax's {listed(unlike)} is not what the rules make of torch's weights. Convert again.")


def cause_before(step: Step, counterparts: Counterparts | None) -> Cause | None:
    """Why a module that is right was given other inputs."""
    return _flattened(step) or _rope(step, counterparts) or _activation(step)


def _transposed(step: Step) -> Cause | None:
    for name, weight in step.module.named_parameters():
        for mistaken, fault in _rearranged(weight.detach()):
            if step.agrees_with(step.replayed({name: mistaken.contiguous()})):
                full_name = f"{step.name}.{name}".lstrip(".")
                return Cause("transpose", f"Flax has {full_name} {fault}. Correct its rule.")
    return None


def _rearranged(weight: torch.Tensor) -> Iterator[tuple[torch.Tensor, str]]:
    """What a weight amounts to under the wrong layouts that still give the right shape."""
    if weight.ndim < 2:
        return
    rows, columns, *window = weight.shape
    if rows == columns:
        yield weight.transpose(0, 1), "transposed"
    if not window and rows != columns:
        yield weight.reshape(columns, rows).T, "reshaped where it needs a transpose"
        yield weight.T.reshape(rows, columns), "transposed where it needs only a reshape"
    if len(window) > 1 and window == window[::-1]:
        yield weight.permute(0, 1, *range(weight.ndim - 1, 1, -1)), "with its height and width transposed"
    if window:
        yield weight.flip(list(range(2, weight.ndim))), "flipped along its window, which a rule's flip= undoes"


def _offset(step: Step) -> Cause | None:
    for name, weight in step.module.named_parameters():
        if weight.ndim != 1 or name.endswith("bias"):
            continue
        if step.agrees_with(step.replayed({name: weight + 1})):
            return Cause("1 + weight", "Flax's norm multiplies by 1 + weight. Lower its rule's offset by 1: offset=-1.")
        if step.agrees_with(step.replayed({name: weight - 1})):
            return Cause("1 + weight", "Torch's norm multiplies by 1 + weight. Raise its rule's offset by 1: offset=1.")
    return None


def _epsilon(step: Step) -> Cause | None:
    attribute = next((name for name in _EPSILON_NAMES if name in vars(step.module)), None)
    if attribute is None:
        return None
    own = getattr(step.module, attribute)
    errors = {}
    try:
        for epsilon in _EPSILONS:
            setattr(step.module, attribute, epsilon)
            errors[epsilon] = step.error_of(step.replayed())
    finally:
        setattr(step.module, attribute, own)
    fitting = {epsilon: error for epsilon, error in errors.items() if error and error.is_tolerated}
    if not fitting:
        return None
    best = min(fitting, key=fitting.__getitem__)
    own = torch.finfo(torch.float32).eps if own is None else own
    return Cause("epsilon", f"Flax's norm has an epsilon of about {best:g}, and torch's has {own:g}. Set it in Flax.")


def _flattened(step: Step) -> Cause | None:
    if not step.torch.inputs or not step.flax.inputs:
        return None
    ours = step.torch.inputs[0]
    if not ours.ndim or step.flax.inputs[0].size != ours.size:
        return None
    theirs = step.flax.inputs[0].reshape(ours.shape)
    *leading, features = ours.shape
    if step.counterpart.inputs.order is not None and step.tolerance.error(ours, theirs).is_tolerated:
        return Cause("flatten", "Both models flatten in the same order. Take the reordering out of its rule.")
    for channels in _divisors(features)[1:-1]:
        channels_last = ours.reshape(*leading, channels, -1).swapaxes(-1, -2).reshape(ours.shape)
        if step.tolerance.error(channels_last, theirs).is_tolerated:
            return Cause(
                "flatten",
                "Torch flattens with the channels first, and Flax with the channels last. Give its weight the "
                f'layout "o (c s) -> (s c) o", with sizes={{"c": {channels}}}.',
            )
    return None


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _rope(step: Step, counterparts: Counterparts | None) -> Cause | None:
    """RoPE's order shows as a reordering of the query's and the key's features, after any norm of them."""
    query, key = _last_called(step, "query"), _last_called(step, "key")
    if query is None or key is None:
        return None
    widths = [call.call.outputs[0].shape[-1] for call in (query, key)]
    features = None
    if query is key:  # and the value, fused
        widths = [widths[0] // 3]
        features = 2 * widths[0]
    head_sizes = [size for size in _divisors(math.gcd(*widths)) if size % 2 == 0 and size > 2]
    for head_size, (mistake, fix) in itertools.product(head_sizes, itertools.permutations(_ROPE_ORDERS)):
        hooks = dict.fromkeys([query.module, key.module], _reordering(mistake, head_size, features))
        if step.agrees_with(step.run.again(step.position, hooks)):
            is_reordered = counterparts is not None and counterparts.reorders(query.name)
            return Cause("rope", _rope_advice(fix, head_size, is_reordered))
    return None


def _last_called(step: Step, word: str) -> TorchCall | None:
    """The last call before the step of a module that has weights, and this word in its name."""
    return _last(step.run.calls[: step.position], lambda call: bool(call.call.outputs) and word in own_words(call.name))


def _rope_advice(fix: str, head_size: int, is_reordered: bool) -> str:
    fault = "The other RoPE order fits: one model pairs neighbouring features, and the other a head's halves."
    if is_reordered:
        return f"{fault} The rules reorder the query's and the key's rows already: take that out, or reverse it."
    return (
        f'{fault} In the rules for the query and the key, reorder the rows as "{fix}", with sizes='
        f'{{"two": 2, "d": {head_size // 2}}}. Their biases and norms need the same.'
    )


def _reordering(pattern: str, head_size: int, features: int | None) -> Hook:
    """A hook that reorders the first `features` of an output within each head, or all of them."""
    pairs = (head_size // 2, 2) if pattern == _TO_HALVES else (2, head_size // 2)

    def reorder(module: nn.Module, args: tuple, output: torch.Tensor) -> torch.Tensor:
        order = np.arange(output.shape[-1])
        order[:features] = order[:features].reshape(-1, *pairs).swapaxes(1, 2).ravel()
        return output[..., order]

    return reorder


def _activation(step: Step) -> Cause | None:
    earlier = step.run.calls[: step.position]
    found = _last(earlier, lambda call: not call.call.outputs and bool(_ACTIVATION.search(type(call.module).__name__)))
    if found is None:
        return None
    for description, function in _ACTIVATIONS.items():
        if step.agrees_with(step.run.again(step.position, {found.module: _applying(function)})):
            kind = type(found.module).__name__
            return Cause("activation", f"Where torch has {found.name}, a {kind}, Flax has {description}.")
    return None


def _applying(function: Callable[[torch.Tensor], torch.Tensor]) -> Hook:
    return lambda module, args, output: function(args[0])


def _last(calls: list[TorchCall], is_wanted: Callable[[TorchCall], bool]) -> TorchCall | None:
    return next(filter(is_wanted, reversed(calls)), None)
