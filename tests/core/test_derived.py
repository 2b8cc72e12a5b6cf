"""A tensor can be computed from inputs of other shapes, as dequantising and merging a LoRA need."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import bridge
from bridge.core.box import Box, ceil_div
from bridge.core.derived import Derived
from bridge.core.elementwise import Cast
from bridge.core.tensor import NumpyTensor, roots
from bridge.core.views import Joined, Transposed
from bridge.pipeline import ends
from bridge.pipeline.source import Source
from bridge.pytrees.evaluation import evaluate
from tests.support import stock

FLOAT32 = np.dtype(np.float32)
ROWS, COLUMNS, BLOCK, RANK = 40, 56, 16, 3  # the last blocks are partial


class BlockScaled(Derived):
    """A quantised matrix times one scale for each square block."""

    def __init__(self, weight, scales):
        super().__init__([weight, scales], weight.shape, FLOAT32)

    def input_boxes(self, box):
        blocks = [(low // BLOCK, ceil_div(high, BLOCK)) for low, high in box.ranges]
        return [box, Box.of(blocks)]

    def compute(self, xp, box, weight, scales):
        rows, columns = (np.arange(low, high) // BLOCK - low // BLOCK for low, high in box.ranges)
        return weight.astype(FLOAT32) * scales[rows][:, columns]


class LowRankProduct(Derived):
    """`up @ down`, which has the shape of neither."""

    def __init__(self, up, down):
        super().__init__([up, down], (up.shape[0], down.shape[1]), FLOAT32)

    def input_boxes(self, box):
        rows, columns = box.ranges
        return [Box.of([rows, (0, RANK)]), Box.of([(0, RANK), columns])]

    def compute(self, xp, box, up, down):
        return xp.matmul(up, down)


class Watched(NumpyTensor):
    """An array that remembers the boxes that were read."""

    def __init__(self, array):
        super().__init__(array)
        self.boxes = []

    def read(self, box, out):
        self.boxes.append(box)
        super().read(box, out)


def block_scaled(seed=0):
    rng = np.random.default_rng(seed)
    weight = rng.normal(size=(ROWS, COLUMNS)).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.uniform(1, 2, size=(3, 4)).astype(FLOAT32)
    expected = weight.astype(FLOAT32) * scales.repeat(BLOCK, 0).repeat(BLOCK, 1)[:ROWS, :COLUMNS]
    return BlockScaled(Watched(weight), Watched(scales)), expected


def low_rank(seed=0):
    rng = np.random.default_rng(seed)  # whole numbers, so that the order of a sum does not matter
    up = rng.integers(-99, 99, (ROWS, RANK)).astype(FLOAT32)
    down = rng.integers(-99, 99, (RANK, COLUMNS)).astype(FLOAT32)
    return LowRankProduct(Watched(up), Watched(down)), up @ down


each_view = pytest.mark.parametrize("make", [block_scaled, low_rank])


@each_view
@pytest.mark.parametrize("format", ["orbax", "safetensors"])
def test_convert_streams_it_under_rules_and_a_cast(make, format, tmp_path, monkeypatch):
    tensor, expected = make()
    monkeypatch.setattr(ends, "open_source", lambda *args, **kwargs: Source({"weight": tensor}, "torch"))
    out = tmp_path / f"out{stock.SUFFIXES[format]}"
    rules = [bridge.Rule("weight", "kernel", "o i -> i o")]
    bridge.convert({}, out, rules=rules, dtype="float16", max_memory=200, direction="to_jax")

    written = safetensors.numpy.load_file(out) if format == "safetensors" else stock.load(out, format)
    np.testing.assert_array_equal(written["kernel"], expected.T.astype(np.float16), strict=True)
    for source in tensor.inputs:
        assert len(source.boxes) > 10
    assert max(box.size for source in tensor.inputs for box in source.boxes) <= 100 * RANK


@each_view
def test_a_box_reads_just_what_it_says_it_needs(make):
    tensor, expected = make()
    box = Box((15, 30), (33, 32))
    np.testing.assert_array_equal(tensor.load(box), expected[box.slices], strict=True)
    read = [(source, part) for source in tensor.inputs for part in source.boxes]
    assert read == list(tensor.needs(box)) == list(zip(tensor.inputs, tensor.input_boxes(box), strict=True))


@each_view
def test_the_devices_give_the_same_from_sharded_inputs(make):
    tensor, expected = make()
    mesh = Mesh(np.array(jax.devices()), ("rows",))

    def array_of(root):
        spec = PartitionSpec("rows") if root.shape[0] == ROWS else PartitionSpec()
        return jax.device_put(root.array, NamedSharding(mesh, spec))

    result = evaluate(Transposed(tensor, (1, 0)), array_of)
    np.testing.assert_array_equal(np.asarray(result), expected.T, strict=True)
    assert not any(root.boxes for root in roots(tensor))


@each_view
def test_it_can_be_rebuilt_over_other_inputs(make):
    first, first_values = make(seed=0)
    second, second_values = make(seed=1)
    joined = Joined([first, first], 0)
    joined.load()

    rebuilt = joined.with_inputs([first, first.with_inputs(second.inputs)])
    expected = np.concatenate([first_values, second_values])
    np.testing.assert_array_equal(rebuilt.load(), expected)
    np.testing.assert_array_equal(evaluate(rebuilt, lambda root: jnp.asarray(root.array)), expected)
    np.testing.assert_array_equal(joined.load(), np.concatenate([first_values, first_values]))


def test_a_rebuilt_cast_forgets_an_overflow():
    large = Cast(NumpyTensor(np.array([1e6], FLOAT32)), np.dtype(np.float16))
    large.load()
    small = large.with_inputs([NumpyTensor(np.ones(1, FLOAT32))])
    assert small.load() == 1
    assert large.overflowed.is_set() and not small.overflowed.is_set()
