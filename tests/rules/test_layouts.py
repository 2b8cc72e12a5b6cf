"""Box-wise rearranging equals einops on the whole array."""

import math
import tempfile
from pathlib import Path

import einops
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bridge
from bridge import Rule
from bridge.storage import local
from tests.support import LONG, stock


@st.composite
def grouped(draw, axes):
    groups = []
    for axis in draw(st.permutations(axes)):
        groups[-1].append(axis) if groups and draw(st.booleans()) else groups.append([axis])
    return " ".join(f"({' '.join(group)})" for group in groups + [["1"]] * draw(st.integers(0, 1))).replace("(1)", "1")


@settings(max_examples=3000 if LONG else 150)
@given(st.data())
def test_random_rules_equal_einops_and_invert_exactly(data):
    axes = list("abcd"[: data.draw(st.integers(1, 4))])
    sizes = {axis: data.draw(st.sampled_from([1, 2, 3, 3, 5])) for axis in axes}
    layers, parts = data.draw(st.sampled_from([0, 1, 3, 11])), data.draw(st.sampled_from([0, 0, 2]))
    left, right = data.draw(grouped(axes + ["p"] * bool(parts))), data.draw(grouped(axes + ["n"] * bool(layers)))
    flip = data.draw(st.lists(st.sampled_from(axes), max_size=2, unique=True))
    rule = Rule(
        "w" + ".{n}" * bool(layers),
        "k" + "/{p}" * bool(parts),
        f"{left} -> {right}",
        sizes | ({"p": parts} if parts else {}),
        flip=flip,
    )

    shape = [layers or 1, parts or 1, *sizes.values()]
    whole, names = np.arange(math.prod(shape), dtype=np.int16).reshape(shape), " ".join(axes)
    given = einops.rearrange(whole if parts else whole[:, 0], f"n {'p' * bool(parts)} {names} -> n {left}")
    flipped = np.flip(whole, [2 + axes.index(axis) for axis in flip])
    wanted = einops.rearrange(flipped if layers else flipped[0], f"{'n' * bool(layers)} p {names} -> p {right}")
    state = {f"w.{n}" if layers else "w": torch.from_numpy(np.array(array)) for n, array in enumerate(given)}
    expected = {f"k.{p}" if parts else "k": array for p, array in enumerate(wanted)}

    budgets = st.sampled_from([16, 50, 400, 10_000])
    format = data.draw(st.sampled_from(["orbax", "safetensors"]))
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        source, out = Path(folder, "in"), Path(folder, "out" + stock.SUFFIXES[format])
        bridge.convert(state, source, to="dcp", max_memory=data.draw(budgets))
        bridge.convert(source, out, rules=[rule], max_memory=data.draw(budgets))
        stock.assert_same_tensors(stock.load(out, format), expected)
        bridge.convert(out, Path(folder, "back.pt"), direction="to_torch", max_memory=data.draw(budgets))
        stock.assert_identical(torch.load(Path(folder, "back.pt")), state)


def test_grouped_query_attention_splits_unequally():
    q, k, v = (stock.noise((2, rows, 4, 5), seed=rows + n) for n, rows in enumerate((3, 1, 1)))
    fused = {"qkv": torch.cat([q, k, v], 1).reshape(-1, 5)}
    rule = Rule("qkv", "{part}", "(g part d) e -> e (g part) d", {"d": 4, "part": {"query": 3, "key": 1, "value": 1}})
    result = bridge.to_jax(fused, rules=[rule])
    expected = {name: t.reshape(-1, 4, 5).permute(2, 0, 1) for name, t in {"query": q, "key": k, "value": v}.items()}
    stock.assert_same_tensors(result, expected)
    stock.assert_same_tensors(bridge.to_torch(result, rules=[rule]), fused)


def test_experts_and_layers_stack_in_numeric_order():
    state = {f"l.{n}.e.{x}.w": torch.full((2, 3), 100.0 * n + x) for n in sorted(range(12), key=str) for x in range(3)}
    result = bridge.to_jax(state, rules=[Rule("l.{n}.e.{x}.w", "moe/w", "o i -> x n i o")])["moe"]["w"]
    assert bridge.plan(state, rules=[Rule("l.{n}.e.{x}.w", "w")]).entries[0].source == "l.{0..11}.e.{0..2}.w"
    assert result.shape == (3, 12, 3, 2) and np.array_equal(
        result[:, :, 0, 0], np.arange(3)[:, None] + 100 * np.arange(12)
    )


def test_scale_and_offset_are_marked_and_move_the_moments():
    w, m, v = (torch.rand(3, 3) for _ in range(3))
    groups = [{"params": ["w"], "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0, "amsgrad": False}]
    state = {
        "model": {"w": w},
        "optim": {"state": {"w": {"step": torch.tensor(2.0), "exp_avg": m, "exp_avg_sq": v}}, "param_groups": groups},
    }
    rules = [Rule("w", "k", "o i -> i o", scale=0.25, offset=1.0)]
    result = bridge.to_jax(state, rules=rules)
    expected = {"step": torch.tensor(2.0), "exp_avg": m.T * 4, "exp_avg_sq": v.T * 16}
    stock.assert_same_tensors(result, {"model": {"k": w.T * 0.25 + 1}, "optim": {"state": {"k": expected}}})
    plan = bridge.plan(state, rules=rules)
    assert [entry.status for entry in plan.entries if "state" in entry.source or entry.source == "model.w"].count(
        "scaled"
    ) == 3
    assert "changes how training goes on" in plan.notes[0]


@pytest.mark.parametrize("format", ["orbax", "safetensors"])
def test_no_source_byte_is_read_much_more_than_once(format, tmp_path, monkeypatch):
    state = {f"l.{n}.q": stock.noise((512, 768), seed=n) for n in range(3)}
    bridge.convert(state, tmp_path / "in", to="dcp", max_memory="32MiB")
    read, original = [], local.pread
    monkeypatch.setattr(local, "pread", lambda fd, at, out: read.append(len(out)) or original(fd, at, out))
    rule = Rule("l.{n}.q", "q", "(h d two) e -> e n h (two d)", {"h": 4, "two": 2})
    report = bridge.convert(tmp_path / "in", tmp_path / "out", to=format, rules=[rule], max_memory="16MiB")
    assert report.nbytes <= sum(read) < 1.1 * report.nbytes
