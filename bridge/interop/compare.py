"""`compare`: where a Flax model first departs from its torch twin, and why."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from bridge.core.errors import InvalidType
from bridge.core.tree import slashed
from bridge.interop.comparing.alignment import Error, Tolerance
from bridge.interop.comparing.calls import for_jax
from bridge.interop.comparing.counterparts import Counterparts
from bridge.interop.comparing.explanations import explained, notes_on
from bridge.interop.comparing.flax_run import Caller, FlaxRun, runnable
from bridge.interop.comparing.steps import CONVOLUTIONS, Step, lined_up, without_harmless
from bridge.interop.comparing.torch_run import TorchRun
from bridge.interop.infer_rules import infer_rules
from bridge.pipeline import measures
from bridge.reports.comparison import Comparison, ModuleEntry, Verdict
from bridge.rules.rule_lists import Rules, collect, of_kind
from bridge.rules.statements import Rule
from bridge.types import RulesLike


def compare(
    torch_module: nn.Module,
    flax_model: Any,
    *inputs: Any,
    rules: RulesLike = (),
    atol: float = 1e-4,
    rtol: float = 1e-4,
    kwargs: Mapping[str, Any] | None = None,
    flax_call: Callable[..., Any] | None = None,
) -> Comparison:
    """Run a torch model and its Flax twin on the same inputs, and find the first module whose output differs.

    Modules are paired through the rules, and their outputs are compared with allowance for the order of channels, for
    head axes, and for what the rules reorder. A module that differs is run again in torch on Flax's inputs, which tells
    whether it is wrong or was only given wrong inputs. At the first difference, the usual causes are tried.

    Both models run without gradients, torch's and NNX's in evaluation mode, and neither is changed. All activations are
    kept in memory, so use a short input.

    Args:
        torch_module: The torch model, with its weights.
        flax_model: The Flax model, with its converted weights: an NNX module, a Linen module that is bound to its
            variables or in a pair with them, or a function or object that applies one. Of any other function, only the
            result is compared.
        *inputs: The arguments of both models, as torch's takes them. Their arrays may be torch's, JAX's or NumPy's.
            If the model begins with a convolution and Flax's wants its channels last, they are moved.
        rules: The rules that converted the weights. With none, a draft of them is used.
        atol: The absolute tolerance.
        rtol: The relative tolerance. It is taken of torch's value, or of the output's median size if that is larger.
        kwargs: Keyword arguments for both models.
        flax_call: How to call the Flax model, where its arguments differ: a function of the model and the inputs.

    Returns:
        A `Comparison`, which prints as a table, and in a notebook also as a plot. A difference is not an error.

    Raises:
        BridgeError: If a model is of the wrong kind or has no values, or the rules cannot be read. What a model itself
            raises is passed on.

    Examples:
        >>> import bridge, torch
        >>> from flax import nnx
        >>> theirs = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))
        >>> ours = nnx.Sequential(nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0)))
        >>> rule = bridge.Rule("0.weight", "layers/0/kernel")  # which lacks "o i -> i o"
        >>> ours = bridge.to_jax(theirs, like=ours, rules=rule)
        >>> result = bridge.compare(theirs, ours, torch.randn(2, 4), rules=rule)
        >>> result.ok, result.first, result.cause
        (False, '0', 'transpose')
    """
    if not isinstance(torch_module, nn.Module):
        raise InvalidType(f"compare runs a torch.nn.Module, and got a {type(torch_module).__name__}.")
    measures.Tolerance(atol, rtol)  # raises for the values that `diff` refuses too
    model = runnable(flax_model)
    statements = collect(rules)
    tolerance = Tolerance(atol, rtol)
    run = TorchRun(torch_module, inputs, kwargs or {})

    modules = {call.name: call.module for call in run.calls if call.call.outputs}
    attempts = []
    for flax in _flax_runs(model, flax_call or _call, run, inputs, kwargs or {}):
        counterparts = _counterparts(torch_module, flax, statements)
        steps = lined_up(run, flax, counterparts.of(modules) if counterparts else {}, tolerance)
        if steps[0].has_same_input():
            return _comparison(steps, counterparts)
        attempts.append((steps, counterparts))
    return _comparison(*attempts[0])


def _call(model: Any, *inputs: Any, **kwargs: Any) -> Any:
    return model(*inputs, **kwargs)


def _flax_runs(
    model: Any, caller: Caller, run: TorchRun, inputs: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[FlaxRun]:
    """The runs that succeed: with the channels last if torch begins with a convolution, and as given."""
    first = next(call for call in run.calls if call.call.outputs or not call.name)
    errors = []
    orders = [True, False] if isinstance(first.module, CONVOLUTIONS) else [False]
    for channels_last in orders:
        try:
            flax = FlaxRun(model, caller, *for_jax((tuple(inputs), dict(kwargs)), channels_last))
        except Exception as error:  # the model's own, which it may have raised only for the order of the channels
            errors.append(error)
            continue
        yield flax
    if len(errors) == len(orders):
        errors[0].add_note("The Flax model raised this in bridge.compare. If it takes other arguments, pass flax_call.")
        raise errors[0]


def _counterparts(module: nn.Module, flax: FlaxRun, rules: Rules) -> Counterparts | None:
    if flax.state is None or (flax.is_linen and not flax.state):
        return None
    if not of_kind(rules, Rule):
        with warnings.catch_warnings(action="ignore"):  # of the draft's guesses, which the comparison itself tests
            rules = infer_rules(module, flax.state, rules=rules, partial=True)
    return Counterparts(module, flax, rules)


def _comparison(steps: Sequence[Step], counterparts: Counterparts | None) -> Comparison:
    errors = [step.error_of(step.torch.outputs) for step in steps]
    verdicts = without_harmless(steps, [step.verdict(error) for step, error in zip(steps, errors, strict=True)])
    entries = tuple(map(_entry, steps, errors, verdicts))
    notes = list(notes_on(steps, errors[-1]))
    index = next((index for index, verdict in enumerate(verdicts) if verdict.is_fault), None)
    if index is None:
        return Comparison(True, None, None, "", entries, tuple(notes))

    cause, explanation = explained(steps, index, verdicts[index], counterparts)
    if verdicts[-1] is Verdict.SAME:
        notes.append("The outputs of the whole models agree all the same.")
    return Comparison(False, steps[index].name, cause.name if cause else None, explanation, entries, tuple(notes))


def _entry(step: Step, error: Error | None, verdict: Verdict) -> ModuleEntry:
    paths = ", ".join(map(slashed, step.counterpart.paths))
    absolute, relative = (error.absolute, error.relative) if error else (math.inf, math.inf)
    return ModuleEntry(step.name, paths, str(verdict), absolute, relative)
