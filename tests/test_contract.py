"""What users rely on. Add to these, and never change or remove a line."""

import dataclasses
import inspect
import subprocess
import sys
import zipfile
from collections import OrderedDict

import pytest
import torch
import typer.main

import bridge
from bridge.cli.commands import app
from tests.support import DATA, ROOT, stock

PICK = "subtree=None, include=(), exclude=(), dtype=None"
SIGNATURES = {
    "to_jax": f"source, *, like=None, rules=(), mesh=None, copy=True, {PICK}, direction=None, progress=None",
    "to_torch": f"source, *, like=None, rules=(), mesh=None, copy=True, lr=None, {PICK}, direction=None, progress=None",
    "convert": "source, destination, *, to=None, like=None, rules=(), direction=None, lr=None, step=None, "
    f"item='default', max_memory='512MiB', overwrite=False, {PICK}, group=None, progress=None",
    "plan": f"source, *, to=None, like=None, rules=(), direction=None, lr=None, {PICK}",
    "inspect": "source",
    "verify": f"source, converted=None, *, like=None, rules=(), direction=None, lr=None, {PICK}, progress=None",
    "get_state": "model, optimizers=(), *, ignored_modules=None, ignored_states=None",
    "set_state": "model, optimizers=(), *, state, strict=True, broadcast_from_rank0=False",
    "gather": "state, *, cpu_offload=False, ranks_only=(), group=None",
    "map_state": "fn, state",
    "OrbaxWriter": "path, *, rules=(), like=None, step=None, overwrite=False, item='default', max_memory='512MiB'",
    "OrbaxReader": "path, *, rules=(), lr=None",
    "Rule": "torch, jax, layout=None, sizes=<factory>, *, collection=None, flip=(), scale=1.0, offset=0.0, "
    "variant=None",
    "Skip": "torch=None, jax=None, reason=''",
    "Keep": "torch=None, jax=None, reason=''",
    "Tie": "torch, to, *, optional=False",
    "Fuse": "whole, parts, layout=None, sizes=<factory>",
    "Sections": "model=None, optimizer=None, *, param_names=(), outline=(), step_offset=None",
    "preset": "name, **sizes",
    "infer_rules": "torch_module, flax_model, *, hints=None, rules=(), transpose_kernel=None",
    "to_optax": "source, *, like=None, rules=(), schedule=None, decoupled=None, frozen=()",
}
FIELDS = {
    "Summary": "source format tensors nbytes entries notes",
    "Plan": "format tensors nbytes entries notes",
    "Report": "ok source destination format tensors nbytes seconds problems notes plan",
}
MAPPING = "--rules --preset --set --like --direction --lr --subtree --include --exclude --dtype --json"
FLAGS = {
    "convert": f"source destination --to --step --item --max-memory --overwrite --dry-run {MAPPING}",
    "inspect": "source --json",
    "verify": f"source converted {MAPPING}",
    "batch": "file --jobs --max-memory --dry-run --json",
    "presets": "name --set",
}


def test_public_names():
    assert set(bridge.__all__) == {*SIGNATURES, *FIELDS, "BridgeError", "Rules"}
    for name, expected in SIGNATURES.items():
        parameters = inspect.signature(getattr(bridge, name)).parameters.values()
        assert str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters])) == f"({expected})"
    for name, expected in FIELDS.items():
        assert [field.name for field in dataclasses.fields(getattr(bridge, name))] == expected.split()


def test_commands_and_flags():
    commands = typer.main.get_command(app).commands
    found = {
        name: {flag for parameter in command.params for flag in parameter.opts} for name, command in commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}


def format_1_state():
    """What tests/data/format-1 was converted from: `ruled` with FORMAT_1_RULES, and the others with none."""
    weight = torch.arange(15.0).reshape(5, 3)
    model = OrderedDict([("embed.weight", weight), ("head.weight", weight), ("n", torch.tensor(2**40))])
    model["fc.weight"] = torch.arange(9.0).reshape(3, 3).bfloat16()
    extras = {3: (b"", float("inf"), {1}), "a/b": torch.arange(3), "empty": torch.ones(0, 2), "dtype": torch.int8}
    return {"model": model, "step": 7, "name": "run", "extras": extras}


FORMAT_1_RULES = [
    bridge.Rule("{name}.weight", "{name}/kernel", "o i -> i o", {"name": ["embed", "fc"]}),
    bridge.Tie("head.weight", to="embed.weight"),
    bridge.Keep(torch="n"),
]


@pytest.mark.parametrize("name", ["orbax", "ruled/7", "dcp", "shards", "file.safetensors", "file.pt"])
def test_format_1_still_opens(name):
    path = DATA / "format-1" / name
    stock.assert_identical(bridge.to_torch(path), format_1_state())
    assert bridge.verify(path).ok


def test_a_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    code = f"import bridge; bridge.convert('{DATA}/torch-2.3/dcp', 'out'); print(bridge.__file__)"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert result.stdout.startswith(str(tmp_path)) and stock.load(tmp_path / "out", "orbax")["step"] == 7
