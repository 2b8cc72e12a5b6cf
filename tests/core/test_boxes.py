import itertools

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

from bridge.core.box import Box, tile_shape, tiling_fault
from bridge.core.copy import copy_into
from bridge.core.sharding import MeshSpec, ShardDim, Sharding
from bridge.storage.byte_sources import Memory
from bridge.storage.strided import StridedTensor

shapes = st.lists(st.integers(1, 7), min_size=0, max_size=4).map(tuple)


def boxes_in(shape):
    spans = [st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted) for size in shape]
    return st.tuples(*spans).map(Box.of)


@given(shapes, st.integers(1, 50), st.data())
def test_tiles_fit_their_budget_and_tile_exactly_until_one_is_moved(shape, elements, data):
    tiles = list(Box.whole(shape).tiles(tile_shape(shape, data.draw(st.permutations(range(len(shape)))), elements)))
    assert max(tile.size for tile in tiles) <= elements
    if data.draw(st.booleans()):
        tiles[0] = Box.at(data.draw(boxes_in(shape)).start, tiles[0].shape)
    painted = np.zeros([size + 8 for size in shape], int)
    for tile in tiles:
        painted[tile.slices] += 1
    starts, stops = (np.array([tile[end] for tile in tiles], int).reshape(len(tiles), len(shape)) for end in (0, 1))
    assert (tiling_fault(shape, starts, stops) is None) == bool((painted[Box.whole(shape).slices] == 1).all())


@given(shapes, st.data())
def test_any_box_of_any_strided_array_is_what_numpy_sees(shape, data):
    strides = data.draw(st.tuples(*[st.sampled_from([0, 1, 2, 7, 49, 400]) for _ in shape]))
    memory = np.arange(12_000, dtype=np.int32)
    expected = np.lib.stride_tricks.as_strided(memory[3:], shape, [4 * stride for stride in strides])
    box = data.draw(boxes_in(shape))
    out = np.empty(box.shape[::-1], np.int32).T if data.draw(st.booleans()) else np.empty(box.shape, np.int32)
    StridedTensor(Memory("m", memory.tobytes()), shape, memory.dtype, strides, 3).read(box, out)
    assert np.array_equal(out, expected[box.slices])


def test_large_transposes_are_copied_in_strips_correctly():
    for shape, axes in [((300, 1030), (1, 0)), ((5, 130, 70), (2, 0, 1)), ((40, 9, 11, 50), (3, 2, 1, 0))]:
        source = np.arange(np.prod(shape), dtype=np.float32).reshape(shape).transpose(axes)
        target = np.empty(source.shape, np.float32)
        copy_into(target, source)
        assert np.array_equal(target, source)


def test_shards_are_those_that_torch_cuts():
    for rows, dp, tp in itertools.product(range(1, 20), (2, 3, 4), (2, 3)):
        whole = torch.arange(rows)
        for i, j in itertools.product(range(dp), range(tp)):

            def chunk(tensor, placement, count, index):
                return placement._split_tensor(tensor, count, with_padding=False)[0][index]

            by_torch = {
                (ShardDim(0), False): chunk(chunk(whole, Shard(0), dp, i), Shard(0), tp, j),
                (ShardDim(0, tp), False): chunk(
                    chunk(whole, _StridedShard(0, split_factor=tp), dp, i), Shard(0), tp, j
                ),
                (ShardDim(0, tp), True): chunk(chunk(whole, Shard(0), tp, j), Shard(0), dp, i),
            }
            for (cut, nested), expected in by_torch.items():
                mesh = MeshSpec(range(dp * tp), (dp, tp), ("dp", "tp"))
                boxes = Sharding((rows,), mesh, (cut, ShardDim(0)), nested).shard_at((i, j)).boxes
                assert [row for _, box in boxes for row in range(*box.ranges[0])] == expected.tolist()
