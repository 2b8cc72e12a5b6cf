"""The model of tiny.py in Flax NNX, the rules between the two, and the steps that a run takes in JAX."""

import jax
import jax.numpy as jnp
import optax
import tiny
import torch
from flax import nnx

import bridge

RULES = [
    bridge.Rule("embed.weight", "embed/embedding"),
    bridge.Tie("head.weight", "embed.weight"),
    bridge.Rule("shift", "shift"),
    bridge.Rule("blocks.{n}.norm.weight", "blocks/{n}/norm/scale"),
    bridge.Rule("blocks.{n}.{layer}.bias", "blocks/{n}/{layer}/bias"),
    *(
        bridge.Rule(f"blocks.{{n}}.{layer}.weight", f"blocks/{{n}}/{layer}/kernel", "o i -> i o")
        for layer in ("left", "right", "up", "down")
    ),
]


class Buffer(nnx.Variable):
    """State that is not trained."""


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(tiny.WIDTH, epsilon=1e-5, use_fast_variance=False, rngs=rngs)
        self.left = nnx.Linear(tiny.WIDTH, tiny.WIDTH, use_bias=False, rngs=rngs)
        self.right = nnx.Linear(tiny.WIDTH, tiny.WIDTH, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(tiny.WIDTH, tiny.INNER, rngs=rngs)
        self.down = nnx.Linear(tiny.INNER, tiny.WIDTH, rngs=rngs)

    def __call__(self, x):
        normed = self.norm(x)
        gated = self.left(normed) * jax.nn.sigmoid(self.right(normed))
        return x + self.down(jnp.tanh(self.up(gated)))


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(tiny.VOCABULARY, tiny.WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(tiny.DEPTH)])
        self.shift = Buffer(jnp.zeros(tiny.WIDTH))

    def __call__(self, tokens):
        x = self.embed(tokens[:, :-1]) + self.shift[...]
        for block in self.blocks:
            x = block(x)
        return optax.softmax_cross_entropy_with_integer_labels(self.embed.attend(x), tokens[:, 1:]).mean()


def schedule(count):
    """The learning rate under a scheduler that steps with the optimizer."""
    return tiny.RATE * tiny.decay(count)


def load(source, rules=RULES, schedule=schedule):
    """A trainer's run as an NNX model and its optimizer."""
    model = Net()
    transformation = bridge.to_optax(source, like=model, rules=rules, schedule=schedule)
    like = {"model": model, "optimizer": nnx.Optimizer(model, transformation, wrt=nnx.Param)}
    return bridge.to_jax(source, like=like, rules=rules)


def train(state, ranks, until=tiny.HANDED_BACK):
    """Take steps on the batches of all the ranks together, and return the losses."""
    model, optimizer = state["model"], state["optimizer"]
    losses = []
    for step in range(int(optimizer.step[...]), until):
        tokens = torch.cat([tiny.batch(step, rank) for rank in range(ranks)]).numpy()
        loss, gradients = nnx.value_and_grad(Net.__call__)(model, tokens)
        optimizer.update(model, gradients)
        losses.append(float(loss))
    return losses


def forget_moments(state):
    """Zero the optimizer's moments, for a negative control."""
    moments = nnx.state(state["optimizer"])
    nnx.update(state["optimizer"], jax.tree.map(lambda leaf: jnp.zeros_like(leaf) if leaf.ndim else leaf, moments))
