"""Presets that another package declares as entry points."""

import importlib.metadata
import sys

import pytest
import torch
from typer.testing import CliRunner

import bridge
from bridge.cli.commands import app

MODULE = '''
from __future__ import annotations
from typing import Literal
from bridge import Rule

calls = []

def moe(experts: int, gain=1.0, name: str | None = None, dense: list[int] = (), axes=(0,), fused: bool = False,
        kind: Literal["a", "b"] = "a", mesh: NotImported = None):
    """Our experts.

    More about them.
    """
    calls.append(dict(experts=experts, gain=gain, name=name, dense=dense, axes=axes, fused=fused))
    return [Rule("e.{e}.w", "w", "o -> e o", {"e": experts}, scale=gain)]

def heads(**anything):
    calls.append(anything)
    return Rule("q", "q", "(h d) -> h d", {"d": "head_dim"})

def crashes():
    return 1 / 0

def forgets():
    pass
'''
ENTRY_POINTS = """
[statebridge.presets]
moe = our_presets:moe
heads = our_presets:heads
crashes = our_presets:crashes
forgets = our_presets:forgets
broken = no_such_module:rules
constant = our_presets:calls
hf-qwen3-maxtext = our_presets:crashes
"""


def install(folder, package, entry_points):
    info = folder / f"{package}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(entry_points)


def cli(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Installs the package, and gives the arguments that its presets were called with."""
    (tmp_path / "our_presets.py").write_text(MODULE)
    install(tmp_path, "ours", ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield importlib.import_module("our_presets").calls
    del sys.modules["our_presets"]


def test_settings_keep_their_types_from_python_the_command_line_and_job_files(calls, tmp_path):
    expected = {"experts": 2, "gain": 0.5, "name": "7", "dense": [1, 3], "axes": (4, 5), "fused": True}
    bridge.convert({"e.0.w": torch.ones(3), "e.1.w": torch.ones(3)}, "in.pt")
    settings = "--set experts=2 --set gain=.5 --set name=7 --set dense=1,3 --set axes=4,5 --set fused=true"
    assert cli(f"convert in.pt a --preset moe {settings}").exit_code == 0
    assert repr(calls.pop()) == repr(expected)

    table = 'experts = 2, gain = 0.5, name = "7", dense = [1, 3], axes = [4, 5], fused = true'
    (tmp_path / "jobs.toml").write_text(f'[[job]]\nsource="in.pt"\ndestination="b"\npreset="moe"\nset={{{table}}}')
    assert cli("batch jobs.toml").exit_code == 0
    assert repr(calls.pop()) == repr(expected | {"axes": [4, 5]})
    for output in "ab":
        assert bridge.to_jax(output)["w"].tolist() == [[0.5] * 3] * 2

    assert bridge.preset("moe", experts=64, dense=[1.5])[0].sizes == {"e": 64}
    assert calls.pop()["dense"] == [1.5]
    assert bridge.preset("heads", head_dim=8, other=[1])[0].sizes == {"d": 8}
    assert calls.pop() == {"other": [1]}


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("moe", "needs the setting experts. Give it as in --set experts="),
        ("moe --set experts=many", "experts must be a whole number, not 'many'"),
        ("moe --set experts=2 --set dense=1,x", "dense must be a list"),
        ("moe --set experts=2 --set kind=c", "kind must be one of a, b"),
        ("moe --set expert=2", "The nearest is experts"),
        ("mo", "The nearest is moe"),
        ("broken", "no_such_module:rules in the package ours: ModuleNotFoundError"),
        ("constant", "must be a function"),
        ("crashes", "The preset crashes failed: ZeroDivisionError"),
        ("forgets", "gave no rules"),
    ],
)
def test_mistakes_are_named(calls, arguments, message):
    result = cli(f"presets {arguments}")
    assert result.exit_code == 1 and message in result.stderr


def test_the_list_survives_a_preset_that_cannot_be_loaded(calls):
    lines = {line.split()[0]: line for line in cli("presets").stdout.splitlines()}
    assert lines["moe"].endswith(" Our experts.")
    assert "cannot be loaded" in lines["broken"]
    assert "dense Qwen3" in lines["hf-qwen3-maxtext"]


def test_a_built_in_name_wins_without_a_search(calls, monkeypatch):
    monkeypatch.delattr(importlib.metadata, "entry_points")
    assert len(bridge.preset("hf-qwen3-maxtext")) > 10


def test_a_name_that_two_packages_declare_is_refused(calls, tmp_path):
    install(tmp_path, "theirs", "[statebridge.presets]\nmoe = their_presets:moe\n")
    with pytest.raises(bridge.BridgeError, match="package ours and their_presets:moe in the package theirs"):
        bridge.preset("moe", experts=2)
