"""Threads take turns at tiny tensors, unless they have to wait for the disk."""

import threading

import numpy as np
import pytest

from bridge.core import executor
from bridge.core.blocks import Block
from bridge.core.budget import Budget
from bridge.core.tensor import filled

BUDGET = Budget(threads=2, block_bytes=1 << 20)


def blocks(*sizes):
    tensors = [filled((size,), np.dtype("u1")) for size in sizes]
    return [Block(str(number), tensor, tensor.box) for number, tensor in enumerate(tensors)]


def test_results_keep_their_order_among_tiny_and_large_tensors():
    mixed = blocks(*[1, 5000, 2] * 100)
    assert executor.run_blocks(lambda block: block.name, mixed, BUDGET) == [block.name for block in mixed]


@pytest.mark.parametrize(("turn_seconds", "overlaps"), [(0.01, True), (60, False)])
def test_a_thread_goes_ahead_only_if_its_turn_is_long_in_coming(turn_seconds, overlaps, monkeypatch):
    monkeypatch.setattr(executor, "_TINY_AT_ONCE", 1)
    monkeypatch.setattr(executor, "_TURN_SECONDS", turn_seconds)
    both = threading.Barrier(2, timeout=60 if overlaps else 0.1)

    def meets_the_other(block):
        try:
            both.wait()
        except threading.BrokenBarrierError:
            return False
        return True

    assert executor.run_blocks(meets_the_other, blocks(1, 1), BUDGET) == [overlaps] * 2
