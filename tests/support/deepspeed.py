"""The stored DeepSpeed runs, and the means to load and change their files with torch alone."""

import pickle
import shutil
import types
from pathlib import Path

import torch

from tests.support import stock

RUNS = Path(__file__).parents[1] / "data/runs/deepspeed"
ODD_NAMES = ["square.bias", "cube", "square.weight", "gain"]  # the small model's parameters, in its groups' order


class StandIn:
    """In place of any of DeepSpeed's classes."""

    def __init__(self, *arguments):
        self.arguments = arguments


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return StandIn if module.startswith("deepspeed.") else super().find_class(module, name)


_PICKLE = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler)


def run(name):
    return RUNS / name / "checkpoint"


def copied(name, folder):
    return shutil.copytree(run(name), folder / name)


def load(file):
    return torch.load(file, weights_only=False, pickle_module=_PICKLE)


def edit(folder, glob, change):
    files = list(folder.glob(glob))
    assert files
    for file in files:
        saved = load(file)
        change(saved)
        torch.save(saved, file)


def tensors_of(state):
    """The weights and the slots of a whole tree, by the names in `expected.safetensors`."""
    tensors = stock.tensors({"model": state["model"], "optim": {"state": state["optim"]["state"]}})
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(".step")}
