"""The transformer of tiny_torch.py and its training loop, in stock Flax NNX."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from examples.tiny_torch import HEADS, LAYERS, LENGTH, RATE, STEPS, VOCABULARY, WIDTH, batch

SCHEDULE = optax.cosine_decay_schedule(RATE, STEPS)


def norm(rngs):
    return nnx.LayerNorm(WIDTH, epsilon=1e-5, use_fast_variance=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1, self.norm2 = norm(rngs), norm(rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, use_bias=False, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs), nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm1(x), mask=jnp.tri(LENGTH, dtype=bool)[None, None])
        return x + self.down(jax.nn.gelu(self.up(self.norm2(x)), approximate=False))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.positions = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks, self.norm = nnx.List([Block(rngs) for _ in range(LAYERS)]), norm(rngs)

    def __call__(self, tokens):
        x = self.embed(tokens[:, :-1]) + self.positions.embedding[...]
        for block in self.blocks:
            x = block(x)
        return optax.softmax_cross_entropy_with_integer_labels(self.embed.attend(self.norm(x)), tokens[:, 1:]).mean()


@nnx.jit
def _step(model, optimizer, tokens):
    loss, gradients = nnx.value_and_grad(lambda model: model(tokens))(model)
    optimizer.update(model, gradients)
    return loss


def train(model, optimizer, until):
    return [float(_step(model, optimizer, batch(step))) for step in range(int(optimizer.step[...]), until)]
