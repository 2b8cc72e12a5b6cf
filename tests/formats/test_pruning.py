"""Pruning a large pickle changes nothing but its memo. The oracles are `pickle` and `pickletools`."""

import pickle
import pickletools
import random

import pytest
import torch

import bridge
from bridge.formats.pickles import inert, pruning
from tests.support import stock

MEMO_BYTES = (pickle.MEMOIZE + pickle.LONG_BINGET + pickle.FRAME) * 3  # in data, where they are no opcodes


def rows(count):
    """Objects that are shared from near and far, and one that contains itself."""
    names = [f"name {number}" for number in range(count)]
    result = [
        {
            "own": names[number],
            "other": names[number // 7],
            "data": (MEMO_BYTES + b"%d" % number, 0x946A << number % 40),
        }
        for number in range(count)
    ]
    result[-1]["all"] = result
    return result


def opcodes(data, name):
    return sum(opcode.name == name for opcode, _, _ in pickletools.genops(bytes(data)))


@pytest.mark.parametrize("protocol", [4, 5])
def test_values_and_sharing_are_kept_and_unused_entries_go(protocol, monkeypatch):
    monkeypatch.setattr(pruning, "_FRAMES_AT_ONCE", 3)
    saved = pickle.dumps(rows(6000), protocol)
    data = bytearray(saved)
    assert pruning.prune(data)
    assert pickle.dumps(pickle.loads(data)) == pickle.dumps(pickle.loads(saved))  # which records what is shared
    fewest = opcodes(pickletools.optimize(saved), "MEMOIZE")
    assert fewest <= opcodes(data, "MEMOIZE") <= fewest + 256 < opcodes(saved, "MEMOIZE") / 10


@pytest.mark.parametrize(
    "saved",
    [
        pickle.dumps(rows(500), 2),
        pickle.dumps([rows(500), bytes(100_000)]),
        pickle.dumps([rows(500), "x" * 254]),
        pickle.dumps([rows(500), "x" * 300]),
        pickle.dumps(rows(500)) + b"more.",
        pickle.dumps(rows(500))[:-1],
        b"",
    ],
    ids=["no frames", "bytes outside frames", "254 letters", "300 letters", "more after it", "cut short", "empty"],
)
def test_any_other_pickle_is_left_as_it_is(saved):
    data = bytearray(saved)
    assert not pruning.prune(data) and data == saved


def test_a_damaged_pickle_reads_alike_with_and_without_it(monkeypatch):
    def outcome(data, large_bytes):
        monkeypatch.setattr(inert, "_LARGE_BYTES", large_bytes)
        try:
            return repr(inert.load(data))
        except Exception:
            return None

    saved, generator, results = pickle.dumps(rows(300)[:-1]), random.Random(0), []
    for _ in range(60):
        data = bytearray(saved)
        data[generator.randrange(len(data))] = generator.choice([*MEMO_BYTES, generator.randrange(256)])
        results.append(outcome(bytes(data), 0))
        assert results[-1] == outcome(bytes(data), 1 << 30)
    assert None in results and any(results)


def test_a_real_checkpoints_metadata_is_pruned(tmp_path, monkeypatch):
    state = {f"layer.{number}": stock.noise((3, 2), seed=number) for number in range(100)} | {"step": torch.tensor(4)}
    stock.save(state, tmp_path / "in", "dcp")
    assert pruning.prune(bytearray((tmp_path / "in/.metadata").read_bytes()))
    monkeypatch.setattr(inert, "_LARGE_BYTES", 0)
    stock.assert_same_tensors(bridge.to_torch(tmp_path / "in"), state)
