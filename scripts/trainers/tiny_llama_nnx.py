"""transformers' Llama in Flax NNX, with a tied head and with or without a LoRA, and the rules between the two."""

import jax
import jax.numpy as jnp
import optax
import tiny
from flax import nnx
from hugging_face_jobs import LORA_ALPHA, LORA_RANK, LORA_TARGETS, SIZES

import bridge

WIDTH, INNER, HEADS = SIZES["hidden_size"], SIZES["intermediate_size"], SIZES["num_attention_heads"]
LINEARS = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
LINEARS |= {"mlp.gate_proj": (WIDTH, INNER), "mlp.up_proj": (WIDTH, INNER), "mlp.down_proj": (INNER, WIDTH)}
ADAPTED = [name for name in LINEARS if name.endswith(tuple(LORA_TARGETS))]
LAYERS = 2


def short(name):
    return name.partition(".")[2]


RULES = [
    bridge.Rule("model.embed_tokens.weight", "embed/embedding"),
    bridge.Tie("lm_head.weight", "model.embed_tokens.weight"),
    bridge.Rule("model.norm.weight", "norm/scale"),
    bridge.Rule("model.layers.{n}.input_layernorm.weight", "layers/{n}/before/scale"),
    bridge.Rule("model.layers.{n}.post_attention_layernorm.weight", "layers/{n}/after/scale"),
    *(
        bridge.Rule(f"model.layers.{{n}}.{name}.weight", f"layers/{{n}}/linears/{short(name)}/kernel", "o i -> i o")
        for name in LINEARS
    ),
]
LORA_RULES = [
    bridge.Rule(
        f"base_model.model.model.layers.{{n}}.{name}.lora_{factor}.weight",
        f"layers/{{n}}/{short(name)}/lora_{factor.lower()}",
        "o i -> i o",
    )
    for name in ADAPTED
    for factor in "AB"
]


def rotated(x):
    """Rotary position embedding, of (batch, position, head, feature)."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000.0 ** (-jnp.arange(half) / half)
    first, second = x[..., :half], x[..., half:]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.before = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.after = nnx.RMSNorm(WIDTH, rngs=rngs)
        linears = {short(name): nnx.Linear(*sizes, use_bias=False, rngs=rngs) for name, sizes in LINEARS.items()}
        self.linears = nnx.Dict(linears)

    def __call__(self, x, loras):
        def linear(name, x):
            y = self.linears[name](x)
            return y + LORA_ALPHA / LORA_RANK * loras[name](x) if name in loras else y

        q, k, v = (linear(f"{name}_proj", self.before(x)).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
        attended = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += linear("o_proj", attended.reshape(x.shape))
        normed = self.after(x)
        return x + linear("down_proj", jax.nn.silu(linear("gate_proj", normed)) * linear("up_proj", normed))


class Adapter(nnx.Module):
    def __init__(self):
        def lora(name):
            inputs, outputs = LINEARS[name]
            return nnx.LoRA(inputs, LORA_RANK, outputs, rngs=nnx.Rngs(0))

        self.layers = nnx.List([nnx.Dict({short(name): lora(name) for name in ADAPTED}) for _ in range(LAYERS)])


class Llama(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(tiny.VOCABULARY, WIDTH, rngs=rngs)
        self.layers = nnx.List([Layer(rngs) for _ in range(LAYERS)])
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)

    def __call__(self, tokens, adapter=None):
        x = self.embed(tokens)
        for number, layer in enumerate(self.layers):
            x = layer(x, dict(adapter.layers[number]) if adapter else {})
        logits = self.embed.attend(self.norm(x))
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()
