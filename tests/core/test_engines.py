"""The two engines give the same bits: NumPy a box at a time, and JAX on whole arrays.

The last three tests pin down where XLA's arithmetic on the CPU is not NumPy's.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.core import dtypes, views
from bridge.core.box import Box
from bridge.core.elementwise import Agreeing, Computed, cast, widened
from bridge.core.errors import BridgeError
from bridge.core.tensor import NumpyTensor
from bridge.pytrees.evaluation import evaluate

FLOATS = ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]
OTHERS = ["uint8", "int16", "int64", "complex64", "float8_e8m0fnu"]
OWN_NANS = {"float16", "float8_e4m3fnuz"}  # casts to and from these may give another NaN in each engine
FLOAT32 = np.dtype(np.float32)

shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6]), max_size=3).map(tuple)


def on_devices(tensor):
    with jax.enable_x64(True):
        return np.asarray(evaluate(tensor, lambda root: jnp.asarray(root.array)))


def in_boxes(tensor, tile):
    out = np.empty(tensor.shape, tensor.dtype)
    for box in tensor.box.tiles(tile):
        tensor.read(box, out[box.slices])
    return out


def both_engines(draw, tensor):
    tile = tuple(draw(st.integers(1, size)) for size in tensor.shape)
    streamed, whole = in_boxes(tensor, tile), on_devices(tensor)
    assert (whole.shape, whole.dtype) == (tensor.shape, tensor.dtype)
    return streamed, whole


def random_bits(draw, dtype):
    """Any bits at all. Three elements in ten are NaNs of either sign and kind, and one in ten is subnormal."""
    shape = draw(shapes)
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    array = np.frombuffer(bytearray(rng.bytes(math.prod(shape) * dtype.itemsize)), dtype)
    if dtypes.is_float(dtype) and dtype.itemsize > 1:
        exponent = dtypes.bits(np.array([np.inf], dtype))
        choice = rng.random(array.shape)
        dtypes.bits(array)[choice < 0.3] |= exponent
        dtypes.bits(array)[choice > 0.9] &= ~exponent
    return array.reshape(shape)


def far_from_subnormal(array):
    """`array`, with the values that a few scales could take to a subnormal float32 made zero."""
    with np.errstate(all="ignore"):
        array[np.abs(array.astype(np.float64)) < 1e-25] = 0
    return array


def transpose(draw, tensor):
    return views.Transposed(tensor, draw(st.permutations(range(len(tensor.shape)))))


def flip(draw, tensor):
    return views.Flipped(tensor, [axis for axis in range(len(tensor.shape)) if draw(st.booleans())])


def window(draw, tensor):
    starts = [draw(st.integers(0, size - 1)) for size in tensor.shape]
    stops = [draw(st.integers(start + 1, size)) for start, size in zip(starts, tensor.shape, strict=True)]
    return views.Sliced(tensor, Box(tuple(starts), tuple(stops)))


def join(draw, tensor):
    if not tensor.shape:
        return tensor
    axis = draw(st.integers(0, len(tensor.shape) - 1))
    return views.Joined([tensor, views.Flipped(tensor, [axis])], axis)


def merge(draw, tensor):
    factors = [()]
    for size in tensor.shape:
        if draw(st.booleans()):
            factors.append(())
        factors[-1] += (size,)
    return views.Merged(tensor, factors)


def split(draw, tensor):
    factors = []
    for size in tensor.shape:
        outer = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
        factors.append((size,) if outer == 1 else (outer, size // outer))
    return views.Split(tensor, factors)


def unit_axes(draw, tensor):
    shape = [size for size in tensor.shape if size != 1]
    shape.insert(draw(st.integers(0, len(shape))), 1)
    return views.UnitAxes(tensor, tuple(shape))


def agree(draw, tensor):
    return Agreeing([tensor, tensor], "they differ")


def recast(draw, tensor):
    return cast(tensor, dtypes.by_name(draw(st.sampled_from(FLOATS))))


def scale(draw, tensor):
    """The formulas of a rule's scale and offset, in both directions."""
    formula = draw(st.sampled_from([lambda x: x * 0.3, lambda x: x * -1.7 + 1.0, lambda x: (x - 1.0) / 4.0]))
    wide = widened(tensor)
    return Computed([wide], wide.dtype, formula)


MOVES = [transpose, flip, window, join, merge, split, unit_axes, agree]


def stacked(draw, array, steps):
    """Every level of a stack of `steps` on `array`."""
    levels = [NumpyTensor(array)]
    for step in steps:
        levels.append(step(draw, levels[-1]))
    return levels


@given(st.data(), st.sampled_from(FLOATS + OTHERS), st.lists(st.sampled_from(MOVES), min_size=1, max_size=5))
def test_views_keep_every_bit(data, dtype, steps):
    array = random_bits(data.draw, dtypes.by_name(dtype))
    streamed, whole = both_engines(data.draw, stacked(data.draw, array, steps)[-1])
    assert streamed.tobytes() == whole.tobytes()


@given(st.data(), st.sampled_from(FLOATS), st.lists(st.sampled_from(MOVES), max_size=3))
def test_casts_and_scales_among_views_give_the_same_bits(data, dtype, moves):
    changes = data.draw(st.lists(st.sampled_from([recast, scale]), min_size=1, max_size=3))
    steps = data.draw(st.permutations(moves + changes))
    array = far_from_subnormal(random_bits(data.draw, dtypes.by_name(dtype)))
    levels = stacked(data.draw, array, steps)
    streamed, whole = both_engines(data.draw, levels[-1])

    same = dtypes.bits(streamed) == dtypes.bits(whole)
    if OWN_NANS & {level.dtype.name for level in levels}:
        with np.errstate(all="ignore"):
            same |= np.isnan(streamed) & np.isnan(whole)
    assert same.all()


def test_the_stacks_have_every_kind_of_view():
    kinds = {kind.__name__ for kind in views.View.__subclasses__()}
    assert kinds == {"Transposed", "Flipped", "Sliced", "Merged", "Split", "UnitAxes"}


@pytest.mark.parametrize("engine", [lambda tensor: tensor.load(), on_devices], ids=["numpy", "jax"])
def test_both_refuse_the_same_values(engine):
    nans = np.array([0x7FC00001, 0x7FC00002], np.uint32).view(FLOAT32)
    with pytest.raises(BridgeError, match="they differ"):
        engine(Agreeing([NumpyTensor(nans[:1]), NumpyTensor(nans[1:])], "they differ"))
    with pytest.raises(BridgeError, match="no fit"):
        engine(cast(NumpyTensor(np.array([1e-39], FLOAT32)), np.dtype(np.float16), "no fit"))


def test_xla_flushes_subnormal_numbers_in_arithmetic():
    tiny = NumpyTensor(np.array([1e-39, -1e-39], FLOAT32))
    for tensor in (Computed([tiny], FLOAT32, lambda x: x * 2.0), cast(tiny, np.dtype(np.float64))):
        assert tensor.load().all()
        assert on_devices(tensor).tobytes() == np.array([0.0, -0.0], tensor.dtype).tobytes()


def test_xla_divides_to_within_one_step():
    """Some releases go by way of the reciprocal."""
    values = NumpyTensor(np.linspace(1, 2, 1000, dtype=FLOAT32))
    tensor = Computed([values], FLOAT32, lambda x: x / 0.3)
    steps_apart = tensor.load().view(np.int32) - on_devices(tensor).view(np.int32)
    assert np.abs(steps_apart).max() <= 1


def test_xla_quiets_a_signalling_nan_that_it_casts_from_float16():
    tensor = cast(NumpyTensor(np.array([0x7C01], np.uint16).view(np.float16)), FLOAT32)
    assert np.isnan(tensor.load())
    assert on_devices(tensor).view(np.uint32) == tensor.load().view(np.uint32) | 0x00400000
