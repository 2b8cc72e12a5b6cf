"""Checks a state against a live model and its optimizers, and gets the parts of it that this rank needs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from bridge.core.box import Shape
from bridge.core.ranks import Ranks
from bridge.core.tree import KeyPath
from bridge.planning.template import Fit, Mismatch
from bridge.pytorch.hooks import LoadHooks
from bridge.pytorch.load_checks import MODEL, OPTIM, LoadChecks, check_tensor, is_tensor
from bridge.pytorch.optimizer_plan import OptimizerPlan, OptimizerState
from bridge.pytorch.pending import PendingTensors
from bridge.pytorch.reshard import TensorTarget
from bridge.pytorch.shards import SHARDED, LiveShards, collect_shards
from bridge.pytorch.tensors import HOST
from bridge.pytorch.training_state import TrainingState, parameters_of


class Targets(NamedTuple):
    """How the live tensors are sharded, by clean name: the model's entries, and the optimizers' parameters."""

    weights: dict[str, TensorTarget]
    parameters: dict[str, TensorTarget]

    @classmethod
    def of(cls, training: TrainingState, live: Mapping[str, Any], ranks: Ranks) -> "Targets":
        """The targets for a model whose entries are `live`. Collective."""
        weights = {name: value for name, value in live.items() if isinstance(value, torch.Tensor)}
        parameters = {}
        for optimizer in training.optimizers:
            for parameter in parameters_of(optimizer):
                if parameter not in training.flat_parts:
                    parameters[training.names[parameter]] = parameter

        sharded = {f"model.{name}": tensor for name, tensor in weights.items() if isinstance(tensor, SHARDED)}
        sharded |= {f"optim.{name}": tensor for name, tensor in parameters.items() if isinstance(tensor, SHARDED)}
        shards = collect_shards(sharded, ranks)
        return cls(
            {name: TensorTarget.of(tensor, shards.get(f"model.{name}")) for name, tensor in weights.items()},
            {name: TensorTarget.of(tensor, shards.get(f"optim.{name}")) for name, tensor in parameters.items()},
        )


class LoadPlan:
    """One rank's plan to load one state. Making it raises with every problem that shows without the tensors' data.

    Args:
        training: The model and its optimizers.
        state: The state, with its sharded tensors taken apart.
        live: The model's entries, by clean name.
        targets: How those and the optimizers' parameters are sharded.
        hooks: The model's load hooks, which answer for the entries that they cover.
        strict: Whether a name that only one side has is a problem.

    Attributes:
        problems: All that is wrong. The checks that need data add to it later.
    """

    def __init__(
        self,
        training: TrainingState,
        state: Mapping[str, Any],
        live: Mapping[str, Any],
        targets: Targets,
        hooks: LoadHooks,
        strict: bool,
    ) -> None:
        self._training = training
        self._live = live
        self._targets = targets
        self._hooks = hooks
        self._checks = LoadChecks(_template(training, live), strict)
        self.problems = self._checks.problems
        self._pending = PendingTensors(self.problems)
        self._fits: dict[str, Fit] = {}

        self._weights = self._plan_weights(state.get("model", {}))
        self._optimizer_states = self._plan_optimizers(state)
        self.problems.raise_any("Nothing was changed.")

    def fetch(self, ranks: Ranks) -> tuple[dict[str, Any], list[OptimizerState]]:
        """The new weights by clean name, and each optimizer's new state, or none if there is none. Collective."""
        return self._pending.fetch_into((self._weights, self._optimizer_states), ranks)

    def after_hooks(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """The value that each of the model's entries gets from the fetched `weights`, once its load hooks have run."""
        rehearsal = self._hooks.rehearse(weights)
        for module_name, error in rehearsal.failures.items():
            self.problems.add(f"model.{module_name}".rstrip("."), f"its load hooks fail on this state. {error}")
        self._checks.report(MODEL, rehearsal.unexpected, MODEL.unexpected, self._live.keys() - rehearsal.unexpected)
        self._checks.report(MODEL, rehearsal.missing, MODEL.missing, weights.keys() - rehearsal.missing)

        values = {name: value for name, value in weights.items() if not self._hooks.covers(name)}
        for name, value in rehearsal.values.items():
            if self._check_weight(name, value, rehearsal.shapes[name]):
                values[name] = value
        return values

    def narrows(self, name: str) -> bool:
        """Whether the value for one of the model's entries is cast to a dtype that is no wider than its own."""
        return name in self._fits and self._fits[name].narrows

    def _plan_weights(self, given: Mapping[str, Any]) -> dict[str, Any]:
        self._checks.match_names(MODEL, given, is_exempt=self._hooks.covers)
        weights = {}
        for name, value in given.items():
            label = f"model.{name}"
            if self._hooks.needs_whole(name):
                device = HOST if isinstance(value, LiveShards) else None
                weights[name] = self._pending.copied(label, value, device)
            elif name not in self._live:
                continue
            elif name.endswith("_extra_state"):
                weights[name] = self._pending.copied(label, value)
            elif self._check_weight(name, value, tuple(self._live[name].size())):
                # A meta model keeps the tensors that it is given, and any other copies from them.
                target = self._targets.weights[name]
                weights[name] = self._pending.resharded(label, value, target, own_memory=self._training.is_meta)
        return weights

    def _check_weight(self, name: str, value: Any, shape: Shape) -> bool:
        """Whether `value` fits the model's entry of this name and shape. If not, that is a problem."""
        own = self._live.get(name, value)  # a load hook may give a module an entry that it did not have
        dtype = own.dtype if is_tensor(own) else torch.get_default_dtype()
        fit = check_tensor(value, shape, dtype)
        self._fits[name] = fit
        label = f"model.{name}"
        if fit.mismatch is Mismatch.KIND:
            self.problems.add(label, f"it is a {type(value).__name__}, not a tensor. Convert the state with to_torch.")
        elif fit.mismatch is Mismatch.SHAPE:
            self.problems.add(label, f"the state has {tuple(value.shape)}, and the model {shape}.")
        return fit.mismatch is None

    def _plan_optimizers(self, state: Mapping[str, Any]) -> list[OptimizerState]:
        if not self._training.optimizers:
            return []
        if self._training.is_meta:
            self.problems.add("model", "it is on the meta device. Call to_empty before you create the optimizer.")
            return []
        if not state.get("optim"):
            if self._checks.strict:
                self.problems.add("optim", "it is missing from the state. Pass no optimizer, or strict=False.")
            return []
        plan = OptimizerPlan(self._training, state["optim"], self._targets.parameters, self._checks, self._pending)
        return plan.states()


def _template(training: TrainingState, live: Mapping[str, Any]) -> dict[KeyPath, Any]:
    """All that a complete state fills: the model's entries, and the optimizers' parameters."""
    like: dict[KeyPath, Any] = {(MODEL.key, name): value for name, value in live.items()}
    for optimizer in training.optimizers:
        for parameter in parameters_of(optimizer):
            for name in training.names_of(parameter):
                like[OPTIM.key, name] = parameter
    return like
