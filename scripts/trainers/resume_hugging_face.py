"""Proves that the Trainer and accelerate resume from what comes back from JAX: `resume_hugging_face.py [NAME ...]`.

Each run is saved at step 3, goes on in NNX with Optax to step 6, and is resumed by the real library to step 10. Its
losses must be those of the unbroken run, and those of a control that has forgotten its moments must not.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import tiny
import tiny_llama_nnx
import tiny_nnx
import torch
from flax import nnx
from hugging_face_jobs import Job, launch, pretrained_model
from safetensors.torch import load_file

import bridge

SHARDED, FULL = "SHARDED_STATE_DICT", "FULL_STATE_DICT"
THROUGH_JAX = {
    1: [
        Job("trainer-plain", accumulation=2, max_shard_size="2KB"),
        Job("trainer-fp16", fp16_skips=[1]),
        Job("accelerate-plain", "accelerate"),
    ],
    2: [
        Job("trainer-lora", model="lora"),
        Job("trainer-fsdp-sharded", strategy=SHARDED),
        Job("trainer-fsdp-full", strategy=FULL),
        Job("trainer-zero2", strategy="zero2"),
        Job("trainer-zero3", strategy="zero3"),
        Job("accelerate-zero2", "accelerate", strategy="zero2"),
        Job("accelerate-fsdp-sharded", "accelerate", strategy=SHARDED),
        Job("accelerate-fsdp-full", "accelerate", strategy=FULL),
    ],
    3: [
        Job("trainer-ddp"),
        Job("accelerate-ddp", "accelerate", accumulation=2, fp16_skips=[1]),
    ],
}
# These have no twin in NNX. They are compared with the live objects, and go through Orbax on the command line.
THROUGH_ORBAX = {1: [Job(kind, model=kind) for kind in ("gpt2", "bert", "t5", "gpt_neox", "mixtral", "qwen3_moe")]}


def checkpoint(folder, job):
    return folder / job.name / f"checkpoint-{tiny.HANDED_OVER}"


def losses(folder, name, after):
    by_step = json.loads((folder / name / "losses.json").read_text())
    return [by_step[str(step + 1)] for step in range(after, tiny.STEPS)]


def twin(folder, job):
    """The NNX module to train, its rules, and its loss as a function of it and the tokens."""
    names = json.loads((folder / job.name / "param_names.json").read_text()) if job.strategy == "plain" else []
    if job.library == "accelerate":
        return tiny_nnx.Net(), [*tiny_nnx.RULES, bridge.Sections(param_names=names)], tiny_nnx.Net.__call__
    if job.model == "llama":
        return tiny_llama_nnx.Llama(), tiny_llama_nnx.RULES, tiny_llama_nnx.Llama.__call__
    weights = pretrained_model("llama").state_dict()
    base = bridge.to_jax(weights, like=tiny_llama_nnx.Llama(), rules=tiny_llama_nnx.RULES)
    rules = [*tiny_llama_nnx.LORA_RULES, bridge.Sections(param_names=names)]
    return tiny_llama_nnx.Adapter(), rules, lambda adapter, tokens: base(tokens, adapter)


def tokens_of(folder, job, ranks, step):
    """All that the unbroken run was given for one step."""
    if job.library == "accelerate":
        return torch.cat([tiny.batch(step, part) for part in range(ranks * job.accumulation)]).numpy()
    by_rank = [torch.load(folder / job.name / f"batches-{rank}.pt") for rank in range(ranks)]
    parts = slice(step * job.accumulation, (step + 1) * job.accumulation)
    return torch.cat([batch for batches in by_rank for batch in batches[parts]]).numpy()


def through_jax(folder, job, ranks):
    """Take steps in JAX, and write the run and its control back. Returns the losses of those steps."""
    run = checkpoint(folder, job)
    model, rules, loss_of = twin(folder, job)
    # A fused optimizer skips a step unnoticed, so the Trainer's scheduler goes on.
    ahead = len(job.fp16_skips) if job.library == "trainer" else 0

    def schedule(count):
        return tiny_nnx.schedule(count + ahead)

    transformation = bridge.to_optax(run, like=model, rules=rules, schedule=schedule)
    like = {"model": model, "optimizer": nnx.Optimizer(model, transformation, wrt=nnx.Param)}
    state = bridge.to_jax(run, like=like, rules=rules)
    assert state["optimizer"].step[...] == tiny.HANDED_OVER - len(job.fp16_skips)
    in_jax = []
    for step in range(tiny.HANDED_OVER, tiny.HANDED_BACK):
        loss, gradients = nnx.value_and_grad(loss_of)(state["model"], tokens_of(folder, job, ranks, step))
        state["optimizer"].update(state["model"], gradients)
        in_jax.append(float(loss))

    whole = bridge.open(run, whole=True)
    bridge.convert(state, folder / f"{job.name}.back", like=whole, rules=rules, lr=schedule)
    assert bridge.verify(state, folder / f"{job.name}.back", like=whole, rules=rules, lr=schedule).ok
    tiny_nnx.forget_moments(state)
    bridge.convert(state, folder / f"{job.name}.control", like=whole, rules=rules, lr=schedule)
    return in_jax


def command(*arguments):
    subprocess.run([sys.executable, "-m", "bridge", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def through_orbax(folder, job, _):
    """Check the names against the live objects, and write the run back as it was, and a control with no moments."""
    run = checkpoint(folder, job)
    whole = bridge.open(run, whole=True)
    state = bridge.to_torch(whole)
    for key, expected in load_file(folder / job.name / "expected.safetensors").items():
        name, _, slot = key.removeprefix("optim.state.").rpartition(".")
        is_weight = key.startswith("model.")
        found = state["model"][key.removeprefix("model.")] if is_weight else state["optim"]["state"][name][slot]
        assert torch.equal(found, expected), key

    orbax, back = folder / f"{job.name}.orbax", folder / f"{job.name}.back"
    bridge.convert(whole, orbax)
    bridge.convert(orbax, back, like=whole)
    if job.model == "mixtral":
        command("inspect", run, "--whole")
        command("convert", run, orbax, "--whole", "--overwrite")
        command("convert", orbax, back, "--like", run, "--whole", "--overwrite", "--dry-run")
        command("convert", orbax, back, "--like", run, "--whole", "--overwrite")
        command("verify", run, back, "--whole")
    for slots in state["optim"]["state"].values():
        slots["exp_avg"].zero_()
    bridge.convert(state, folder / f"{job.name}.control", like=whole)
    return []


def prove(folder, ranks, ways):
    """Whether each of these jobs resumes on its curve. `ways` pairs each with the way that it goes."""
    launch(ranks, folder, [job for job, _ in ways])
    between = [way(folder, job, ranks) for job, way in ways]
    resumed = [
        replace(job, name=f"{job.name}-{kind}", resume=f"{job.name}.{kind}", save_at=None)
        for job, _ in ways
        for kind in ("back", "control")
    ]
    launch(ranks, folder, resumed)
    verdicts = []
    for (job, _), outside in zip(ways, between, strict=True):
        resumed_at = tiny.HANDED_OVER + len(outside)
        back, control = (outside + losses(folder, f"{job.name}-{kind}", resumed_at) for kind in ("back", "control"))
        verdicts.append(tiny.judge(job.name, losses(folder, job.name, tiny.HANDED_OVER), back, control))
    return all(verdicts)


def main(names):
    warnings.simplefilter("ignore", UserWarning)  # of the entries that JAX has no place for
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        for ranks, jobs in THROUGH_JAX.items():
            ways = [(job, through_jax) for job in jobs] + [(job, through_orbax) for job in THROUGH_ORBAX.get(ranks, ())]
            chosen = [(job, way) for job, way in ways if not names or job.name in names]
            if chosen:
                verdicts.append(prove(Path(folder), ranks, chosen))
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
