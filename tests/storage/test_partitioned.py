"""A tensor whose bytes lie across partitions reads as NumPy slices the whole."""

import math
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.core.box import Box
from bridge.core.errors import Damaged
from bridge.core.views import Transposed
from bridge.storage.byte_sources import Checked, Memory
from bridge.storage.partitioned import Partitioned
from bridge.storage.strided import StridedTensor


class Counting(Memory):
    calls = 0

    def read(self, offsets, out):
        self.calls += 1
        super().read(offsets, out)


def cut(array, length, offset=0, start=0, store=Memory):
    """`array` after `start` other elements, in padded partitions that each begin at `offset` in their stores."""
    count = math.ceil((start + array.size) / length)
    flat = np.full(count * length, -1, array.dtype)
    flat[start : start + array.size] = array.ravel()
    stores = [store("part", np.pad(part, (offset, 0)).tobytes()) for part in flat.reshape(count, length)]
    counts = (offset, length, start, array.size, flat.size - start - array.size)
    source = Partitioned("whole", stores, *(array.itemsize * number for number in counts))
    return StridedTensor(source, array.shape, array.dtype), stores


@given(st.data(), st.lists(st.sampled_from([1, 2, 5, 47]), max_size=3), st.integers(1, 300), st.integers(0, 9))
def test_any_box_in_any_order(data, shape, length, start):
    array = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    tensor, _ = cut(array, max(length, array.size // 200), offset=3, start=start)
    axes = data.draw(st.permutations(range(len(shape))))
    view = Transposed(tensor, axes)
    box = Box.of([sorted(data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2))) for size in view.shape])
    np.testing.assert_array_equal(view.load(box), array.transpose(axes)[box.slices])


def test_a_band_of_columns_takes_a_few_reads_of_each_partition():
    array = np.arange(500 * 301, dtype=np.float32).reshape(500, 301)
    tensor, stores = cut(array, array.size // 7 + 1, store=Counting)
    np.testing.assert_array_equal(tensor.load(Box((0, 100), (500, 200))), array[:, 100:200])
    assert max(store.calls for store in stores) <= 3


def test_padding_does_not_keep_a_checksum_from_being_compared():
    def with_wrong_sum(name, data):
        return Checked(Memory(name, data), zlib.crc32(data) + 1)

    tensor, _ = cut(np.arange(5, dtype=np.float32), 8, store=with_wrong_sum)
    with pytest.raises(Damaged, match="checksum"):
        tensor.load()
