"""MaxText's decoder, against torchtitan's and Hugging Face's."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from bridge.core.errors import InvalidValue
from bridge.core.remedies import setting
from bridge.rules.statements import Fuse, Keep, Rule, Sections, Size, Skip, Statement, Tie

_QUERIES = {"h": "num_attention_heads", "d": "head_dim"}
_KEYS = {"h": "num_key_value_heads", "d": "head_dim"}
_RANDOM_STATE = Keep(jax="nnx_aux", reason="MaxText's random state, which it can do without")
# RoPE rotates pairs of a head's rows: each with the one half a head away, or each with its neighbour.
_PAIRS = {"default": "two half", "llama3.1": "half two"}


def _layers(prefix: str, rules: Iterable[Rule], scan: bool | None) -> list[Rule]:
    """Rules for one layer, made rules for all: scanned, unscanned, or whichever the MaxText side turns out to be."""
    scanned = []
    unscanned = []
    for rule in rules:
        torch = f"{prefix}.{{layer}}.{rule.torch}"
        before, after = (rule.layout or "").split(" -> ")
        first_axis, _, other_axes = after.partition(" ")
        stacked = f"{before} -> {first_axis} layer {other_axes}".strip()  # MaxText scans along axis 1
        scanned.append(replace(rule, torch=torch, jax=f"decoder/layers/{rule.jax}", layout=stacked))
        unscanned.append(replace(rule, torch=torch, jax=f"decoder/layers_{{layer}}/{rule.jax}"))

    if scan is None:
        return [*_as_variant("scanned", scanned), *_as_variant("unscanned", unscanned)]
    return scanned if scan else unscanned


def _as_variant(variant: str, rules: Iterable[Rule]) -> list[Rule]:
    return [replace(rule, variant=variant) for rule in rules]


def _attention(names: Iterable[str], source_rope: str, rope: str | None, scaled: bool = True) -> list[Rule]:
    """Without query norms, MaxText's attention applies no scale, and its query kernel has it instead."""
    if rope not in _PAIRS:
        got = "" if rope is None else f" Got {rope!r}."
        raise InvalidValue(
            f"Give MaxText's rope_type as {setting('rope', 'default')} or {setting('rope', 'llama3.1')}. It decides "
            f"the order of the query and key rows, and no checkpoint records it.{got}"
        )
    query, key, value, out = names
    if rope == source_rope:
        head = "d"
        layout = "(h d) e -> e h d"
        query_sizes: Mapping[str, Size] = _QUERIES
        key_sizes: Mapping[str, Size] = _KEYS
    else:
        head = _PAIRS[rope]
        layout = f"(h {_PAIRS[source_rope]}) e -> e h ({head})"
        query_sizes = {"h": _QUERIES["h"], "two": 2}
        key_sizes = {"h": _KEYS["h"], "two": 2}
    scale = f"1/sqrt({head})" if scaled else 1.0

    return [
        Rule(query, "self_attention/query/kernel", layout, query_sizes, scale=scale),
        Rule(key, "self_attention/key/kernel", layout, key_sizes),
        Rule(value, "self_attention/value/kernel", "(h d) e -> e h d", _KEYS),
        Rule(out, "self_attention/out/kernel", "e (h d) -> h d e", _QUERIES),
    ]


def _norms(before: str, after: str) -> list[Rule]:
    return [
        Rule(before, "pre_self_attention_layer_norm/scale", "e -> e"),
        Rule(after, "post_self_attention_layer_norm/scale", "e -> e"),
    ]


def _mlp(gate: str, up: str, down: str) -> list[Rule]:
    return [
        Rule(gate, "mlp/wi_0/kernel", "f e -> e f"),
        Rule(up, "mlp/wi_1/kernel", "f e -> e f"),
        Rule(down, "mlp/wo/kernel", "e f -> f e"),
    ]


def _outside_layers(embedding: str, norm: str, tied: bool | None) -> list[Statement]:
    """The embedding, the last norm and the head. If `tied` is not known, the checkpoints decide."""
    statements: list[Statement] = [
        Rule(embedding, "token_embedder/embedding"),
        Rule(norm, "decoder/decoder_norm/scale"),
    ]
    if not tied:
        statements.append(Rule("lm_head.weight", "decoder/logits_dense/kernel", "v e -> e v"))
    if tied is not False:
        statements.append(Tie("lm_head.weight", to=embedding, optional=tied is None))
    return statements


def torchtitan_llama(rope: str | None = None, scan: bool | None = None, tied: bool | None = None) -> list[Statement]:
    """torchtitan's Llama 3 run: weights, AdamW moments and step."""
    projections = [*(f"attention.qkv_linear.w{part}.weight" for part in "qkv"), "attention.wo.weight"]
    layer = [
        *_attention(projections, "llama3.1", rope),
        *_norms("attention_norm.weight", "ffn_norm.weight"),
        *_mlp(*(f"feed_forward.{name}.weight" for name in ("w1", "w3", "w2"))),
    ]
    adam = [f"opt_state/0/{moment}/params/*" for moment in ("mu", "nu")]
    return [
        *_outside_layers("tok_embeddings.weight", "norm.weight", tied),
        *_layers("layers", layer, scan),
        Fuse(
            "layers.{layer}.attention.qkv_linear.wqkv.weight",
            "layers.{layer}.attention.qkv_linear.{part}.weight",
            "(k part d) e -> (k part d) e",  # each key head's queries, then its key, then its value
            {"k": "num_key_value_heads", "d": "head_dim", "part": {"wq": "queries_per_key", "wk": 1, "wv": 1}},
        ),
        _RANDOM_STATE,
        Sections(
            ("", "params/params"),
            ("optimizer", "opt_state"),
            outline=["step", "opt_state/0/count", *adam, "opt_state/1", "opt_state/2/count"],
            step_offset=-1,
        ),
    ]


_HF_PROJECTIONS = [f"self_attn.{part}_proj.weight" for part in "qkvo"]
_HF_MLP = [f"mlp.{part}_proj.weight" for part in ("gate", "up", "down")]


def _hugging_face(layer: list[Rule], scan: bool | None, tied: bool | None) -> list[Statement]:
    weights_only = "a Hugging Face folder holds weights only"
    norms = _norms("input_layernorm.weight", "post_attention_layernorm.weight")
    return [
        *_outside_layers("model.embed_tokens.weight", "model.norm.weight", tied),
        *_layers("model.layers", [*layer, *norms], scan),
        Skip(torch="*.rotary_emb.inv_freq", reason="rebuilt from the config"),
        *(Skip(jax=name, reason=weights_only) for name in ("opt_state", "step", "nnx_aux")),
        *(Skip(torch=name, reason=weights_only) for name in ("optim", "optimizer")),
        Sections(("", "params/params")),
    ]


def hf_llama(rope: str | None = None, scan: bool | None = None, tied: bool | None = None) -> list[Statement]:
    """Hugging Face's Llama, Mistral and SmolLM2: weights."""
    return _hugging_face([*_attention(_HF_PROJECTIONS, "default", rope), *_mlp(*_HF_MLP)], scan, tied)


def _only_default(rope: str) -> str:
    if rope != "default":
        raise InvalidValue(f"MaxText runs this model only with rope=default, not {rope!r}.")
    return rope


def hf_qwen3(rope: str = "default", scan: bool | None = None, tied: bool | None = None) -> list[Statement]:
    """Hugging Face's dense Qwen3: weights."""
    attention = _attention(_HF_PROJECTIONS, "default", _only_default(rope), scaled=False)
    norms = [
        Rule("self_attn.q_norm.weight", "self_attention/query_norm/scale", "d -> d", {"d": "head_dim"}),
        Rule("self_attn.k_norm.weight", "self_attention/key_norm/scale", "d -> d", {"d": "head_dim"}),
    ]
    return _hugging_face([*attention, *norms, *_mlp(*_HF_MLP)], scan, tied)


def hf_mixtral(rope: str | None = "default", scan: bool | None = None, tied: bool | None = None) -> list[Statement]:
    """Hugging Face's Mixtral: weights."""
    experts = [
        Rule(f"block_sparse_moe.experts.{{expert}}.{theirs}.weight", f"MoeBlock_0/{ours}", "o i -> expert i o")
        for theirs, ours in (("w1", "wi_0"), ("w3", "wi_1"), ("w2", "wo"))
    ]
    router = Rule("block_sparse_moe.gate.weight", "MoeBlock_0/gate/kernel", "x e -> e x")
    return _hugging_face([*_attention(_HF_PROJECTIONS, "default", rope), router, *experts], scan, tied)
