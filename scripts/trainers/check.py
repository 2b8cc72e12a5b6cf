"""Proves the presets with the real MaxText, torchtitan and transformers. check.sh sets them up and runs this.

With --record, it also keeps the small outputs that the default tests use.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import torch
import transformers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import bridge

HERE = Path(__file__).parent
# No two axes have the same size, and the square root of the head size is not a power of two.
SIZES = argparse.Namespace(width=24, layers=5, heads=6, kv_heads=2, head_dim=8, hidden=28, vocabulary=36)
EXPERTS = 4
TOKENS = np.random.default_rng(0).integers(2, SIZES.vocabulary, (2, 16)).tolist()
MAXTEXT = {
    "base_emb_dim": SIZES.width,
    "base_num_decoder_layers": SIZES.layers,
    "base_num_query_heads": SIZES.heads,
    "base_num_kv_heads": SIZES.kv_heads,
    "head_dim": SIZES.head_dim,
    "base_mlp_dim": SIZES.hidden,
    "vocab_size": SIZES.vocabulary,
    "rope_use_scale": "false",
}
FAMILIES = {
    "llama": {},
    "mistral": {"decoder_block": "mistral"},
    "qwen3": {"decoder_block": "qwen3", "use_qk_norm": "true"},
    "mixtral": {
        "decoder_block": "mixtral",
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "base_moe_mlp_dim": SIZES.hidden,
        "megablox": "false",
        "sparse_matmul": "false",
    },
}
CASES = [
    ("llama", "default", True),
    ("llama", "llama3.1", False),
    ("mistral", "default", False),
    ("qwen3", "default", True),
    ("qwen3", "default", False),
    ("mixtral", "default", True),
    ("mixtral", "default", False),
]
TITAN = "torchtitan-llama-maxtext"


def run(*command):
    environment = {
        "DECOUPLE_GCLOUD": "TRUE",
        "JAX_PLATFORMS": "cpu",
        "HF_HUB_OFFLINE": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    result = subprocess.run(list(map(str, command)), env=os.environ | environment, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stdout[-3000:] + result.stderr[-6000:])


def maxtext(**job):
    run(options.maxtext, HERE / "run_maxtext.py", json.dumps(job))


def torchtitan(folder, steps, fused=True, tied=False):
    job = vars(SIZES) | {"folder": str(folder), "steps": steps, "tokens": TOKENS, "fused": fused, "tied": tied}
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    run(options.torchtitan, *launch, HERE / "run_torchtitan.py", json.dumps(job))
    return np.load(folder / "logits-0.npy")


def hugging_face(family, folder):
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=SIZES.width,
        num_hidden_layers=SIZES.layers,
        num_attention_heads=SIZES.heads,
        num_key_value_heads=SIZES.kv_heads,
        head_dim=SIZES.head_dim,
        intermediate_size=SIZES.hidden,
        vocab_size=SIZES.vocabulary,
        rms_norm_eps=1e-5,
        rope_theta=10_000.0,
        tie_word_embeddings=False,
        num_local_experts=EXPERTS,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(float(parameter.dim() == 1), 0.2)
    model.save_pretrained(folder)
    return model(torch.tensor(TOKENS)).logits.numpy()


def report(what, error, passed):
    print(f"{'ok    ' if passed else 'FAILED'} {what}: {error:.1e}", flush=True)
    failures.extend([what] * (not passed))


def recurrence_error(before, after, b1=0.9, b2=0.95):
    """How far second moments are from what Adam makes of those before, with the gradient that the first ones imply."""
    errors = []
    for (mu0, nu0), (mu1, nu1) in zip(before, after, strict=True):
        gradient = (mu1 - b1 * mu0) / (1 - b1)
        errors.append(np.abs(b2 * nu0 + (1 - b2) * gradient**2 - nu1).max() / nu1.max())
    return max(errors)


def maxtext_moments(path):
    import jax

    (adam, *_) = ocp.v1.load(path, checkpointable_name="items")["opt_state"]
    return list(
        zip(*([np.asarray(leaf) for leaf in jax.tree.leaves(adam[name])] for name in ("mu", "nu")), strict=True)
    ), int(adam["count"])


def titan_moments(path):
    dcp_to_torch_save(path, file := path.with_suffix(".pt"))
    state = torch.load(file, weights_only=False)["optimizer"]
    names = sorted(name for name in state if name.endswith(".exp_avg"))
    file.unlink()
    return [(state[name].numpy(), state[f"{name}_sq"].numpy()) for name in names], int(
        state[names[0].replace("exp_avg", "step")]
    )


def check_resumed(who, before, after):
    (old, start), (new, end) = before, after
    report(
        f"{who}'s next moments follow from the converted ones",
        error := recurrence_error(old, new),
        error < 1e-4 and end == start + 1,
    )
    report("  and not from reset ones", error := recurrence_error([(0, 0)] * len(old), new), error > 1e-2)


def main(work):
    expected, jobs = {}, []

    def ask(name, source, rules, settings, logits, like=None):
        bridge.convert(source, work / name, rules=rules, step=0, item="items", like=like)
        settings = (
            MAXTEXT
            | settings
            | {"base_output_directory": str(work / "unused"), "load_parameters_path": str(work / name / "0/items")}
        )
        jobs.append({"settings": settings, "tokens": TOKENS, "out": str(work / f"{name}.npz")})
        expected[name] = logits

    for family, rope, scan in CASES:
        logits = hugging_face(family, folder := work / f"hf-{family}")
        rules = bridge.preset(f"hf-{family.replace('mistral', 'llama')}-maxtext", rope=rope, scan=scan)
        ask(
            f"{family}-{rope}-{'scanned' if scan else 'unscanned'}",
            folder,
            rules,
            FAMILIES[family] | {"rope_type": rope, "scan_layers": scan},
            logits,
        )
    ask(
        "llama-wrong-rope",
        work / "hf-llama",
        bridge.preset("hf-llama-maxtext", rope="llama3.1"),
        {},
        expected["llama-default-scanned"],
    )

    logits, step3 = torchtitan(work / "titan", 3), work / "titan/checkpoint/step-3"
    for rope, scan in (("default", True), ("llama3.1", False)):
        ask(
            f"titan-{rope}",
            step3,
            bridge.preset(TITAN, rope=rope, scan=scan, head_dim=SIZES.head_dim),
            {"rope_type": rope, "scan_layers": scan},
            logits,
        )
    ask("titan-wrong-rope", step3, bridge.preset(TITAN, rope="llama3.1", head_dim=SIZES.head_dim), {}, logits)
    maxtext(logits=jobs)
    for name, logits in expected.items():
        error = np.abs(np.load(work / f"{name}.npz")["logits"] - logits).max()
        report(f"logits, {name}", error, error > 1e-2 if "wrong" in name else error < 1e-4)

    rules, steps = bridge.preset(TITAN, rope="default", head_dim=SIZES.head_dim), work / "maxtext/run/checkpoints"
    bridge.convert(step3, steps, rules=rules, step=2, item="items")
    maxtext(train=MAXTEXT | {"base_output_directory": str(work / "maxtext"), "steps": 4})
    check_resumed("MaxText", maxtext_moments(steps / "2"), maxtext_moments(steps / "3"))

    again = work / "again/checkpoint"
    bridge.convert(steps / "3", again / "step-4", rules=bridge.preset(TITAN, rope="default"), like=step3, lr=0.03)
    torchtitan(work / "again", 5)
    check_resumed("torchtitan", titan_moments(again / "step-4"), titan_moments(again / "step-5"))

    if options.record:
        torchtitan(work / "tied", 2, fused=False, tied=True)
        record(work, Path(options.record))


def record(work, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "tokens.json").write_text(json.dumps(TOKENS))
    for name in (
        "llama-default-scanned",
        "llama-llama3.1-unscanned",
        "qwen3-default-scanned",
        "mixtral-default-scanned",
        "titan-default",
    ):
        shutil.copy(work / f"{name}.npz", folder)
    for family in ("llama", "qwen3", "mixtral"):
        shutil.copy(work / f"hf-{family}/config.json", folder / f"{family}.json")
    copies = {
        "titan-2": "titan/checkpoint/step-2",
        "titan-3": "titan/checkpoint/step-3",
        "titan-tied": "tied/checkpoint/step-2",
        "maxtext-3": "maxtext/run/checkpoints/3",
    }
    for name, path in copies.items():
        shutil.copytree(work / path, folder / name)
    for marker in folder.rglob("commit_success.txt"):
        marker.write_text("")  # it names the temporary folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--maxtext", required=True, help="the Python of MaxText's environment")
    parser.add_argument("--torchtitan", required=True, help="the Python of torchtitan's environment")
    parser.add_argument("--record", help="a folder to replace with the stored outputs")
    options, failures = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as work:
        main(Path(work))
    raise SystemExit(bool(failures))
