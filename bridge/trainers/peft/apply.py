"""Applies one update to one weight. An error is the rest of a sentence about the adapter's tensor."""

from collections.abc import Sequence

from bridge.core import dtypes
from bridge.core.elementwise import Computed, cast
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.views import Merged, Split, UnitAxes, reshaped, transposed
from bridge.trainers.peft.config import AdapterConfig
from bridge.trainers.peft.tensors import LowRankSum, Rescaled, WithRows, arithmetic_dtype
from bridge.trainers.peft.updates import Update, module_of

_OTHER_BASE = "Is this the model that the adapter was trained on?"


def replaced(weight: LazyTensor, value: LazyTensor, may_resize: bool) -> LazyTensor:
    """`value`, if it can stand for `weight`. One that `may_resize` can have other rows, for tokens or for labels."""
    fixed = slice(1, None) if may_resize else slice(None)
    if len(value.shape) != len(weight.shape) or value.shape[fixed] != weight.shape[fixed]:
        raise BridgeError(f"it is {value!r}, and the base's is {weight!r}. {_OTHER_BASE}")
    return value


def with_tokens(name: str, weight: LazyTensor, rows: LazyTensor, config: AdapterConfig) -> LazyTensor:
    """An embedding with the trained rows of `trainable_token_indices`."""
    indices = config.token_indices(module_of(name))
    fits = len(weight.shape) == 2 and rows.shape == (len(indices), weight.shape[1])
    if not (fits and _are_rows(indices, weight)):
        raise BridgeError(f"it is {rows!r}, which does not fit trainable_token_indices and the base's {weight!r}.")
    return WithRows(weight, rows, indices)


def _are_rows(indices: Sequence[object], matrix: LazyTensor) -> bool:
    return bool(indices) and all(type(index) is int and 0 <= index < matrix.shape[0] for index in indices)


def with_addend(name: str, bias: LazyTensor, addend: LazyTensor, config: AdapterConfig) -> LazyTensor:
    """A bias, plus that of the factor B."""
    if addend.shape != bias.shape:
        raise BridgeError(f"it is {addend!r}, and the base's bias is {bias!r}. {_OTHER_BASE}")
    scale = config.scale(module_of(name))
    dtype = arithmetic_dtype(bias)
    return Computed([cast(bias, dtype), cast(addend, dtype)], dtype, lambda own, added: own + added * scale)


def with_factors(name: str, weight: LazyTensor, update: Update, config: AdapterConfig, transpose: bool) -> LazyTensor:
    """A weight plus the scaled product of its factors. A kernel is a matrix with a row for each output."""
    module = module_of(name)
    left, right = _factors(update, weight, config.rank(module), transpose)
    matrix: LazyTensor = LowRankSum(_as_matrix(weight), left, right, config.scale(module))
    if update.magnitudes is not None:
        inputs_axis = 0 if transpose else 1
        outputs = matrix.shape[1 - inputs_axis]
        matrix = Rescaled(matrix, _as_vector(update.magnitudes, outputs), inputs_axis)
    return reshaped(matrix, (weight.shape[:1], weight.shape[1:]), Split)


def _factors(update: Update, weight: LazyTensor, rank: int, transpose: bool) -> tuple[LazyTensor, LazyTensor]:
    """The two matrices whose product has the weight's layout."""
    a, b = update.a, update.b
    assert a is not None and b is not None
    outputs_first = weight.shape[::-1] if transpose else weight.shape
    outputs, inputs = outputs_first[:1], outputs_first[1:]
    unit_kernel = (1,) * (len(inputs) - 1)
    if len(a.shape) > 1 and a.shape[0] != rank and b.shape[1:2] == a.shape[:1]:
        raise BridgeError(f"its rank is {a.shape[0]}, and the config gives {rank}, so its scale is not known.")
    if not inputs or a.shape != (rank, *inputs) or b.shape != (*outputs, rank, *unit_kernel):
        raise BridgeError(f"the factors, A of {a!r} and B of {b!r}, do not make the base's {weight!r}. {_OTHER_BASE}")
    if not all(dtypes.is_float(tensor.dtype) and tensor.dtype.itemsize > 1 for tensor in (a, b, weight)):
        raise BridgeError(f"the factors are {a!r} and {b!r}, and the base's is {weight!r}. None may be quantised.")
    if transpose:
        return transposed(a, (1, 0)), transposed(b, (1, 0))
    return _as_matrix(b), _as_matrix(a)


def _as_matrix(tensor: LazyTensor) -> LazyTensor:
    return reshaped(tensor, (tensor.shape[:1], tensor.shape[1:]), Merged)


def _as_vector(magnitudes: LazyTensor, outputs: int) -> LazyTensor:
    if magnitudes.box.size != outputs or outputs not in magnitudes.shape:
        raise BridgeError(f"the module's lora_magnitude_vector is {magnitudes!r}, and it has {outputs} outputs.")
    return UnitAxes(magnitudes, (outputs,))
