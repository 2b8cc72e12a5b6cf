"""Trains tiny.py's model with Lightning on the CPU.

Run it alone or under torchrun, with a JSON list of jobs. Each has the fields of `Job`.
"""

import argparse
import dataclasses
import enum
import json
import logging
import os
import sys
import warnings
from pathlib import Path, PurePosixPath

import lightning
import tiny
import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import callbacks, strategies
from omegaconf import OmegaConf
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

RANKS = int(os.environ.get("WORLD_SIZE", 1))


@dataclasses.dataclass
class Job:
    """One run. It saves `folder`/step=N.ckpt after each step, or with `saves_epochs` at the end of each epoch.

    Attributes:
        strategy: "auto", "ddp", "sharded" or "fsdp".
        intervals: One scheduler for each: "step", "epoch" or "plateau".
        is_manual: Whether the module steps two optimizers itself.
        is_named: Whether the optimizer is built from `named_parameters()`.
        has_objects: Whether the hyperparameters hold objects of other libraries' classes.
    """

    folder: str
    resume: str | None = None
    until: int = tiny.STEPS
    strategy: str = "auto"
    batches: int = 40
    accumulate: int = 1
    intervals: tuple[str, ...] = ("step",)
    precision: str = "32-true"
    saves_epochs: bool = False
    saves_weights_only: bool = False
    validates: bool = False
    averages: bool = False
    is_manual: bool = False
    is_named: bool = False
    has_objects: bool = False

    def global_step(self, step):
        """Lightning counts the steps of each optimizer."""
        return 2 * step if self.is_manual else step

    def checkpoint(self, step):
        return Path(self.folder, f"step={self.global_step(step)}.ckpt")


class Module(tiny.Net, lightning.LightningModule):
    """Its batch follows from the epoch and the position in it, so that wrong counters show in the loss."""

    def __init__(self, job, **settings):
        super().__init__()
        self.save_hyperparameters(settings)
        self.job = job
        self.automatic_optimization = not job.is_manual
        self.losses = []

    def configure_model(self):
        if self.job.strategy == "sharded":
            for module in (*self.blocks, self):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def loss_on(self, index):
        return self(tiny.batch(self.current_epoch * self.job.batches + index, self.global_rank))

    def training_step(self, _, index):
        loss = self.loss_on(index)
        self.log("loss", loss)
        self.losses.append(self.trainer.strategy.reduce(loss.detach().clone(), reduce_op="mean").item())
        if self.job.is_manual:
            self.manual_backward(loss)
            for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        return loss

    def validation_step(self, _, index):
        return self.loss_on(index)

    def configure_optimizers(self):
        optimizer = tiny.adamw(self)
        if self.job.is_named:
            groups = zip(optimizer.param_groups, tiny.named_groups(self), strict=True)
            optimizer = torch.optim.AdamW([{**group, "params": list(named.items())} for group, named in groups])
        if self.job.is_manual:
            optimizers = [torch.optim.AdamW([group]) for group in optimizer.param_groups]
            return optimizers, [LambdaLR(optimizer, tiny.decay) for optimizer in optimizers]
        return [optimizer], [scheduler_config(optimizer, interval) for interval in self.job.intervals]


def scheduler_config(optimizer, interval):
    if interval == "plateau":
        return {"scheduler": ReduceLROnPlateau(optimizer), "monitor": "loss"}
    return {"scheduler": LambdaLR(optimizer, tiny.decay), "interval": interval}


class FsdpOnCpu(strategies.FSDPStrategy):
    """Lightning's own class insists on a GPU, but only to wrap the model."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def strategy_of(job):
    if job.strategy == "ddp":
        return strategies.DDPStrategy(process_group_backend="gloo")
    if job.strategy == "sharded":
        return strategies.ModelParallelStrategy(RANKS, 1, process_group_backend="gloo")
    if job.strategy == "fsdp":
        return FsdpOnCpu(state_dict_type="sharded", process_group_backend="gloo")
    return job.strategy


def callbacks_of(job):
    when = {"every_n_epochs": 1} if job.saves_epochs else {"every_n_train_steps": 1}
    saver = callbacks.ModelCheckpoint(
        job.folder, "{step}", "loss", save_top_k=-1, save_weights_only=job.saves_weights_only, **when
    )
    saver.dirpath = job.folder  # it records this, and would make it absolute
    return [saver, callbacks.WeightAveraging()] if job.averages else [saver]


def hyperparameters(job):
    plain = {"width": tiny.WIDTH, "sizes": (1, [2, 3]), "data": PurePosixPath("data/train")}
    if not job.has_objects:
        return plain
    return plain | {
        "config": OmegaConf.create({"width": 11, "inner": "${width}", "heads": [1, 2]}),
        "arguments": argparse.Namespace(boundary=enum.FlagBoundary.KEEP, seed=1),
        "activation": torch.nn.PReLU(3),
        "nested": AttributeDict(depth=2),
    }


def precision_of(job):
    """Lightning gives a CPU no loss scaler unless it is handed one."""
    if job.precision != "16-mixed":
        return {"precision": job.precision}
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)  # so high that the first steps are skipped
    return {"plugins": lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)}


def run(job):
    module = Module(job, **hyperparameters(job))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=strategy_of(job),
        max_steps=job.global_step(job.until),
        accumulate_grad_batches=job.accumulate,
        callbacks=callbacks_of(job),
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **precision_of(job),
    )
    validation = torch.utils.data.DataLoader(range(2)) if job.validates else None
    batches = torch.utils.data.DataLoader(range(job.batches))
    trainer.fit(module, batches, validation, ckpt_path=job.resume, weights_only=False)
    if trainer.is_global_zero:
        Path(job.folder).mkdir(parents=True, exist_ok=True)
        Path(job.folder, "losses.json").write_text(json.dumps(module.losses))


def run_all(jobs):
    warnings.simplefilter("ignore")
    torch.serialization.add_safe_globals([PurePosixPath])  # meta.pt is read with weights_only
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    for fields in jobs:
        run(Job(**fields))


if __name__ == "__main__":
    run_all(json.loads(sys.argv[1]))
