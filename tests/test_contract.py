"""What users rely on. Add to these, and never change or remove a line."""

import copy
import dataclasses
import inspect
import json
import pickle
import subprocess
import sys
import typing
import zipfile
from collections import OrderedDict

import pytest
import torch
import typer.main
from typer.testing import CliRunner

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
    "diff": f"a, b, *, rules=(), atol=0, rtol=0, {PICK}, direction=None, group=None, progress=None",
    "get_state": "model, optimizers=(), *, ignored_modules=None, ignored_states=None",
    "set_state": "model, optimizers=(), *, state, strict=True, broadcast_from_rank0=False",
    "gather": "state, *, cpu_offload=False, ranks_only=(), group=None",
    "map_state": "fn, state",
    "OrbaxWriter": "path, *, rules=(), like=None, step=None, overwrite=False, item='default', max_memory='512MiB'",
    "OrbaxReader": "path, *, rules=(), lr=None",
    "TorchSave": "state, *, rules=(), like=None",
    "TorchRestore": "like=None, *, rules=()",
    "Transfer": f"source, *, like, rules=(), {PICK}",
    "Rule": "torch, jax, layout=None, sizes=<factory>, *, collection=None, flip=(), scale=1.0, offset=0.0, "
    "variant=None, fallback=False, slices=None, pad=None, expected=False, when=None",
    "Skip": "torch=None, jax=None, reason='', *, when=None",
    "Keep": "torch=None, jax=None, reason='', *, when=None",
    "Tie": "torch, to, *, optional=False, when=None",
    "Fuse": "whole, parts, layout=None, sizes=<factory>, *, when=None",
    "Sections": "model=None, optimizer=None, *, param_names=(), outline=(), step_offset=None, copies=(), "
    "param_groups=(), collections=None, formats=None, assumes=None, when=None",
    "preset": "name, **sizes",
    "infer_rules": "torch_module, flax_model, *, hints=None, rules=(), transpose_kernel=None, partial=False",
    "compare": "torch_module, flax_model, *inputs, rules=(), atol=0.0001, rtol=0.0001, kwargs=None, flax_call=None",
    "to_optax": "source, *, like=None, rules=(), schedule=None, decoupled=None, frozen=()",
}
OPEN = "source, *, whole=False, dequantize=False, adapter=None"
ORBAX = "step_prefix=None, step_digits=None, orbax_layout='v0', numpy_leaves=False"
# The keyword arguments that these have gained.
ADDED_KEYWORDS = {
    "to_jax": "group=None",
    "to_torch": "group=None",
    "convert": f"{ORBAX}, resume=False",
    "plan": "group=None",
    "inspect": "stats=False, group=None, progress=None",
    "verify": "group=None",
    "get_state": "group=None",
    "set_state": "group=None",
    "OrbaxWriter": f"{PICK}, direction=None, {ORBAX}",
    "OrbaxReader": f"{PICK}, direction=None",
    "TorchSave": f"custom_metadata=None, max_memory='512MiB', {PICK}, direction=None",
    "TorchRestore": f"mesh=None, lr=None, {PICK}, direction=None, group=None",
    "Transfer": "direction=None, lr=None, max_memory='512MiB', group=None",
    "Sections": "lr_in_trace=None",
    "to_optax": "max_grad_norm=None, subtree=None, include=(), exclude=(), group=None",
}
FIELDS = {
    "Summary": "source format tensors nbytes entries notes",
    "Plan": "format tensors nbytes entries notes deletes",
    "Report": "ok source destination format tensors nbytes seconds problems notes plan",
    "Difference": "ok a b atol rtol tensors nbytes seconds entries notes",
    "Comparison": "ok first cause explanation entries notes",
}
ENTRY_FIELDS = {
    "a plan's entry": "source destination status shape dtype nbytes layout sharding note",
    "a summary's entry": "name shape dtype nbytes sharding value",
    "a difference's entry": "name status ok a b max_abs max_rel elements mismatched note",
    "a side of a difference's entry": "name shape dtype value nan inf",
    "a comparison's entry": "name path status absolute relative",
    "statistics": "minimum maximum norm nan inf",
}
REQUIRED = {"convert": "source destination", "inspect": "source", "verify": "source", "batch": "file", "presets": ""}
REQUIRED |= {"diff": "a b", "rules": "source --like"}
MAPPING = "--rules --preset --set --like --direction --lr --subtree --include --exclude --dtype --json"
FLAGS = {
    "convert": f"source destination --to --step --item --max-memory --overwrite --dry-run {MAPPING}",
    "inspect": "source --json --stats",
    "verify": f"source converted {MAPPING}",
    "diff": "a b --atol --rtol --rules --preset --set --direction --subtree --include --exclude --dtype --json "
    "--whole --dequantize --adapter",
    "batch": "file --jobs --max-memory --dry-run --json",
    "presets": "name --set",
    "rules": "source --like --rules --hint --whole",
}
OPENING = "--whole --dequantize --adapter"
ADDED_FLAGS = {
    "convert": f"--step-prefix --step-digits --orbax-layout --numpy-leaves --resume {OPENING}",
    "inspect": OPENING,
    "verify": OPENING,
}
PRESETS = """torchtitan-llama-maxtext torchtitan-qwen3-maxtext torchtitan-llama-hf torchtitan-qwen3-hf hf-llama-maxtext
hf-mixtral-maxtext hf-qwen2-maxtext hf-qwen3-maxtext hf-qwen3-moe-maxtext hf-gemma2-maxtext hf-gemma3-maxtext
hf-deepseek3-maxtext hf-gpt-oss-maxtext auto"""


def released_signature(text):
    return inspect.signature(eval(f"lambda {text.replace('<factory>', '...')}: None"))


def breaks(released, current):
    """How calls that were written for `released` could fail or change under `current`."""

    def positional(signature):
        return [name for name, one in signature.parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD]

    found = []
    if positional(current)[: len(positional(released))] != positional(released):
        found.append("the order of the arguments")
    for name, old in released.parameters.items():
        new = current.parameters.get(name)
        default = "<factory>" if old.default is ... else repr(old.default)
        if new is None or (new.kind is not old.kind and new.kind is not new.POSITIONAL_OR_KEYWORD):
            found.append(f"{name} is gone")
        elif old.default is not old.empty and repr(new.default) != default:
            found.append(f"the default of {name}")
    for name, new in current.parameters.items():
        is_required = new.default is new.empty and new.kind not in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
        if is_required and name not in released.parameters:
            found.append(f"{name} is new and required")
    return found


def test_public_names():
    assert set(bridge.__all__) >= {*SIGNATURES, *FIELDS, "BridgeError", "Rules", "open"}
    for name, text in (SIGNATURES | {"open": OPEN}).items():
        if name in ADDED_KEYWORDS:
            text += ", " if "*" in text else ", *, "
            text += ADDED_KEYWORDS[name]
        assert not breaks(released_signature(text), inspect.signature(getattr(bridge, name))), name
    assert not breaks(released_signature("self, source, *, out=None"), inspect.signature(bridge.Transfer.__call__))
    assert callable(bridge.Rules.load) and callable(bridge.Rules.to_toml) and issubclass(bridge.Rules, list)


@pytest.mark.parametrize("name", FIELDS)
def test_fields_of_results(name):
    released, fields = FIELDS[name].split(), dataclasses.fields(getattr(bridge, name))
    assert [field.name for field in fields[: len(released)]] == released
    assert all(field.default is not dataclasses.MISSING for field in fields[len(released) :])


@pytest.mark.parametrize(
    "text, is_allowed",
    [
        ("a, b=1, *, c=2, d=3", True),
        ("a, b=1, e=0, *, c=2", True),
        ("a, b=1, c=2", True),
        ("a, e=0, b=1, *, c=2", False),
        ("a, *, b=1, c=2", False),
        ("a, b=1", False),
        ("a, b=5, *, c=2", False),
        ("a, b, *, c=2", False),
        ("a, b=1, *, c=2, d", False),
    ],
)
def test_the_contract_allows_additions_and_nothing_else(text, is_allowed):
    assert bool(breaks(released_signature("a, b=1, *, c=2"), released_signature(text))) != is_allowed


@pytest.mark.parametrize("name", FLAGS)
def test_commands_and_flags(name):
    parameters = typer.main.get_command(app).commands[name].params
    released = FLAGS[name].split() + ADDED_FLAGS.get(name, "").split()
    arguments = [flag for flag in released if not flag.startswith("-")]
    assert {flag for parameter in parameters for flag in parameter.opts} >= set(released)
    assert [one.name for one in parameters if one.param_type_name == "argument"][: len(arguments)] == arguments
    assert {one.opts[0] for one in parameters if one.required} <= set(REQUIRED[name].split())


def test_presets_keep_their_names():
    listing = CliRunner().invoke(app, ["presets"]).stdout
    assert set(PRESETS.split()) <= set(listing.split())


def test_the_version_is_instant():
    command = [sys.executable, "-X", "importtime", "-m", "bridge", "--version"]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    assert result.stdout == f"statebridge {bridge.__version__}\n"
    assert "numpy" not in result.stderr


def test_json_keeps_its_fields(tmp_path):
    report = json.loads(bridge.convert({"w": torch.ones(2)}, tmp_path / "out").to_json())
    summary = json.loads(bridge.inspect(tmp_path / "out").to_json())
    difference = json.loads(bridge.diff(tmp_path / "out", tmp_path / "out").to_json())
    with_stats = json.loads(bridge.inspect(tmp_path / "out", stats=True).to_json())
    comparison = json.loads(bridge.compare(torch.nn.Identity(), lambda x: x, torch.ones(1)).to_json())
    found = {
        "Difference": difference,
        "Comparison": comparison,
        "a comparison's entry": comparison["entries"][0],
        "a difference's entry": difference["entries"][0],
        "a side of a difference's entry": difference["entries"][0]["a"],
        "statistics": with_stats["entries"][0]["stats"],
        "Report": report,
        "Plan": report["plan"],
        "Summary": summary,
        "a plan's entry": report["plan"]["entries"][0],
        "a summary's entry": summary["entries"][0],
    }
    for name, fields in (FIELDS | ENTRY_FIELDS).items():
        assert found[name].keys() >= set(fields.split()), name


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


LATER_RULES = [
    bridge.Rule("{name}.weight", "{name}/kernel", "o i -> i o", {"name": ["embed", "fc"]}, pad={"i": [3, 4]}),
    bridge.Tie("head.weight", to="embed.weight", optional=True),
    bridge.Rule("n", "a counter", fallback=True),
]


@pytest.mark.parametrize("name", ["ocdbt", "v1/7", "file.npz", "file.msgpack"])
def test_the_other_outputs_of_format_1_still_open(name):
    """tests/data/format-1-later was converted from `format_1_state` with LATER_RULES."""
    path = DATA / "format-1-later" / name
    stock.assert_identical(bridge.to_torch(path), format_1_state())
    assert bridge.verify(format_1_state(), path, rules=LATER_RULES).ok


def test_a_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    assert (tmp_path / f"statebridge-{bridge.__version__}.dist-info").is_dir()
    code = f"import bridge; bridge.convert('{DATA}/torch-2.3/dcp', 'out'); print(bridge.__file__)"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert result.stdout.startswith(str(tmp_path)) and stock.load(tmp_path / "out", "orbax")["step"] == 7


@pytest.mark.parametrize("name", bridge.__all__)
def test_type_hints_resolve(name):
    public = getattr(bridge, name)
    annotated = public.__init__ if inspect.isclass(public) else public
    assert typing.get_type_hints(annotated).keys() == getattr(annotated, "__annotations__", {}).keys()


def test_rules_that_the_first_release_pickled():
    expected = bridge.Rules([bridge.Rule("w", "kernel", "o i -> i o"), bridge.Skip(torch="rng"), bridge.Tie("a", "b")])
    loaded = pickle.loads((DATA / "format-1-rules.pickle").read_bytes())
    assert type(loaded) is bridge.Rules and loaded == expected


def test_a_deep_copy_of_a_transformation_is_equal_to_it():
    model = torch.nn.Linear(2, 2)
    transformation = bridge.to_optax(bridge.get_state(model, torch.optim.AdamW(model.parameters())))
    assert copy.deepcopy(transformation) == transformation
