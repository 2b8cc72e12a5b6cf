"""The optimizers that we know. Each is one entry: how to recognise it, its slots, and what computes it in Optax."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bridge.core.errors import BridgeError
from bridge.rules.bound_rules import WEIGHT, Scaling

SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "swa_lr")
# Keys of a group that do not change the update: how torch runs it, labels, and what schedulers note there.
BOOKKEEPING = (
    *("params", "param_names", "name", "group_name", "step", "foreach", "fused", "capturable", "differentiable"),
    *SCHEDULER_KEYS,
)
_COMMON = ("lr", "weight_decay", "maximize")


class Slot(NamedTuple):
    field: str  # in Optax's state
    scaling: Scaling
    switch: str = ""  # the setting that must be on for torch to keep this slot
    optional: bool = False  # whether torch can step without it, whatever the settings


class Setting(NamedTuple):
    """Where a group has one of Optax's hyperparameters."""

    key: str
    position: int | None = None  # if the group has a pair
    sign: int = 1
    caveat: str = ""

    def read(self, group: Mapping[str, Any]) -> float | None:
        """The value as Optax has it, if the group has a number there."""
        value = group.get(self.key)
        if self.position is not None:
            value = value[self.position] if isinstance(value, list | tuple) else None
        return self.sign * value if isinstance(value, int | float) else None


@dataclass(frozen=True)
class Algorithm:
    """`build(optax, own, g)` gives the transformation, without `maximize` and coupled decay. `own` is the module of our
    transformations, and `g` has the group's keys as attributes, with `lr` perhaps a schedule, `decoupled` as the
    weight decay if it is of that kind, and `fresh` if no step was taken."""

    name: str
    marks: str  # keys that its param_groups have
    slots: Mapping[str, Slot]
    build: Callable[[Any, Any, Any], Any]
    settings: str  # the keys that `build` acts on, besides lr, weight_decay and maximize
    renamed: Mapping[str, Setting] = field(default_factory=dict)  # by the names that Optax has for them
    ignored: Callable[[Mapping[str, Any]], list[str]] = lambda group: []  # values that `build` cannot act on
    has_step: bool = True
    step_in_group: bool = False
    always_decoupled: bool = False
    either_decay: bool = False  # whether a group that does not say may have either kind of weight decay
    always_asks: bool = False  # whether the kind must be given even for a decay of 0
    approximate: str = ""
    count: int | None = None  # what Optax's own count must be, whatever the step

    @property
    def hyperparameters(self) -> dict[str, Setting]:
        return {"learning_rate": Setting("lr"), **self.renamed}

    def is_marked(self, group: Mapping[str, Any]) -> bool:
        return set(self.marks.split()) <= group.keys()

    def unknown(self, group: Mapping[str, Any]) -> list[str]:
        """The keys of a group that may change the update in a way that we do not know."""
        known = {*BOOKKEEPING, *_COMMON, *self.settings.split()}
        return [key for key, value in group.items() if key not in known and value is not None]

    def switched_off(self, group: Mapping[str, Any]) -> list[str]:
        return [name for name, slot in self.slots.items() if slot.switch and not group.get(slot.switch)]

    def required(self, group: Mapping[str, Any]) -> list[str]:
        """The slots that torch reads at each step."""
        off = self.switched_off(group)
        return [name for name, slot in self.slots.items() if not slot.optional and name not in off]


FIRST, SECOND = Scaling(-1), Scaling(-2)
_MOMENTS = {"exp_avg": Slot("mu", FIRST), "exp_avg_sq": Slot("nu", SECOND)}
_BETAS = {"b1": Setting("betas", 0), "b2": Setting("betas", 1)}
_ADAM_SETTINGS = "betas eps amsgrad bias_correction decoupled_weight_decay"
_ADAGRAD_EPS = "eps was carried over as it is, but optax.adagrad adds it inside the square root, and torch outside."
_RMSPROP_EPS = (
    "eps was carried over as it is, which is right only with eps_in_sqrt=False: by default Optax's RMSprop adds it "
    "inside the square root, and torch outside."
)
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


def _ignored_by_adam(group: Mapping[str, Any]) -> list[str]:
    if group.get("amsgrad") and not group.get("bias_correction", True):
        return ["bias_correction=False"]
    return []


def _ignored_by_adafactor(group: Mapping[str, Any]) -> list[str]:
    smallest = group["eps"][0]
    return [] if smallest is None else [f"eps[0]={smallest}"]


def _rmsprop(optax: Any, own: Any, g: Any) -> Any:
    # optax.rmsprop would put the learning rate inside the momentum, which differs under a schedule.
    scale = (optax.scale_by_stddev if g.centered else optax.scale_by_rms)(g.alpha, g.eps, eps_in_sqrt=False)
    momentum = [optax.trace(g.momentum)] if g.momentum else []
    return own.counted(_descend(optax, g, scale, *momentum))


def _muon(optax: Any, own: Any, g: Any) -> Any:
    rms = 0.2 if g.adjust_lr_fn == "match_rms_adamw" else None
    settings = {"nesterov": g.nesterov, "weight_decay": g.decoupled, "consistent_rms": rms}
    return optax.contrib.muon(g.lr, tuple(g.ns_coefficients), g.ns_steps, g.momentum, g.eps, **settings)


# The first entry that fits is taken, so an entry comes before any whose marks are a subset of its own.
ALGORITHMS = [
    Algorithm(
        "SGD",
        "momentum dampening nesterov",
        {"momentum_buffer": Slot("trace", FIRST, "momentum")},
        _sgd,
        "momentum dampening nesterov",
        has_step=False,
    ),
    Algorithm(
        "Adam",
        "betas eps weight_decay amsgrad",
        _MOMENTS | {"max_exp_avg_sq": Slot("nu_max", SECOND, "amsgrad")},
        _adam,
        _ADAM_SETTINGS,
        _BETAS,
        _ignored_by_adam,
        either_decay=True,
    ),
    Algorithm(
        "FusedAdam",
        "betas eps weight_decay bias_correction",
        _MOMENTS | {MASTER: Slot("", WEIGHT, optional=True)},
        _adam,
        _ADAM_SETTINGS,
        _BETAS,
        _ignored_by_adam,
        step_in_group=True,
        either_decay=True,
        always_asks=True,
    ),
    Algorithm(
        "NAdam",
        "betas eps momentum_decay",
        _MOMENTS,
        lambda optax, own, g: _descend(optax, g, own.scale_by_nadam(*g.betas, g.eps, g.momentum_decay, g.scalars)),
        "betas eps momentum_decay decoupled_weight_decay",
        _BETAS,
    ),
    Algorithm(
        "RAdam",
        "betas eps decoupled_weight_decay foreach differentiable",
        _MOMENTS,
        lambda optax, own, g: _descend(optax, g, own.scale_by_radam(*g.betas, g.eps)),
        "betas eps decoupled_weight_decay",
        _BETAS,
    ),
    Algorithm(
        "Adamax",
        "betas eps weight_decay foreach differentiable",
        {"exp_avg": Slot("mu", FIRST), "exp_inf": Slot("nu", Scaling(-1, magnitude=True))},
        lambda optax, own, g: optax.adamax(g.lr, *g.betas, g.eps),
        "betas eps",
        _BETAS,
    ),
    Algorithm(
        "RMSprop",
        "alpha eps momentum centered",
        {
            "square_avg": Slot("nu", SECOND),
            "grad_avg": Slot("mu", FIRST, "centered"),
            "momentum_buffer": Slot("trace", Scaling(0), "momentum"),
        },
        _rmsprop,
        "alpha eps momentum centered decoupled_weight_decay",
        {"decay": Setting("alpha"), "eps": Setting("eps", caveat=_RMSPROP_EPS)},
    ),
    Algorithm(
        "Adagrad",
        "lr_decay eps initial_accumulator_value",
        {"sum": Slot("sum_of_squares", SECOND)},
        lambda optax, own, g: _descend(optax, g, own.scale_by_adagrad(g.initial_accumulator_value, g.eps, g.lr_decay)),
        "lr_decay eps initial_accumulator_value decoupled_weight_decay",
        {"eps": Setting("eps", caveat=_ADAGRAD_EPS)},
    ),
    Algorithm(
        "Adadelta",
        "rho eps",
        {"square_avg": Slot("e_g", SECOND), "acc_delta": Slot("e_x", Scaling(2))},
        lambda optax, own, g: own.counted(optax.adadelta(g.lr, g.rho, g.eps)),
        "rho eps",
    ),
    Algorithm(
        "Rprop",
        "etas step_sizes",
        {"prev": Slot("prev", FIRST), "step_size": Slot("step_size", Scaling(1, magnitude=True))},
        lambda optax, own, g: own.rprop(g.base_lr, *g.etas, *g.step_sizes),
        "etas step_sizes",
    ),
    Algorithm(
        "Adafactor",
        "beta2_decay eps d",
        {
            "variance": Slot("v", SECOND, optional=True),
            "row_var": Slot("v_row", SECOND, optional=True),
            "col_var": Slot("v_col", SECOND, optional=True),
        },
        lambda optax, own, g: own.adafactor(g.lr, g.beta2_decay, g.eps[1], g.d, g.decoupled),
        "beta2_decay eps d",
        {"decay_rate": Setting("beta2_decay", sign=-1), "clipping_threshold": Setting("d")},
        _ignored_by_adafactor,
        always_decoupled=True,
        approximate="Optax has no counterpart of torch's eps1 clamp, which matters for very small gradients",
    ),
    Algorithm(
        "Muon",
        "momentum ns_coefficients ns_steps",
        {"momentum_buffer": Slot("mu", FIRST)},
        _muon,
        "momentum nesterov ns_coefficients ns_steps eps adjust_lr_fn",
        {"beta": Setting("momentum")},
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
        marked = group is None or algorithm.is_marked(group)
        if marked and set(slots) <= {*algorithm.slots, *SCALARS}:
            return algorithm
    reason = reason or f"no known optimizer has the slots {sorted(slots)} and the settings {sorted(group or ())}"
    raise BridgeError(f"It cannot go to or from Optax: {reason}.")


def scaling_of(group: Mapping[str, Any] | None, slots: Collection[str], slot: str) -> Scaling | None:
    try:
        return identify(group, slots).slots[slot].scaling
    except (BridgeError, KeyError):
        return None
