"""Runs the real Trainer and the real accelerate on the CPU: `hugging_face_jobs.py FOLDER JOBS_AS_JSON`.

Each job leaves its checkpoints in FOLDER/name, beside what the live objects held when they were saved.
"""

import importlib
import json
import os
import sys
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path

import tiny
import torch
import transformers
from safetensors.torch import save_file

SIZES = {"vocab_size": tiny.VOCABULARY, "hidden_size": 8, "intermediate_size": 13, "num_attention_heads": 2}
NO_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
DECAY = 0.1
LORA_RANK, LORA_ALPHA = 3, 7
LORA_TARGETS = ["q_proj", "v_proj", "down_proj"]


@dataclass
class Job:
    """One run. `strategy` is "plain", "zero1" to "zero3", or the type of FSDP's state dict."""

    name: str
    library: str = "trainer"
    model: str = "llama"
    strategy: str = "plain"
    layers: int = 2
    frozen: list[str] = field(default_factory=list)
    accumulation: int = 1
    fp16_skips: list[int] = field(default_factory=list)
    max_shard_size: str | None = None
    save_at: int | None = tiny.HANDED_OVER
    stop: int = tiny.STEPS
    resume: str | None = None


def launch(ranks, folder, jobs):
    """Run the jobs one after another, in one start of `ranks` processes."""
    tiny.torchrun(ranks, Path(__file__).resolve(), folder, json.dumps([asdict(job) for job in jobs]))


def pretrained_model(kind, layers=2):
    """A tiny model of one of transformers' architectures."""
    torch.manual_seed(0)
    sizes = SIZES | NO_TOKENS | {"num_hidden_layers": layers}
    decoder = sizes | {"num_key_value_heads": 2, "tie_word_embeddings": True, "initializer_range": 0.3}
    causal = transformers.AutoModelForCausalLM.from_config
    if kind in ("llama", "lora"):
        return causal(transformers.LlamaConfig(**decoder))
    if kind == "mixtral":
        return causal(transformers.MixtralConfig(**decoder, num_local_experts=3), experts_implementation="eager")
    if kind == "qwen3_moe":
        experts = {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
        return causal(transformers.Qwen3MoeConfig(**decoder, **experts), experts_implementation="eager")
    if kind == "gpt_neox":
        return causal(transformers.GPTNeoXConfig(**sizes))
    if kind == "gpt2":
        sizes = {"vocab_size": tiny.VOCABULARY, "n_embd": 8, "n_head": 2, "n_layer": layers, "n_positions": 8}
        return causal(transformers.GPT2Config(**sizes, **NO_TOKENS))
    if kind == "bert":
        return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, max_position_embeddings=8))
    sizes = {"vocab_size": tiny.VOCABULARY, "d_model": 8, "d_kv": 4, "d_ff": 13, "num_heads": 2, "num_layers": layers}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def use_strategy(strategy):
    """accelerate turns FSDP on only where there is an accelerator, so its state is told that FSDP is on."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state()
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    original = getattr(AcceleratorState.__init__, "original", AcceleratorState.__init__)

    def init(self, *args, **kwargs):
        original(self, *args, **kwargs)
        if strategy.endswith("STATE_DICT") and self.distributed_type != DistributedType.FSDP:
            self.distributed_type = DistributedType.FSDP
            self.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=strategy)

    init.original = original
    AcceleratorState.__init__ = init


def deepspeed_config(job):
    """DeepSpeed's config, if the job uses it."""
    if not job.strategy.startswith("zero"):
        return None
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # it takes minutes to compile
    is_universal = job.resume is not None and Path(job.resume, "latest_universal").exists()
    return {
        "zero_optimization": {"stage": int(job.strategy[-1]), "reduce_bucket_size": 10_000},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": 0.0,
        "checkpoint": {"load_universal": is_universal},
    }


def whole(tensor):
    """A copy of all of a tensor, which may be sharded."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def save_expected(job, model, optimizer, is_main):
    """Write the weights, the moments and the optimizer's order, as the live objects have them."""
    if job.strategy.startswith("zero"):
        return save_expected_of_zero(job, model, optimizer.optimizer, is_main)
    names = {parameter: name for name, parameter in model.named_parameters()}
    tensors = {f"model.{name}": whole(tensor) for name, tensor in model.state_dict().items()}
    if job.model == "lora":
        tensors = {name: tensor for name, tensor in tensors.items() if ".lora_" in name}
    for parameter, slots in optimizer.state.items():
        tensors |= {f"optim.state.{names[parameter]}.{slot}": whole(slots[slot]) for slot in ("exp_avg", "exp_avg_sq")}
    order = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
    if is_main:
        save_file(
            {name.replace(".default.", "."): t for name, t in tensors.items()}, f"{job.name}/expected.safetensors"
        )
        Path(job.name, "param_names.json").write_text(json.dumps(order, indent=1))


def save_expected_of_zero(job, model, optimizer, is_main):
    """The same, from DeepSpeed's partitions."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if job.strategy != "zero3":
        optimizer._relink_hp_params_optimizer_state()
    tensors = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            tensors[f"model.{name}"] = whole(safe_get_full_fp32_param(parameter))
    for name, parameter in model.named_parameters():
        for slot in ("exp_avg", "exp_avg_sq") if parameter.requires_grad else ():
            tensors[f"optim.state.{name}.{slot}"] = whole(safe_get_full_optimizer_state(parameter, slot))
    if is_main:
        save_file(tensors, f"{job.name}/expected.safetensors")


def overflow(model):
    """Make a gradient infinite, so that the loss scaler skips the step."""
    next(parameter for parameter in model.parameters() if parameter.grad is not None).grad.fill_(torch.inf)


def trainers_model(job):
    """The model of a job of the Trainer's."""
    model = pretrained_model(job.model, job.layers)
    for name in job.frozen:
        model.get_parameter(name).requires_grad_(False)
    if job.model == "lora":
        import peft

        config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=LORA_TARGETS, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
    if job.max_shard_size:
        save = model.save_pretrained
        model.save_pretrained = lambda *args, **kwargs: save(*args, **kwargs, max_shard_size=job.max_shard_size)
    return model


def run_trainer(job):
    """Train with the Trainer. Returns each step's loss, and saves the batches that each rank was given."""
    model = trainers_model(job)
    batches = []
    model.register_forward_pre_hook(lambda _, __, inputs: batches.append(inputs["input_ids"]), with_kwargs=True)

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step in job.fp16_skips:
                overflow(model)

        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == job.save_at
            control.should_training_stop = state.global_step >= job.stop
            if control.should_save:
                save_expected(job, model, trainer.optimizer, state.is_world_process_zero)

    arguments = transformers.TrainingArguments(
        output_dir=job.name,
        max_steps=40,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=job.accumulation,
        learning_rate=tiny.RATE,
        weight_decay=DECAY,
        max_grad_norm=0.0,
        logging_steps=1,
        use_cpu=True,
        ddp_backend="gloo" if int(os.environ["WORLD_SIZE"]) > 1 else None,
        ddp_find_unused_parameters=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
        deepspeed=deepspeed_config(job),
    )
    data = [{"input_ids": tokens, "labels": tokens} for step in range(12) for tokens in tiny.batch(step)]
    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=data, callbacks=[Watch()])
    trainer.remove_callback(transformers.PrinterCallback)
    if job.fp16_skips:
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer.train(resume_from_checkpoint=job.resume)
    torch.save(batches, f"{job.name}/batches-{arguments.process_index}.pt")
    return {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}


class Progress:
    """A counter of the user's own, since accelerate saves none."""

    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def run_accelerate(job):
    """Train `tiny.Net` with accelerate and a prepared scheduler. Returns each step's loss."""
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState

    PartialState(cpu=True)  # with cpu=True, the Accelerator itself would turn DeepSpeed off
    config = deepspeed_config(job)
    plugin = DeepSpeedPlugin(hf_ds_config=config | {"train_micro_batch_size_per_gpu": 2}) if config else None
    accelerator = Accelerator(cpu=not config, gradient_accumulation_steps=job.accumulation, deepspeed_plugin=plugin)
    if job.fp16_skips:
        accelerator.scaler = torch.amp.GradScaler("cpu")
    ranks = accelerator.num_processes
    model = tiny.Net()
    del model.blocks[job.layers :]
    optimizer = tiny.adamw(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: tiny.decay(count / ranks))
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    progress = Progress()
    accelerator.register_for_checkpointing(progress)
    if job.resume:
        torch.manual_seed(1)
        accelerator.load_state(job.resume)
        assert torch.initial_seed() == 0, "accelerate passes over random states that it cannot load"

    losses = {}
    while progress.step < job.stop:
        total = 0
        for part in range(job.accumulation):
            with accelerator.accumulate(model):
                loss = model(tiny.batch(progress.step, part * ranks + accelerator.process_index))
                accelerator.backward(loss)
                if progress.step in job.fp16_skips and accelerator.sync_gradients:
                    overflow(model)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            total += accelerator.gather(loss.detach()[None]).mean().item()
        progress.step += 1
        losses[progress.step] = total / job.accumulation
        if progress.step == job.save_at:
            accelerator.save_state(f"{job.name}/checkpoint-{progress.step}")
            save_expected(job, accelerator.unwrap_model(model), optimizer, accelerator.is_main_process)
    return losses


def main(folder, jobs):
    warnings.simplefilter("ignore")
    os.chdir(folder)  # so that no checkpoint records a path of this machine
    os.environ["DS_ACCELERATOR"] = "cpu"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for job in (Job(**fields) for fields in json.loads(jobs)):
        os.makedirs(job.name, exist_ok=True)
        use_strategy(job.strategy)
        losses = run_trainer(job) if job.library == "trainer" else run_accelerate(job)
        if os.environ["RANK"] == "0":
            Path(job.name, "losses.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    main(*sys.argv[1:])
