"""What the `resume_*.py` proofs share: a tiny torch model, its batches, and the means to run and judge a trainer.

tiny_nnx.py has the same model in Flax NNX. A run is saved at step `HANDED_OVER`, goes on in JAX to `HANDED_BACK`,
and is resumed by its trainer to `STEPS`.
"""

import os
import socket
import subprocess
import sys

import torch
from torch import nn

VOCABULARY, WIDTH, INNER, DEPTH = 37, 11, 13, 2
HANDED_OVER, HANDED_BACK, STEPS = 3, 6, 10
RATE = 1e-2
TOLERANCE = 1e-4
FROZEN = "blocks.0.up.bias"


class Block(nn.Module):
    """`left` and `right` are square and alike, so that a transpose or a swap shows only in the values."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.left = nn.Linear(WIDTH, WIDTH, bias=False)
        self.right = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, INNER)
        self.down = nn.Linear(INNER, WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        gated = self.left(normed) * torch.sigmoid(self.right(normed))
        return x + self.down(torch.tanh(self.up(gated)))


class Net(nn.Module):
    """A language model with a tied head, a frozen bias and a buffer. Calling it gives the loss."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(WIDTH))
        self.get_parameter(FROZEN).requires_grad_(False)

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1]) + self.shift
        for block in self.blocks:
            x = block(x)
        logits = self.head(x).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def named_groups(model):
    """The trainable parameters by name: those that decay, and those that do not."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    decayed = {name: parameter for name, parameter in trained.items() if parameter.ndim > 1}
    return decayed, {name: parameter for name, parameter in trained.items() if name not in decayed}


def param_names():
    """The names of `adamw`'s parameters, in the order of its groups."""
    return [name for group in named_groups(Net()) for name in group]


def adamw(model):
    """AdamW with two groups, which records no names."""
    decayed, others = named_groups(model)
    groups = [
        {"params": list(decayed.values()), "weight_decay": 0.1},
        {"params": list(others.values()), "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=RATE)


def decay(count):
    """The factor on the learning rate when the scheduler has stepped `count` times."""
    return 1 - count / 40


def batch(step, rank=0):
    """The tokens of one rank, after `step` steps."""
    return torch.randint(VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(1000 * step + rank))


def torchrun(ranks, script, *arguments):
    """Run a script on `ranks` processes, which talk over loopback."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    subprocess.run([*launcher, str(script), *map(str, arguments)], check=True, env=environment)


def judge(title, unbroken, migrated, control, tolerance=TOLERANCE):
    """Print how far two runs' losses are from the unbroken run's. Returns whether only the control left the curve."""
    error = max(abs(one - other) for one, other in zip(unbroken, migrated, strict=True))
    drift = max(abs(one - other) for one, other in zip(unbroken, control, strict=True))
    passed = error <= tolerance and drift > 10 * tolerance
    print(f"{'ok' if passed else 'FAILED':<7}{title}: off by {error:.1e}, and the control by {drift:.1e}", flush=True)
    return passed
