"""The optimizers that we know. Each is one entry: how to recognise it, its slots, and what computes it in Optax."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from bridge.core.errors import BridgeError
from bridge.mapping.moves import WEIGHT, Scaling


class Slot(NamedTuple):
    field: str  # in Optax's state
    scaling: Scaling


@dataclass(frozen=True)
class Algorithm:
    """`build(optax, own, g)` gives the transformation, without `maximize` and coupled decay. `own` is the module of our
    transformations, and `g` has the group's keys as attributes, with `lr` perhaps a schedule, `decoupled` as the
    weight decay if it is of that kind, and `fresh` if no step was taken."""

    name: str
    marks: str  # keys that its param_groups have
    slots: Mapping[str, Slot]
    build: Callable[[Any, Any, Any], Any]
    has_step: bool = True
    always_decoupled: bool = False
    approximate: str = ""
    count: int | None = None  # what Optax's own count must be, whatever the step


FIRST, SECOND = Scaling(-1), Scaling(-2)
_MOMENTS = {"exp_avg": Slot("mu", FIRST), "exp_avg_sq": Slot("nu", SECOND)}
MASTER = "master_param"


def _descend(optax: Any, g: Any, *direction: Any) -> Any:
    decay = [optax.add_decayed_weights(g.decoupled)] if g.decoupled else []
    return optax.chain(*direction, *decay, optax.scale_by_learning_rate(g.lr))


def _sgd(optax: Any, own: Any, g: Any) -> Any:
    sgd = optax.sgd(g.lr, g.momentum or None, g.nesterov)
    if not (g.momentum and g.dampening):
        return sgd
    return optax.chain(own.dampen_after_first_step(g.dampening) if g.fresh else optax.scale(1 - g.dampening), sgd)


def _adam(optax: Any, own: Any, g: Any) -> Any:
    if getattr(g, "amsgrad", False):
        return _descend(optax, g, own.scale_by_amsgrad(*g.betas, g.eps))
    if not getattr(g, "bias_correction", True):
        return _descend(optax, g, own.scale_by_uncorrected_adam(*g.betas, g.eps))
    if g.decoupled is None:
        return optax.adam(g.lr, *g.betas, g.eps)
    return optax.adamw(g.lr, *g.betas, g.eps, weight_decay=g.decoupled)


def _rmsprop(optax: Any, own: Any, g: Any) -> Any:
    # optax.rmsprop would put the learning rate inside the momentum, which differs under a schedule.
    scale = (optax.scale_by_stddev if g.centered else optax.scale_by_rms)(g.alpha, g.eps, eps_in_sqrt=False)
    return own.counted(_descend(optax, g, scale, *[optax.trace(g.momentum)] * bool(g.momentum)))


def _muon(optax: Any, own: Any, g: Any) -> Any:
    rms = 0.2 if g.adjust_lr_fn == "match_rms_adamw" else None
    settings = {"nesterov": g.nesterov, "weight_decay": g.decoupled, "consistent_rms": rms}
    return optax.contrib.muon(g.lr, tuple(g.ns_coefficients), g.ns_steps, g.momentum, g.eps, **settings)


# The first entry that fits is taken, so an entry comes before any whose marks are a subset of its own.
ALGORITHMS = [
    Algorithm("SGD", "momentum dampening nesterov", {"momentum_buffer": Slot("trace", FIRST)}, _sgd, has_step=False),
    Algorithm("Adam", "betas eps weight_decay amsgrad", _MOMENTS | {"max_exp_avg_sq": Slot("nu_max", SECOND)}, _adam),
    Algorithm("FusedAdam", "betas eps weight_decay bias_correction", _MOMENTS | {MASTER: Slot("", WEIGHT)}, _adam),
    Algorithm(
        "NAdam",
        "betas eps momentum_decay",
        _MOMENTS,
        lambda optax, own, g: _descend(optax, g, own.scale_by_nadam(*g.betas, g.eps, g.momentum_decay, g.scalars)),
    ),
    Algorithm(
        "RAdam",
        "betas eps decoupled_weight_decay foreach differentiable",
        _MOMENTS,
        lambda optax, own, g: _descend(optax, g, own.scale_by_radam(*g.betas, g.eps)),
    ),
    Algorithm(
        "Adamax",
        "betas eps weight_decay foreach differentiable",
        {"exp_avg": Slot("mu", FIRST), "exp_inf": Slot("nu", Scaling(-1, magnitude=True))},
        lambda optax, own, g: optax.adamax(g.lr, *g.betas, g.eps),
    ),
    Algorithm(
        "RMSprop",
        "alpha eps momentum centered",
        {"square_avg": Slot("nu", SECOND), "grad_avg": Slot("mu", FIRST), "momentum_buffer": Slot("trace", Scaling(0))},
        _rmsprop,
    ),
    Algorithm(
        "Adagrad",
        "lr_decay eps initial_accumulator_value",
        {"sum": Slot("sum_of_squares", SECOND)},
        lambda optax, own, g: _descend(optax, g, own.scale_by_adagrad(g.initial_accumulator_value, g.eps, g.lr_decay)),
    ),
    Algorithm(
        "Adadelta",
        "rho eps",
        {"square_avg": Slot("e_g", SECOND), "acc_delta": Slot("e_x", Scaling(2))},
        lambda optax, own, g: own.counted(optax.adadelta(g.lr, g.rho, g.eps)),
    ),
    Algorithm(
        "Rprop",
        "etas step_sizes",
        {"prev": Slot("prev", FIRST), "step_size": Slot("step_size", Scaling(1, magnitude=True))},
        lambda optax, own, g: own.rprop(g.base_lr, *g.etas, *g.step_sizes),
    ),
    Algorithm(
        "Adafactor",
        "beta2_decay eps d",
        {"variance": Slot("v", SECOND), "row_var": Slot("v_row", SECOND), "col_var": Slot("v_col", SECOND)},
        lambda optax, own, g: own.adafactor(g.lr, g.beta2_decay, g.eps[1], g.d, g.decoupled),
        always_decoupled=True,
        approximate="Optax has no counterpart of torch's eps1 clamp, which matters for very small gradients",
    ),
    Algorithm(
        "Muon",
        "momentum ns_coefficients ns_steps",
        {"momentum_buffer": Slot("mu", FIRST)},
        _muon,
        has_step=False,
        always_decoupled=True,
        approximate="torch orthogonalises in bfloat16; a count of a million turns off Optax's bias correction",
        count=10**6,
    ),
]
SCALARS = ("step", "mu_product")
FIELDS = {slot.field for algorithm in ALGORITHMS for slot in algorithm.slots.values() if slot.field}
_REASONS = {
    "lambd": "ASGD's running average has no place in Optax",
    "history_size": "LBFGS keeps one history across all parameters",
    "max_grad_norm": "LAMB is not in the table of optimizers",
}


def identify(group: Mapping[str, Any] | None, slots: Collection[str]) -> Algorithm:
    """The algorithm of a parameter with these slots, in this group. With no group, the slots alone must tell."""
    reason = next((reason for key, reason in _REASONS.items() if key in (group or ())), None)
    for algorithm in () if reason else ALGORITHMS:
        marked = group is None or set(algorithm.marks.split()) <= group.keys()
        if marked and set(slots) <= {*algorithm.slots, *SCALARS}:
            return algorithm
    reason = reason or f"no known optimizer has the slots {sorted(slots)} and the settings {sorted(group or ())}"
    raise BridgeError(f"It cannot go to or from Optax: {reason}. Convert it without like, to keep torch's shape.")


def scaling_of(group: Mapping[str, Any] | None, slots: Collection[str], slot: str) -> Scaling | None:
    try:
        return identify(group, slots).slots[slot].scaling
    except (BridgeError, KeyError):
        return None
