"""The GPT of megatron_job.py in Flax NNX. Its layers are stacked, as they are in Megatron's checkpoint."""

import jax
import jax.numpy as jnp
import optax
import tiny
import tiny_nnx
from flax import nnx
from megatron_job import DEPTH, HEADS, INNER, LENGTH, VOCABULARY, WIDTH

import bridge

RULES = [
    bridge.Rule("embedding.word_embeddings.weight", "words"),
    bridge.Rule("embedding.position_embeddings.weight", "positions"),
    bridge.Rule("decoder.final_layernorm.{part}", "final_norm/{part}"),
    bridge.Rule("decoder.layers.{block}.{layer}.weight", "{block}/{layer}/kernel", "n o i -> n i o"),
    bridge.Rule("decoder.layers.{block}.{layer}.bias", "{block}/{layer}/bias"),
    bridge.Rule("decoder.layers.{block}.{layer}.layer_norm_{part}", "{block}/{layer}/norm/{part}"),
    bridge.Sections(param_groups=[["*"], ["*.bias", "*norm*"]]),
]


class Norm(nnx.Module):
    def __init__(self, *shape):
        self.weight = nnx.Param(jnp.ones(shape))
        self.bias = nnx.Param(jnp.zeros(shape))

    def __call__(self, x, layer=...):
        return jax.nn.standardize(x, epsilon=1e-5) * self.weight[layer] + self.bias[layer]


class Linear(nnx.Module):
    def __init__(self, inputs, outputs, has_norm=False):
        self.kernel = nnx.Param(jnp.zeros((DEPTH, inputs, outputs)))
        self.bias = nnx.Param(jnp.zeros((DEPTH, outputs)))
        self.norm = Norm(DEPTH, inputs) if has_norm else None

    def __call__(self, x, layer):
        if self.norm:
            x = self.norm(x, layer)
        return x @ self.kernel[layer] + self.bias[layer]


class Attention(nnx.Module):
    def __init__(self):
        self.linear_qkv = Linear(WIDTH, 3 * WIDTH, has_norm=True)
        self.linear_proj = Linear(WIDTH, WIDTH)

    def __call__(self, x, layer):
        by_head = self.linear_qkv(x, layer).reshape(*x.shape[:2], HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(by_head, 3, axis=-1), is_causal=True)
        return self.linear_proj(attended.reshape(x.shape), layer)


class Mlp(nnx.Module):
    def __init__(self):
        self.linear_fc1 = Linear(WIDTH, INNER, has_norm=True)
        self.linear_fc2 = Linear(INNER, WIDTH)

    def __call__(self, x, layer):
        return self.linear_fc2(jax.nn.gelu(self.linear_fc1(x, layer), approximate=False), layer)


class Gpt(nnx.Module):
    def __init__(self):
        self.words = nnx.Param(jnp.zeros((VOCABULARY, WIDTH)))
        self.positions = nnx.Param(jnp.zeros((LENGTH, WIDTH)))
        self.self_attention = Attention()
        self.mlp = Mlp()
        self.final_norm = Norm(WIDTH)

    def __call__(self, tokens):
        x = self.words[tokens[:, :-1]] + self.positions[...]
        for layer in range(DEPTH):
            x = x + self.self_attention(x, layer)
            x = x + self.mlp(x, layer)
        logits = self.final_norm(x) @ self.words[...].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def load(source):
    """Megatron's run as an NNX model and its optimizer."""
    model = Gpt()
    transformation = bridge.to_optax(source, like=model, rules=RULES, schedule=tiny_nnx.schedule)
    like = {"model": model, "optimizer": nnx.Optimizer(model, transformation, wrt=nnx.Param)}
    return bridge.to_jax(source, like=like, rules=RULES)


def train(state):
    """Take the steps until the run is handed back."""
    model, optimizer = state["model"], state["optimizer"]
    for step in range(int(optimizer.step[...]), tiny.HANDED_BACK):
        optimizer.update(model, nnx.grad(Gpt.__call__)(model, tiny.batch(step).numpy()))
