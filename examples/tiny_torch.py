"""A small transformer and its training loop, in stock PyTorch. Run as a program, it trains under FSDP2.

torchrun --nproc-per-node 2 -m examples.tiny_torch STEPS SAVE_TO [RESUME_FROM]
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

VOCABULARY, WIDTH, HEADS, LAYERS, LENGTH = 44, 32, 4, 2, 16
STEPS, RATE = 60, 3e-3


def batch(step):
    """Sequences that count up in steps of 1 to 3. Twelve of them divide among 2, 3 or 4 devices."""
    chance = np.random.default_rng(step)
    return (
        chance.integers(0, VOCABULARY, (12, 1)) + chance.integers(1, 4, (12, 1)) * np.arange(LENGTH + 1)
    ) % VOCABULARY


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = (
            nn.LayerNorm(WIDTH),
            nn.MultiheadAttention(WIDTH, HEADS, bias=False, batch_first=True),
        )
        self.norm2, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        y, future = self.norm1(x), torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        x = x + self.attention(y, y, y, attn_mask=future, need_weights=False)[0]
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.norm = nn.ModuleList(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = nn.init.normal_(self.embed.weight, std=0.1)
        nn.init.normal_(self.positions.weight, std=0.1)

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1]) + self.positions.weight
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), tokens[:, 1:].flatten())


def build():
    """The model, under FSDP2 if there are ranks; AdamW with two groups; and a cosine schedule."""
    torch.manual_seed(0)
    model = Transformer()
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    matrices, vectors = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}], RATE
    )
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def train(model, optimizer, scheduler, until):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    losses = []
    for step in range(scheduler.last_epoch, until):
        (loss := model(torch.from_numpy(batch(step)[rank::size]))).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if size > 1:
            dist.all_reduce(loss := loss.detach())
        losses.append(loss.item() / size)
    return losses


def main(until, save_to, resume_from=None):
    dist.init_process_group("gloo")
    model, optimizer, scheduler = build()

    def state():
        weights, slots = get_state_dict(model, optimizer)
        return {"model": weights, "optim": slots, "scheduler": scheduler.state_dict()}

    if resume_from:
        dcp.load(loaded := state(), checkpoint_id=resume_from)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])
        scheduler.load_state_dict(loaded["scheduler"])
    losses = train(model, optimizer, scheduler, int(until))
    dcp.save(state(), checkpoint_id=save_to)
    if dist.get_rank() == 0:
        Path(f"{save_to}.json").write_text(json.dumps(losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
