"""Proves merging and writing adapters against the real PEFT, by logits. Exits with 1 if anything is off.

python scripts/trainers/resume_peft.py
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import make_peft
import numpy as np
import optax
import peft
import tiny
import tiny_nnx
import torch
from flax import nnx
from safetensors.torch import load_file

import bridge

TARGETS = ["left", "up", "down"]
MODULE = "base_model.model.blocks.{n}.{layer}"
RULES = [
    bridge.Rule(f"{MODULE}.lora_A.weight", "blocks/{n}/{layer}/lora/lora_a", "r i -> i r"),
    bridge.Rule(f"{MODULE}.lora_B.weight", "blocks/{n}/{layer}/lora/lora_b", "o r -> r o"),
]


class Adapted(nnx.Module):
    """A layer with a LoRA. `nnx.LoRA` has no scale, so it is applied here, and the factors train as they do in PEFT."""

    def __init__(self, base, rank, scale):
        self.base, self.scale = base, scale
        self.lora = nnx.LoRA(base.in_features, rank, base.out_features, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.base(x) + self.scale * self.lora(x)


def statebridge(*arguments):
    subprocess.run([sys.executable, "-m", "bridge", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


@torch.no_grad()
def check_merges(root):
    """The merged folder gives the logits of the base with the adapter loaded. The control is the base alone."""
    make_peft.make(root)
    for name, case in make_peft.CASES.items():
        out = root / "merged" / name
        bridge.convert(bridge.open(root / "bases" / case.base, adapter=root / name), out, to="safetensors")
        expected = load_file(root / f"{name}.safetensors")["logits"]
        if case.base == "bf16":  # rounding the sum moves the logits, so PEFT's own merge is the measure
            adapted = peft.PeftModel.from_pretrained(make_peft.load_base(root, case), root / name)
            expected = adapted.merge_and_unload()(make_peft.TOKENS).logits
        models = make_peft.auto_class(case).from_pretrained(out), make_peft.load_base(root, case)
        ours, control = (model(make_peft.TOKENS).logits.flatten().tolist() for model in models)
        yield tiny.judge(f"merging {name}", expected.flatten().tolist(), ours, control)


def nnx_model(adapter, is_scaled=True):
    model = bridge.to_jax(tiny.Net().state_dict(), like=tiny_nnx.Net(), rules=tiny_nnx.RULES)
    for n, block in enumerate(model.blocks):
        for layer in TARGETS:
            module = MODULE.format(n=n, layer=layer)
            rank = adapter["model"][f"{module}.lora_A.weight"].shape[0]
            scale = adapter["lora_scale"][module] if is_scaled else 1.0
            setattr(block, layer, Adapted(getattr(block, layer), rank, scale))
    like = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, bridge.to_jax(adapter, like=like, rules=RULES, subtree="model"))
    return model


def train_in_nnx(model):
    optimizer = nnx.Optimizer(model, optax.adam(tiny.RATE), wrt=nnx.LoRAParam)
    for step in range(tiny.HANDED_BACK):
        gradient = nnx.grad(tiny_nnx.Net.__call__, argnums=nnx.DiffState(0, nnx.LoRAParam))
        optimizer.update(model, gradient(model, tiny.batch(step).numpy()))


def logits_in_nnx(model):
    x = model.embed(tiny.batch(0).numpy()[:, :-1]) + model.shift[...]
    for block in model.blocks:
        x = block(x)
    return np.ravel(model.embed.attend(x)).tolist()


def logits_in_peft(folder):
    model, logits = tiny.Net(), []
    model.head.register_forward_hook(lambda module, inputs, output: logits.extend(output.flatten().tolist()))
    peft.PeftModel.from_pretrained(model, folder)(tiny.batch(0))
    return logits


def check_hand_back(root):
    """An adapter goes to nnx.LoRA, is trained there, and gives the same logits in PEFT."""
    start = root / "start"
    make_peft.save_adapter(
        tiny.Net(), start, {"target_modules": TARGETS, "use_rslora": True, "rank_pattern": {"up": 2}}
    )
    adapter = bridge.open(start, whole=True)
    model = nnx_model(adapter)
    unscaled = logits_in_nnx(nnx_model(adapter, is_scaled=False))
    yield tiny.judge("an adapter in nnx.LoRA", logits_in_peft(start), logits_in_nnx(model), unscaled)

    train_in_nnx(model)
    trained, factors = logits_in_nnx(model), nnx.state(model, nnx.LoRAParam)
    bridge.convert({"model": factors}, root / "whole", like=adapter, rules=RULES)
    bridge.convert(factors, root / "plain", like=start, rules=RULES)
    statebridge("convert", root / "whole", root / "orbax", "--whole")
    back = (root / "orbax", root / "new", "--like", start, "--whole")
    statebridge("convert", *back, "--dry-run")
    statebridge("convert", *back)
    statebridge("convert", *back, "--overwrite")
    statebridge("verify", *back)
    statebridge("inspect", root / "new", "--whole")
    for name, title in {"whole": "a whole like", "plain": "a plain like", "new": "the command line"}.items():
        yield tiny.judge(f"handed back with {title}", trained, logits_in_peft(root / name), logits_in_peft(start))

    layer = model.blocks[1].down
    layer.scale = 0.3
    scales = {**adapter["lora_scale"], MODULE.format(n=1, layer="down"): layer.scale}
    whole = bridge.open(root / "whole", whole=True)
    bridge.convert({**whole, "lora_scale": scales}, root / "rescaled", like=whole)
    yield tiny.judge("a changed scale", logits_in_nnx(model), logits_in_peft(root / "rescaled"), trained)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        passed = [*check_merges(Path(folder, "merges")), *check_hand_back(Path(folder))]
    sys.exit(0 if all(passed) else 1)
