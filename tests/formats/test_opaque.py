"""Objects of unknown classes are carried as their pickles, and never built."""

import argparse
import enum
import os
import pickle
import sys
import types

import numpy as np
import pytest
import torch

import bridge
from tests.support import stock
from tests.support.messages import refusal, with_warnings


@pytest.fixture
def classes(monkeypatch):
    """A module of a trainer's own classes, which counts the objects that are built."""
    module = types.ModuleType("trainer")
    module.built = 0

    class Node:
        class Inner(dict):
            pass

        def __setstate__(self, state):
            module.built += 1
            vars(self).update(state)

    class Sized:
        def __new__(cls, *, size):
            made = super().__new__(cls)
            made.size = size
            return made

        def __getnewargs_ex__(self):
            return (), {"size": self.size}

    module.Node, module.Sized, module.Kind = Node, Sized, enum.Enum("Kind", "A B", module="trainer")
    Sized.__new__.__module__, Sized.__new__.__qualname__ = "trainer", "Sized.__new__"
    for name, kind in {"Node": Node, "Node.Inner": Node.Inner, "Sized": Sized}.items():
        kind.__module__, kind.__qualname__ = "trainer", name
    monkeypatch.setitem(sys.modules, "trainer", module)
    return module


def state_with(classes):
    root, child = classes.Node(), classes.Node()
    root.children = [child, child]
    child.parent = root
    child.values = {"set": {1}, "bytes": b"\xff", "array": np.arange(3), "tensor": stock.noise((2, 3))}
    return {
        "weight": stock.noise((3, 3)),
        "cycle": root,
        "nested": classes.Node.Inner(a=1),
        "keywords": classes.Sized(size=4),
        "args": argparse.Namespace(kind=classes.Kind.B, dtype=torch.bfloat16),
        "by_kind": {classes.Kind.A: 1},
        "class": classes.Node,
    }


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("format", ["orbax", "dcp", "safetensors", "torch"])
def test_they_come_back_through_every_format(format, protocol, classes, tmp_path):
    torch.save(state_with(classes), tmp_path / "in.pt", pickle_protocol=protocol)
    opened = bridge.open(tmp_path / "in.pt", whole=True)
    with_warnings(bridge.convert, opened, tmp_path / "middle", to=format)
    _, warned = with_warnings(bridge.convert, tmp_path / "middle", tmp_path / "out.pt")
    assert bridge.verify(opened, tmp_path / "out.pt").ok
    assert classes.built == 0 and "cycle" in warned

    loaded = torch.load(tmp_path / "out.pt", weights_only=False)
    first, second = loaded["cycle"].children
    assert first is second and first.parent is loaded["cycle"]
    stock.assert_identical(first.values, state_with(classes)["cycle"].children[0].values)
    assert type(loaded["nested"]) is classes.Node.Inner and loaded["nested"] == {"a": 1}
    assert loaded["keywords"].size == 4
    assert loaded["args"] == argparse.Namespace(kind=classes.Kind.B, dtype=torch.bfloat16)
    assert loaded["by_kind"] == {classes.Kind.A: 1} and loaded["class"] is classes.Node


def test_they_go_through_jax_unopened(classes, tmp_path):
    torch.save(state_with(classes), tmp_path / "in.pt")
    state = bridge.to_jax(bridge.open(tmp_path / "in.pt", whole=True))
    assert repr(state["cycle"]) == "<unopened trainer.Node>" and classes.built == 0
    with_warnings(bridge.convert, state, tmp_path / "out.pt")
    assert torch.load(tmp_path / "out.pt", weights_only=False)["keywords"].size == 4


def test_verify_sees_another_object(classes, tmp_path):
    for name, size in (("a.pt", 1), ("b.pt", 2)):
        torch.save({"weight": torch.ones(1), "object": classes.Sized(size=size)}, tmp_path / name)
    first, second = (bridge.open(tmp_path / name, whole=True) for name in ("a.pt", "b.pt"))
    assert bridge.verify(first, first).ok and not bridge.verify(first, second).ok


def test_without_whole_they_are_refused(classes, tmp_path):
    torch.save(state_with(classes), tmp_path / "in.pt")
    assert "trainer.Node" in refusal(bridge.convert, bridge.open(tmp_path / "in.pt"), tmp_path / "out")


def test_a_call_in_a_pickle_is_not_made(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"weight": torch.ones(1), "object": MakesAFolder()}, tmp_path / "in.pt")
    opened = bridge.open(tmp_path / "in.pt", whole=True)
    bridge.to_torch(opened)
    with_warnings(bridge.convert, opened, tmp_path / "out.pt")
    bridge.to_torch(tmp_path / "out.pt")
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "out.pt", weights_only=True)
    assert not (tmp_path / "made").exists()
