"""Trains megatron-core's GPT on the CPU, with its own optimizers, scheduler and `dist_checkpointing`.

Run it under torchrun, with a JSON list of jobs. Each has the fields of `Job`. The state is laid out as Megatron-LM's
`save_checkpoint` does, and the learning rate follows the count of samples, as it does there.
"""

import argparse
import contextlib
import dataclasses
import json
import sys
import typing
import warnings
from pathlib import Path

import tiny
import torch
import torch.distributed as dist
import typing_extensions
from torch.overrides import TorchFunctionMode

VOCABULARY, WIDTH, INNER, HEADS, DEPTH, LENGTH = 38, 8, 10, 2, 2, 6
SAMPLES = 2  # in a step
FROZEN = "embedding.position_embeddings.weight"


@dataclasses.dataclass
class Job:
    """One run. `sharding` is the distributed optimizer's kind of checkpoint, if that optimizer is to be used."""

    losses: str = ""
    save: str = ""
    resume: str = ""
    until: int = tiny.STEPS
    bf16: bool = False
    sharding: str = ""
    tensor_parallel: int = 1
    experts: int | None = None
    expert_parallel: int = 1
    weight_decay: float = 0.1


class CudaIsCpu(TorchFunctionMode):
    """Megatron asks for CUDA tensors by name, and checks that it got them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        if function is torch.Tensor.cuda:
            return args[0]
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


def do_without_cuda():
    """Stand in for the few calls that need a GPU, and for the process that the writer would spawn."""
    torch.cuda.synchronize = lambda *_, **__: None
    torch.cuda.current_stream = lambda: None
    torch.cuda.current_device = lambda: "cpu"
    torch.compiler.set_stance("force_eager")
    warnings.simplefilter("ignore")
    # These two are all that newer releases need of Python 3.12.
    warnings.warn = lambda *_, **__: None
    typing.override = typing_extensions.override

    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None
    with contextlib.suppress(ImportError):  # newer releases have no such writer
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        filesystem_async._results_queue = torch.multiprocessing.get_context("fork").Manager().Queue()
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda *_, **__: None
    random.get_cuda_rng_tracker().set_states({"model-parallel-rng": torch.get_rng_state()})


def let_torch_adam_load():
    """The distributed optimizer is made for a fused Adam, and cannot resume its own checkpoints with torch's.

    It asks for each parameter's `step`, which it did not save, and gives them all one tensor for it.
    """
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    fill = DistributedOptimizer._set_main_param_and_optimizer_states

    def fill_with_step(self, parameter, tensors):
        step = torch.tensor(float(self.optimizer.param_groups[0]["step"]))  # which it has just loaded
        for slots in self.optimizer.state.values():
            slots["step"] = step.clone()
        fill(self, parameter, {"step": step, **tensors})

    DistributedOptimizer._set_main_param_and_optimizer_states = fill_with_step


def build_model(job):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    config = TransformerConfig(
        num_layers=DEPTH,
        hidden_size=WIDTH,
        ffn_hidden_size=INNER,
        num_attention_heads=HEADS,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.3,
        use_cpu_initialization=True,
        tensor_model_parallel_size=job.tensor_parallel,
        num_moe_experts=job.experts,
        expert_model_parallel_size=job.expert_parallel,
        add_bias_linear=not job.experts,
        bf16=job.bf16,
        params_dtype=torch.bfloat16 if job.bf16 else torch.float32,
    )
    torch.manual_seed(0)
    spec = get_gpt_layer_local_spec(num_experts=job.experts)
    model = GPTModel(config, spec, VOCABULARY, LENGTH, share_embeddings_and_output_weights=True)
    model.get_parameter(FROZEN).requires_grad_(False)
    if job.bf16:
        model = Float16Module(config, model)
    ddp = DistributedDataParallelConfig(use_distributed_optimizer=bool(job.sharding), grad_reduce_in_fp32=True)
    return DistributedDataParallel(config, ddp, model)


def build_optimizer(job, model):
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    config = OptimizerConfig(
        lr=tiny.RATE,
        min_lr=0.0,
        weight_decay=job.weight_decay,
        adam_eps=1e-6,  # the key's bias has a gradient of zero but for rounding, which a smaller one would blow up
        clip_grad=0.0,
        bf16=job.bf16,
        params_dtype=model.config.params_dtype,
        use_distributed_optimizer=bool(job.sharding),
    )
    optimizer = get_megatron_optimizer(config, [model])
    scheduler = OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=tiny.RATE,
        min_lr=0.0,
        lr_warmup_steps=0,
        lr_decay_steps=40 * SAMPLES,
        lr_decay_style="linear",
        start_wd=job.weight_decay,
        end_wd=job.weight_decay,
        wd_incr_steps=40 * SAMPLES,
        wd_incr_style="constant",
    )
    return optimizer, scheduler


def sharded_state(job, model, optimizer, is_loading):
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    metadata = {
        "chained_optim_avoid_prefix": True,
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }
    if job.sharding:
        metadata["distrib_optim_sharding_type"] = job.sharding
    weights = model.module.sharded_state_dict(metadata=metadata)
    random_state = ShardedObject(
        "rng_state",
        [{"torch_rng_state": torch.get_rng_state()[:16].clone(), "random_rng_state": (3, (1, 2), None)}],
        (1, job.tensor_parallel),
        (0, parallel_state.get_tensor_model_parallel_rank()),
        replica_id=parallel_state.get_data_parallel_rank(),
    )
    moments = optimizer.sharded_state_dict({"model": weights}, is_loading=is_loading, metadata=metadata)
    return {"model": weights, "optimizer": moments, "rng_state": random_state}


def save(job, model, optimizer, scheduler):
    from megatron.core import dist_checkpointing
    from megatron.core.transformer.enums import AttnBackend

    state = sharded_state(job, model, optimizer, is_loading=False)
    state["iteration"] = job.until
    state["checkpoint_version"] = 3.0
    state["opt_param_scheduler"] = scheduler.state_dict()
    state["num_floating_point_operations_so_far"] = 1000.0 * job.until
    state["args"] = argparse.Namespace(
        attention_backend=AttnBackend.auto,
        params_dtype=model.config.params_dtype,
        global_batch_size=SAMPLES,
        rampup_batch_size=None,
        consumed_train_samples=job.until * SAMPLES,
    )
    Path(job.save).mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state, job.save)


def resume(job, model, optimizer, scheduler):
    """Load a checkpoint, and return the step whose batch comes next."""
    from megatron.core import dist_checkpointing
    from megatron.core.transformer.enums import AttnBackend

    torch.serialization.add_safe_globals([argparse.Namespace, AttnBackend])
    state = dist_checkpointing.load(sharded_state(job, model, optimizer, is_loading=True), job.resume)
    model.module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["opt_param_scheduler"])
    assert state["args"].consumed_train_samples == state["iteration"] * SAMPLES
    return state["iteration"]


def train_step(model, optimizer, scheduler, step):
    """Every data-parallel rank takes the same batch, so that the curve does not depend on their number."""
    tokens = tiny.batch(step)
    positions = torch.arange(LENGTH).expand(SAMPLES, LENGTH)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    model.zero_grad_buffer()
    optimizer.zero_grad()
    loss = model(tokens[:, :-1], positions, future, labels=tokens[:, 1:]).mean()
    loss.backward()
    model.finish_grad_sync()
    optimizer.step()
    scheduler.step(SAMPLES)
    return loss.item()


def run(job):
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(job.tensor_parallel, expert_model_parallel_size=job.expert_parallel)
    model = build_model(job)
    optimizer, scheduler = build_optimizer(job, model)
    start = 0
    if job.resume:
        train_step(model, optimizer, scheduler, 99)  # with torch's Adam, the optimizers cannot load until they step
        scheduler.num_steps = 0
        start = resume(job, model, optimizer, scheduler)
    losses = [train_step(model, optimizer, scheduler, step) for step in range(start, job.until)]
    if job.save:
        save(job, model, optimizer, scheduler)
    if job.losses and dist.get_rank() == 0:
        Path(job.losses).write_text(json.dumps(losses))
    dist.barrier()
    parallel_state.destroy_model_parallel()


if __name__ == "__main__":
    do_without_cuda()
    let_torch_adam_load()
    dist.init_process_group("gloo")
    with CudaIsCpu():
        for fields in json.loads(sys.argv[1]):
            run(Job(**fields))
    dist.destroy_process_group()
