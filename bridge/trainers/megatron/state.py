"""From Megatron's sharded and common entries to the whole state, and back."""

from collections.abc import Mapping
from typing import Any

from bridge.core.elementwise import cast
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.core.tree import dotted, flatten, is_empty
from bridge.core.values import Pickled
from bridge.formats.dcp import OBJECT_KEY
from bridge.formats.pickles.emit import instance
from bridge.formats.pickles.inert import Record
from bridge.formats.pickles.opaque import Unopened
from bridge.planning.clock import MODEL, OPTIMIZER
from bridge.trainers.megatron import ARGS, OBJECTS, SCHEDULER, WRAPPER, optimizer

_OPTIMIZER = "optimizer"
_SCHEDULER = "opt_param_scheduler"
_NAMESPACE = "argparse.Namespace"
_MODEL_COMMON = "model_common"  # what the model's state dict had that was not sharded
_WHOLE_KEYS = {_SCHEDULER: SCHEDULER, MODEL: _MODEL_COMMON}


class WholeState:
    """One checkpoint. The common state keeps its keys, but for the optimizer's and the scheduler's.

    Attributes:
        tree: Its whole state.
        notes: Warnings of how it was read.
    """

    def __init__(self, sharded: Mapping[str, Any], common: Mapping[str, Any], where: object) -> None:
        taken = [key for key in (OPTIMIZER, SCHEDULER, OBJECTS, WRAPPER, _MODEL_COMMON) if key in common]
        if taken:
            raise BridgeError(
                f"{where} has its own {listed(taken)}, and the whole state needs that key. Read it without whole."
            )
        in_optimizer = {key: entry for key, entry in sharded.items() if optimizer.is_its_key(key)}
        others = {key: entry for key, entry in sharded.items() if key not in in_optimizer}
        objects = {key: entry for key, entry in others.items() if OBJECT_KEY.fullmatch(key)}
        self._weights = {key: entry for key, entry in others.items() if key not in objects}

        self.tree: dict[str, Any] = {MODEL: self._weights}
        self.notes = _decay_warnings(common.get(_SCHEDULER), where)
        self._optimizer = None
        if in_optimizer or _OPTIMIZER in common:
            self._optimizer = optimizer.Optimizer(in_optimizer, common.get(_OPTIMIZER), self._weights, where)
            self.tree[MODEL] = self._weights | self._optimizer.masters()
            self.tree[OPTIMIZER] = self._optimizer.state_dict()
            if wrapper := self._optimizer.wrapper():
                self.tree[WRAPPER] = wrapper
        self.tree |= {_WHOLE_KEYS.get(key, key): value for key, value in common.items() if key != _OPTIMIZER}
        self._arguments = _fields_of(common.get(ARGS))
        if self._arguments is not None:
            self.tree[ARGS] = self._arguments
        if objects:
            self.tree[OBJECTS] = objects

    def as_saved(self, tree: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The DCP's entries and the common state, for another state of this one's structure."""
        self._check_is_complete(tree)
        rest = dict(tree)
        model = rest.pop(MODEL, {})
        sharded = {name: _in_dtype_of(self._weights.get(name), weight) for name, weight in model.items()}
        sharded |= rest.pop(OBJECTS, {})
        if self._optimizer:
            optim = rest.pop(OPTIMIZER, {})
            wrapper = rest.pop(WRAPPER, {})
            entries, rest[_OPTIMIZER] = self._optimizer.as_saved(model, optim, wrapper)
            sharded |= entries
        if self._arguments is not None and ARGS in rest:
            rest[ARGS] = instance(_NAMESPACE, **rest[ARGS])
        own_keys = {whole: own for own, whole in _WHOLE_KEYS.items()}
        return sharded, {own_keys.get(key, key): value for key, value in rest.items()}

    def _check_is_complete(self, tree: Mapping[str, Any]) -> None:
        needed = {key: self.tree[key] for key in (MODEL, SCHEDULER, WRAPPER, "iteration") if key in self.tree}
        present = flatten(tree)
        missing = [dotted(path) for path, leaf in flatten(needed).items() if not is_empty(leaf) and path not in present]
        missing += [key for key in self.tree.get(OBJECTS, ()) if key not in tree.get(OBJECTS, ())]
        if missing:
            raise BridgeError(
                f"Megatron cannot resume without {listed(missing)}. Do not leave that out, or Keep like's."
            )


def _in_dtype_of(like: Any, weight: Any) -> Any:
    """A master weight, rounded as the model holds it."""
    return cast(weight, like.dtype) if isinstance(like, LazyTensor) and isinstance(weight, LazyTensor) else weight


def _fields_of(arguments: Any) -> dict[str, Any] | None:
    """The attributes of a Namespace, since counters are among them. Those of unknown classes stay unopened."""
    if isinstance(arguments, Pickled) and arguments.name == _NAMESPACE:
        return dict(arguments.state or {})
    if isinstance(arguments, Unopened) and isinstance(arguments.node, Record) and arguments.node.name == _NAMESPACE:
        return {name: arguments.interpret(node) for name, node in arguments.node.fields.items()}
    return None


def _decay_warnings(scheduler: Any, where: object) -> list[str]:
    if not isinstance(scheduler, Mapping) or scheduler.get("start_wd") == scheduler.get("end_wd"):
        return []
    return [
        f"The scheduler of {where} also moves the weight decay. The optimizer's groups have only its present value."
    ]
