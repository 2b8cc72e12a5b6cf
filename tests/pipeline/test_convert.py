"""Random trees through every pair of formats, checked by the stock reader of each."""

import itertools
import tempfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bridge
from tests.support import LONG, stock

PAIRS = list(itertools.product(stock.SUFFIXES, repeat=2))
ODD = [
    "a",
    "A",
    "b",
    "a.b",
    "a/b",
    "a/",
    "0",
    "",
    "..",
    "../up",
    "/abs",
    "é ü",
    "x\ny",
    "[red]",
    "k" * 300,
    "__metadata__",
    "_METADATA",
    "bridge.json",
    "value",
]


@st.composite
def arrays(draw):
    shape = tuple(draw(st.lists(st.sampled_from([0, 1, 2, 3, 3, 5, 5, 17]), max_size=3)))
    tensor = stock.noise(
        shape, draw(st.sampled_from([d for d in stock.DTYPES if d != "complex128"])), draw(st.integers(0, 99))
    )
    views = [
        lambda t: t,
        lambda t: t.permute(list(range(t.dim()))[::-1]),
        lambda t: t[::2] if t.dim() else t,
        lambda t: t.expand(2, *t.shape),
    ]
    return draw(st.sampled_from(views))(tensor)


keys = st.sampled_from(ODD) | st.integers(0, 2)
values = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.binary(max_size=3)
nodes = st.recursive(
    arrays() | arrays() | values,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3).map(OrderedDict)
    ),
    max_leaves=8,
)


def signatures(tree, skip_empty):
    found = [stock.numpy(leaf) for leaf in torch.utils._pytree.tree_leaves(tree) if stock.is_array(leaf)]
    return sorted((array.shape, str(array.dtype), array.tobytes()) for array in found if array.size or not skip_empty)


@pytest.mark.parametrize(("first", "second"), PAIRS)
@settings(max_examples=300 if LONG else 12)
@given(st.dictionaries(keys, nodes, min_size=1, max_size=4), arrays(), st.sampled_from([64, 2000, "512MiB"]))
def test_any_tree_survives_any_two_formats(first, second, tree, tied, budget):
    tree |= {"tied": tied, "again": [tied]}
    with tempfile.TemporaryDirectory() as folder:
        one, two = Path(folder, "one" + stock.SUFFIXES[first]), Path(folder, "two" + stock.SUFFIXES[second])
        bridge.convert(tree, one, to=first, max_memory=budget)
        bridge.convert(one, two, to=second, max_memory=100)
        back = bridge.to_torch(two)
        stock.assert_identical(back, tree)
        assert back["tied"] is back["again"][0]
        assert signatures(stock.load(two, second), second == "orbax") == signatures(tree, second == "orbax")
        assert bridge.verify(two).ok and bridge.verify(tree, two).ok
        assert {entry.name for entry in Path(folder).iterdir()} == {one.name, two.name}


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_what_a_stock_writer_saved_reaches_a_stock_reader(first, second, tmp_path):
    state = {
        "model": {"square": stock.noise((7, 7)), "odd": stock.noise((13, 3, 5), "bfloat16")},
        "step": torch.tensor(3),
    }
    source = stock.save(state, tmp_path / f"in{stock.SUFFIXES[first]}", first)
    out = tmp_path / f"out{stock.SUFFIXES[second]}"
    report = bridge.convert(source, out, to=second, max_memory=100)
    assert (report.tensors, report.nbytes) == (3, 7 * 7 * 4 + 13 * 3 * 5 * 2 + 8)
    stock.assert_same_tensors(stock.load(out, second), state)
    assert bridge.verify(source, out).ok
    state["model"]["square"] = state["model"]["square"].T
    assert "model.square" in bridge.verify(state, out).problems[0]


@pytest.mark.parametrize("format", stock.SUFFIXES)
def test_names_that_collide_on_disk_stay_apart(format, tmp_path):
    state = {
        "a.b": torch.ones(2),
        "a": {"b": torch.zeros(2)},
        "l": [torch.ones(1)],
        "l.0": torch.zeros(1),
        1: 5,
        "1": {"x": 6},
    }
    bridge.convert(state, out := tmp_path / f"out{stock.SUFFIXES[format]}", to=format)
    stock.assert_identical(bridge.to_torch(out), state)


@pytest.mark.parametrize("keys", [[""], ["a/"], ["a", "a/"], ["", "/", "0"]])
def test_names_that_tensorstore_adds_no_slash_to(keys, tmp_path):
    state = {key: stock.noise((3, 3), seed=seed) for seed, key in enumerate(keys)}
    bridge.convert(state, tmp_path / "ours")
    assert signatures(stock.load(tmp_path / "ours", "orbax"), True) == signatures(state, True)
    if len(keys) == 1:
        stock.assert_same_tensors(bridge.to_torch(stock.save(state, tmp_path / "theirs", "orbax")), state)


def test_lazy_flags_and_strides_are_resolved(tmp_path):
    counting = torch.arange(15.0).reshape(3, 5)
    z = torch.tensor([1 + 2j, 3 - 4j])
    state = {
        "t": counting.T,
        "column": counting[:, 1],
        "rows": counting[::2],
        "wide": counting[0].expand(4, 5),
        "conj": z.conj(),
        "neg": z.clone().conj().imag,
    }
    for source in (state, stock.save(state, tmp_path / "a.pt", "torch"), stock.save(state, tmp_path / "a", "dcp")):
        for copy in (True, False):
            result = bridge.to_jax(source, copy=copy)
            assert all(np.array_equal(result[name], stock.numpy(tensor)) for name, tensor in state.items())
