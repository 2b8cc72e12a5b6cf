"""Trains, saves and resumes with the real DeepSpeed on the CPU. `launch` runs several jobs in one torchrun."""

import dataclasses
import importlib
import json
import os
import sys
from itertools import chain
from pathlib import Path

import tiny
import torch
from safetensors.torch import save_file
from torch import nn

FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8}}
RAMP = {"warmup_min_lr": 1e-3, "warmup_max_lr": tiny.RATE, "warmup_num_steps": 20, "warmup_type": "linear"}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": RAMP}}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SLOTS = {"sgd": ("momentum_buffer",)}
MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclasses.dataclass
class Job:
    """One run. It writes `losses.json` in `out`, and if it saves, `checkpoint` and `expected.safetensors`."""

    out: str
    stage: int
    dtype: str = "fp32"
    model: str = "net"
    optimizer: str = "adamw"  # or sgd, cpu_adam, fused_adam, with_idle_group, or config for the one in `config`
    zero: dict = dataclasses.field(default_factory=dict)
    config: dict = dataclasses.field(default_factory=dict)
    save_at: int | None = None
    saving: dict = dataclasses.field(default_factory=dict)  # further arguments of save_checkpoint
    steps: int = tiny.HANDED_OVER
    resume: str | None = None
    loading: dict = dataclasses.field(default_factory=dict)  # further arguments of load_checkpoint


class Odd(nn.Module):
    """Few parameters, of awkward shapes. `gain` is a group by itself, so most ranks hold only padding of it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.cube = nn.Parameter(torch.randn(7, 3, 5))
        self.unused = nn.ParameterDict({"nothing": torch.zeros(0, 3)})
        self.square = nn.Linear(5, 5)
        self.twin = nn.Linear(5, 5, bias=False)
        self.twin.weight = self.square.weight
        self.fixed = nn.Linear(5, 2).requires_grad_(False)
        self.register_buffer("count", torch.tensor(7))

    def forward(self, tokens):
        x = torch.einsum("bi,ijk->bjk", (tokens / tiny.VOCABULARY).to(self.cube.dtype), self.cube)
        x = self.fixed(self.twin(torch.tanh(self.square(x))))
        return (self.gain * x - 1).float().square().mean()


def groups_of(model):
    if isinstance(model, tiny.Net):
        decayed, others = tiny.named_groups(model)
        return [{"params": [*decayed.values()], "weight_decay": 0.1}, {"params": [*others.values()], "weight_decay": 0}]
    return [
        {"params": [model.square.bias, model.cube, model.square.weight], "weight_decay": 0.1},
        {"params": [model.gain], "weight_decay": 0.0},
    ]


def optimizer_of(job, model):
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    groups = groups_of(model)
    if job.optimizer == "config":
        return {"model_parameters": groups}
    if job.optimizer == "sgd":
        return {"optimizer": torch.optim.SGD(groups, lr=tiny.RATE, momentum=0.9)}
    if job.optimizer == "with_idle_group":
        groups.insert(1, {"params": list(model.fixed.parameters())})
    kind = {"cpu_adam": DeepSpeedCPUAdam, "fused_adam": FusedAdam}.get(job.optimizer, torch.optim.AdamW)
    return {"optimizer": kind(groups, lr=tiny.RATE)}


def engine_of(job):
    import deepspeed

    model = tiny.Net() if job.model == "net" else Odd()
    model.to(DTYPES[job.dtype])  # DeepSpeed would leave the buffers as they are
    zero = {"stage": job.stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    if job.stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 1000}
    config = {
        "train_micro_batch_size_per_gpu": len(batch(0)),
        "zero_optimization": zero | job.zero,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
    }
    if job.dtype != "fp32":
        config[job.dtype] = {"enabled": True}
    if job.resume and job.stage:
        config["checkpoint"] = {"load_universal": True}
    arguments = optimizer_of(job, model)
    if "scheduler" not in job.config:
        arguments["lr_scheduler"] = lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, tiny.decay)
    engine, *_ = deepspeed.initialize(model=model, config=config | job.config, **arguments)
    return engine


def whole_batch(step):
    """Six rows, which one, two or three ranks share evenly."""
    return torch.cat([tiny.batch(step, part) for part in range(3)])


def batch(step):
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    return whole_batch(step).chunk(ranks)[rank] if ranks <= 3 else tiny.batch(step, rank)


def expected(job, engine):
    """The weights and the slots as the live engine gives them."""
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        engine.optimizer._relink_hp_params_optimizer_state()  # it links them when only the first group has stepped
    tensors = {f"model.{name}": buffer for name, buffer in engine.module.named_buffers()}
    owners = dict(engine.module.named_parameters())
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        with deepspeed.zero.GatheredParameters([parameter], enabled=job.stage == 3):
            weight = parameter.detach().clone()
        tensors[f"model.{name}"] = weight
        if not parameter.requires_grad or not weight.numel():
            continue
        if job.stage:
            tensors[f"model.{name}"] = safe_get_full_fp32_param(parameter)
            slots = {slot: safe_get_full_optimizer_state(parameter, slot) for slot in SLOTS.get(job.optimizer, MOMENTS)}
        else:
            tensors[f"model.{name}"], slots = _unpartitioned(engine.optimizer, parameter)
        if name in owners:
            tensors |= {f"optim.state.{name}.{slot}": tensor for slot, tensor in slots.items()}
    return {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}


def _unpartitioned(optimizer, parameter):
    """A parameter's master and moments at stage 0."""
    if hasattr(optimizer, "fp32_groups"):
        masters = dict(zip(chain(*optimizer.fp16_groups), chain(*optimizer.fp32_groups), strict=True))
        parameter = masters[parameter]
    return parameter, {slot: optimizer.state[parameter][slot] for slot in MOMENTS}


def run(job):
    out = Path(job.out)
    out.mkdir(parents=True, exist_ok=True)
    is_first = torch.distributed.get_rank() == 0
    engine = engine_of(job)
    if job.resume:
        engine.load_checkpoint(job.resume, **job.loading)
    losses = []
    while engine.global_steps < job.steps:
        loss = engine(batch(engine.global_steps))
        engine.backward(loss)
        engine.step()
        total = loss.detach().clone()
        torch.distributed.all_reduce(total)
        losses.append(total.item() / torch.distributed.get_world_size())
        if engine.global_steps == job.save_at:
            client_state = {"epoch": 0, "step": job.save_at, "seen": {1: (2, "three")}}
            engine.save_checkpoint(out / "checkpoint", client_state=client_state, **job.saving)
            tensors = expected(job, engine)
            if is_first:
                save_file(tensors, out / "expected.safetensors")
    if is_first:
        (out / "losses.json").write_text(json.dumps({"losses": losses, "samples": engine.global_samples}))
    engine.destroy()


def launch(ranks, jobs):
    os.environ["DS_ACCELERATOR"] = "cpu"
    tiny.torchrun(ranks, __file__, json.dumps([dataclasses.asdict(job) for job in jobs], default=str))


def main(jobs):
    import deepspeed

    # Plain gloo is enough, and the shared-memory all-reduce takes minutes to compile.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    # DeepSpeed wants a CPU with fp16 instructions, though torch computes in fp16 on any.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.utils.logger.setLevel("ERROR")
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    for job in jobs:
        run(Job(**job))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
