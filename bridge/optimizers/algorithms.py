"""The table of optimizers. To add one, add its entry here, and its builder in interop/optax_builders.py."""

from collections.abc import Collection
from dataclasses import replace

from bridge.core.errors import BridgeError
from bridge.optimizers.algorithm import Algorithm, GroupValues, Setting, StepKept, WeightDecay
from bridge.optimizers.masters import MASTER
from bridge.optimizers.slots import COLUMN_FIELD, ROW_FIELD, TRACE, FactoredSlot, KeptFor, Slot, TraceSlot
from bridge.rules.bound_rules import WEIGHT, Scaling

# A parameter that is scaled by s has a gradient that is scaled by 1/s.
_AS_GRADIENT = Scaling(-1)
_AS_SQUARED_GRADIENT = Scaling(-2)

_FIRST_MOMENT = Slot("exp_avg", "mu", _AS_GRADIENT)
_SECOND_MOMENT = Slot("exp_avg_sq", "nu", _AS_SQUARED_GRADIENT)
_BETAS = {"b1": Setting("betas", position=0), "b2": Setting("betas", position=1)}
_ADAM_SETTINGS = ("betas", "eps", "amsgrad", "bias_correction", "decoupled_weight_decay")

SGD = Algorithm(
    name="SGD",
    marks=frozenset({"momentum", "dampening", "nesterov"}),
    slots=(TraceSlot("momentum_buffer", TRACE, _AS_GRADIENT, switch="momentum"),),
    settings=("momentum", "dampening", "nesterov"),
    step=StepKept.NOWHERE,
)


def _ignored_by_adam(group: GroupValues) -> list[str]:
    if group.get("amsgrad") and not group.get("bias_correction", True):
        return ["bias_correction=False"]
    return []


ADAM = Algorithm(
    name="Adam",
    marks=frozenset({"betas", "eps", "weight_decay", "amsgrad"}),
    slots=(
        _FIRST_MOMENT,
        _SECOND_MOMENT,
        Slot("max_exp_avg_sq", "nu_max", _AS_SQUARED_GRADIENT, switch="amsgrad"),
    ),
    settings=_ADAM_SETTINGS,
    structural=("bias_correction",),
    hyperparameters=_BETAS,
    ignored=_ignored_by_adam,
    weight_decay=WeightDecay.EITHER,
)

FUSED_ADAM = Algorithm(
    name="FusedAdam",
    marks=frozenset({"betas", "eps", "weight_decay", "bias_correction"}),
    slots=(
        _FIRST_MOMENT,
        _SECOND_MOMENT,
        Slot(MASTER, "", WEIGHT, optional=True),  # in JAX it is the parameter itself: see `masters`
    ),
    settings=_ADAM_SETTINGS,
    structural=("bias_correction",),
    hyperparameters=_BETAS,
    ignored=_ignored_by_adam,
    step=StepKept.IN_GROUP,
    weight_decay=WeightDecay.ALWAYS_ASK,
)

NADAM = Algorithm(
    name="NAdam",
    marks=frozenset({"betas", "eps", "momentum_decay"}),
    slots=(_FIRST_MOMENT, _SECOND_MOMENT),
    settings=("betas", "eps", "momentum_decay", "decoupled_weight_decay"),
    hyperparameters=_BETAS,
    scalars={"mu_product": 1},
)

RADAM = Algorithm(
    name="RAdam",
    marks=frozenset({"betas", "eps", "decoupled_weight_decay", "foreach", "differentiable"}),
    slots=(_FIRST_MOMENT, _SECOND_MOMENT),
    settings=("betas", "eps", "decoupled_weight_decay"),
    hyperparameters=_BETAS,
)

ADAMAX = Algorithm(
    name="Adamax",
    marks=frozenset({"betas", "eps", "weight_decay", "foreach", "differentiable"}),
    slots=(_FIRST_MOMENT, Slot("exp_inf", "nu", Scaling(-1, magnitude=True))),
    settings=("betas", "eps"),
    hyperparameters=_BETAS,
)

_RMSPROP_EPS = (
    "eps was carried over as it is, which is right only with eps_in_sqrt=False: by default Optax's RMSprop adds it "
    "inside the square root, and torch outside."
)
RMSPROP = Algorithm(
    name="RMSprop",
    marks=frozenset({"alpha", "eps", "momentum", "centered"}),
    slots=(
        Slot("square_avg", "nu", _AS_SQUARED_GRADIENT),
        Slot("grad_avg", "mu", _AS_GRADIENT, switch="centered"),
        TraceSlot("momentum_buffer", TRACE, Scaling(0), switch="momentum"),
    ),
    settings=("alpha", "eps", "momentum", "centered", "decoupled_weight_decay"),
    hyperparameters={"decay": Setting("alpha"), "eps": Setting("eps", caveat=_RMSPROP_EPS)},
)

_ADAGRAD_EPS = "eps was carried over as it is, but optax.adagrad adds it inside the square root, and torch outside."
ADAGRAD = Algorithm(
    name="Adagrad",
    marks=frozenset({"lr_decay", "eps", "initial_accumulator_value"}),
    slots=(Slot("sum", "sum_of_squares", _AS_SQUARED_GRADIENT),),
    settings=("lr_decay", "eps", "initial_accumulator_value", "decoupled_weight_decay"),
    hyperparameters={"eps": Setting("eps", caveat=_ADAGRAD_EPS)},
)

ADADELTA = Algorithm(
    name="Adadelta",
    marks=frozenset({"rho", "eps"}),
    slots=(
        Slot("square_avg", "e_g", _AS_SQUARED_GRADIENT),
        Slot("acc_delta", "e_x", Scaling(2)),
    ),
    settings=("rho", "eps"),
)

RPROP = Algorithm(
    name="Rprop",
    marks=frozenset({"etas", "step_sizes"}),
    slots=(
        Slot("prev", "prev", _AS_GRADIENT),
        Slot("step_size", "step_size", Scaling(1, magnitude=True), starts_at_rate=True),
    ),
    settings=("etas", "step_sizes"),
)


def _ignored_by_adafactor(group: GroupValues) -> list[str]:
    smallest = group["eps"][0]
    return [] if smallest is None else [f"eps[0]={smallest}"]


ADAFACTOR = Algorithm(
    name="Adafactor",
    marks=frozenset({"beta2_decay", "eps", "d"}),
    slots=(
        Slot("variance", "v", _AS_SQUARED_GRADIENT, optional=True, kept_for=KeptFor.VECTORS),
        FactoredSlot("row_var", ROW_FIELD, _AS_SQUARED_GRADIENT, averaged_axis=1),
        FactoredSlot("col_var", COLUMN_FIELD, _AS_SQUARED_GRADIENT, averaged_axis=0),
    ),
    settings=("beta2_decay", "eps", "d"),
    hyperparameters={"decay_rate": Setting("beta2_decay", sign=-1), "clipping_threshold": Setting("d")},
    ignored=_ignored_by_adafactor,
    weight_decay=WeightDecay.ALWAYS_DECOUPLED,
    approximate="Optax has no counterpart of torch's eps1 clamp, which matters for very small gradients",
)

MUON = Algorithm(
    name="Muon",
    marks=frozenset({"momentum", "ns_coefficients", "ns_steps"}),
    slots=(Slot("momentum_buffer", "mu", _AS_GRADIENT),),
    settings=("momentum", "nesterov", "ns_coefficients", "ns_steps", "eps", "adjust_lr_fn"),
    hyperparameters={"beta": Setting("momentum")},
    constants={"ns_coeffs": "ns_coefficients"},
    step=StepKept.NOWHERE,
    fixed_count=10**6,
    weight_decay=WeightDecay.ALWAYS_DECOUPLED,
    approximate="torch orthogonalises in bfloat16; a count of a million turns off Optax's bias correction",
)

# Lion's groups have so few keys that other optimizers have them all. These are the further keys of those others.
_NOT_OF_LION = frozenset({"eps", "eps1", "rho", "gamma", "d", "d0", "momentum", "nesterov"})
# What timm and pytorch_optimizer can switch on in their Lions.
_LION_VARIANTS = ("caution", "corrected_weight_decay", "cautious", "fixed_decay", "use_gc", "adanorm")


def _has_two_betas(group: GroupValues) -> bool:
    betas = group["betas"]
    return isinstance(betas, list | tuple) and len(betas) == 2


def _is_lion(group: GroupValues) -> bool:
    return _has_two_betas(group) and _NOT_OF_LION.isdisjoint(group)


def _ignored_by_lion(group: GroupValues) -> list[str]:
    return [f"{key}={group[key]}" for key in _LION_VARIANTS if group.get(key)]


LION = Algorithm(
    name="Lion",
    marks=frozenset({"betas", "weight_decay"}),
    admits=_is_lion,
    slots=(_FIRST_MOMENT,),
    settings=("betas", "weight_decouple", *_LION_VARIANTS),
    structural=("weight_decouple",),
    hyperparameters=_BETAS,
    ignored=_ignored_by_lion,
    step=StepKept.NOWHERE,  # pytorch_optimizer's Lion has a step in its groups, which is read if it is there
    reads_count=False,
    weight_decay=WeightDecay.DECOUPLED_BY_DEFAULT,
)


def _is_lion_in_bitsandbytes(group: GroupValues) -> bool:
    """Its optimizers all have the same keys. Only Lion and SGD have no eps, and SGD's betas are momentum, dampening."""
    if group["eps"] != 0 or not _has_two_betas(group):
        return False
    first, second = group["betas"]
    return first < second


BNB_LION = Algorithm(
    name="bitsandbytes' Lion",
    marks=frozenset({"betas", "eps", "weight_decay"}),
    admits=_is_lion_in_bitsandbytes,
    slots=(Slot("state1", "mu", _AS_GRADIENT, is_float32=True),),
    settings=("betas", "eps"),
    hyperparameters=_BETAS,
    step_is_int=True,
    weight_decay=WeightDecay.EITHER,  # coupled in 0.48, and decoupled in 0.51
)

# The same, as its state_dict() gives it.
_BNB_WRAPPER = "__bnb_optimizer_quant_state__"
WRAPPED_BNB_LION = replace(BNB_LION, slots=(replace(BNB_LION.slots[0], key=f"{_BNB_WRAPPER}.state1"),))

# The first entry that fits is taken, so an entry comes before any whose marks are a subset of its own.
ALGORITHMS = (
    SGD,
    ADAM,
    FUSED_ADAM,
    NADAM,
    RADAM,
    ADAMAX,
    RMSPROP,
    ADAGRAD,
    ADADELTA,
    RPROP,
    ADAFACTOR,
    MUON,
    LION,
    BNB_LION,
    WRAPPED_BNB_LION,
)

# Why some other optimizers are refused, by a key that only their groups have.
_REFUSED = {
    "lambd": "ASGD's running average has no place in Optax",
    "history_size": "LBFGS keeps one history across all parameters",
    "max_grad_norm": "LAMB is not in the table of optimizers",
}

# What the entries have between them, for reading a state whose algorithm is not known yet.
SLOT_KEYS = {slot.key for algorithm in ALGORITHMS for slot in algorithm.slots}
FIELDS = {slot.field for algorithm in ALGORITHMS for slot in algorithm.slots if slot.field}
SHARED_SCALARS = {name: start for algorithm in ALGORITHMS for name, start in algorithm.scalars.items()}
SCALARS = ("step", *SHARED_SCALARS)  # the numbers among a parameter's state in torch
CONSTANTS = {field: key for algorithm in ALGORITHMS for field, key in algorithm.constants.items()}
# A count that stands beside one of these fields does not count steps.
BESIDE_A_FIXED_COUNT = {field for algorithm in ALGORITHMS if algorithm.fixed_count for field in algorithm.constants}


def identify(group: GroupValues | None, slots: Collection[str]) -> Algorithm:
    """The algorithm of a parameter with these slots, in this group. With no group, the slots alone must tell.

    Raises:
        BridgeError: If no entry fits.
    """
    settings = group or {}
    for key, reason in _REFUSED.items():
        if key in settings:
            raise BridgeError(f"It cannot go to or from Optax: {reason}.")
    if any(key.removeprefix(f"{_BNB_WRAPPER}.") == "absmax1" for key in slots):
        raise BridgeError("It cannot go to or from Optax: bitsandbytes has quantised its moments to 8 bits.")
    for algorithm in ALGORITHMS:
        if _may_own(algorithm, group) and has_room_for(algorithm, slots):
            return algorithm
    reason = f"no known optimizer has the slots {sorted(slots)} and the settings {sorted(settings)}"
    raise BridgeError(f"It cannot go to or from Optax: {reason}.")


def _may_own(algorithm: Algorithm, group: GroupValues | None) -> bool:
    """With no group, an algorithm that only a group's values tell from others is ruled out."""
    if group is None:
        return algorithm.admits is None
    return algorithm.is_marked(group)


def has_room_for(algorithm: Algorithm, slots: Collection[str]) -> bool:
    """Whether each of these keys is one of the algorithm's slots, or a scalar such as the step."""
    return all(key in algorithm.slot_keys or key in SCALARS for key in slots)


def scaling_of(group: GroupValues | None, slots: Collection[str], key: str) -> Scaling | None:
    """How the slot under `key` follows a rule's scale, or None if the optimizer or the slot is not known."""
    try:
        algorithm = identify(group, slots)
    except BridgeError:
        return None
    for slot in algorithm.slots:
        if slot.key == key:
            return slot.scaling
    return None
