"""The folders that the real Trainer and accelerate wrote, by scripts/trainers/make_hugging_face.py."""

import json
import shutil
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file

import bridge
from tests.support import stock

RUNS = Path(__file__).parents[1] / "data/runs/hugging_face"
NAMES = sorted(folder.name for folder in RUNS.iterdir())


def run(name):
    return RUNS / name / "checkpoint-3"


def copy_of(name, tmp_path):
    return shutil.copytree(run(name), tmp_path / name)


def param_names(name):
    """The optimizer's order, as the live objects had it. ZeRO records it itself."""
    file = RUNS / name / "param_names.json"
    return json.loads(file.read_text()) if file.exists() else []


def naming(name):
    return [bridge.Sections(param_names=param_names(name))]


def whole(folder):
    with warnings.catch_warnings(action="ignore"):
        return bridge.open(folder, whole=True)


def expected(name):
    """The live weights and moments. accelerate's safetensors file has no trace of a tied weight's second name."""
    tensors = load_file(RUNS / name / "expected.safetensors")
    if name == "accelerate-ddp":
        del tensors["model.head.weight"]
    return tensors


def weights_and_moments(state):
    tensors = {f"model.{name}": tensor for name, tensor in state["model"].items()}
    for name, slots in state["optim"]["state"].items():
        tensors |= {f"optim.state.{name}.{slot}": slots[slot] for slot in ("exp_avg", "exp_avg_sq")}
    return tensors


def assert_is_live_state(state, name):
    stock.assert_same_tensors(weights_and_moments(state), expected(name))


def load(file):
    return torch.load(file, weights_only=False)


def edit(file, change):
    """Change the value in a JSON or torch.save file in place."""
    is_json = file.suffix == ".json"
    value = json.loads(file.read_text()) if is_json else load(file)
    change(value)
    if is_json:
        file.write_text(json.dumps(value))
    else:
        torch.save(value, file)
