"""Hugging Face's decoders against MaxText's."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from bridge.rules.presets import hugging_face as hf
from bridge.rules.presets import maxtext
from bridge.rules.statements import Rule, Sections, Skip, Statement

_ANY_PADDING = ()


def _model(layers: Sequence[Rule], tied: bool | None, pad: Sequence[int] | None = None) -> list[Statement]:
    """A model with these layers, and the usual embedding, last norm and head."""
    embedding = maxtext.embedding(hf.EMBEDDING, pad)
    return [embedding, maxtext.last_norm(hf.NORM), *maxtext.head(embedding, tied), *layers]


def _uniform(
    layer: Sequence[Rule], scan: bool | None, tied: bool | None, pad: Sequence[int] | None = None
) -> list[Statement]:
    """All the statements for a model whose layers are alike, and have the two usual norms."""
    layers = maxtext.layers(hf.LAYERS, [*layer, *maxtext.norms(*hf.NORMS)], scan)
    return [*_model(layers, tied, pad), *hf.state()]


def _biases(module: str) -> list[Rule]:
    return [
        Rule("self_attn.q_proj.bias", f"{module}/query/bias", "(h d) -> h d", maxtext.QUERIES, expected=True),
        Rule("self_attn.k_proj.bias", f"{module}/key/bias", "(h d) -> h d", maxtext.KEYS),
        Rule("self_attn.v_proj.bias", f"{module}/value/bias", "(h d) -> h d", maxtext.KEYS),
    ]


def _of_pairs(spread: Callable[..., list[Rule]], layer: Sequence[Rule], path: str, place: int) -> list[Rule]:
    """The rules for the first or the second layer of each pair. A last layer that has no second gets none."""
    rules = spread(hf.LAYERS, layer, path, f"{place}:2*layer_pairs:2")
    return maxtext.counting(rules, "layer_pairs") if place else rules


# Llama and Mixtral.


def llama(rope: str | None = None, scan: bool | None = None, tied: bool | None = None) -> list[Statement]:
    """Hugging Face's Llama, Mistral and SmolLM2."""
    return _uniform([*maxtext.llama_attention(hf.PROJECTIONS, "default", rope), *maxtext.mlp(hf.MLP)], scan, tied)


def mixtral(rope: str | None = "default", scan: bool | None = None, tied: bool | None = None) -> list[Statement]:
    """Hugging Face's Mixtral."""
    names = [f"block_sparse_moe.experts.{{expert}}.{part}.weight" for part in ("w1", "w3", "w2")]
    experts = hf.experts("MoeBlock_0", names, router="block_sparse_moe.gate.weight")
    return _uniform([*maxtext.llama_attention(hf.PROJECTIONS, "default", rope), *experts], scan, tied)


# Qwen.


def qwen2(rope: str = "default", scan: bool | None = None, tied: bool | None = None) -> list[Statement]:
    """Hugging Face's Qwen2 and Qwen2.5."""
    maxtext.check_rope(rope)
    layer = [*maxtext.attention(hf.PROJECTIONS), *_biases("self_attention"), *maxtext.mlp(hf.MLP)]
    return _uniform(layer, scan, tied, _ANY_PADDING)


def qwen3(rope: str = "default", scan: bool | None = None, tied: bool | None = None) -> list[Statement]:
    """Hugging Face's dense Qwen3."""
    maxtext.check_rope(rope)
    layer = [*maxtext.attention(hf.PROJECTIONS), *maxtext.head_norms(*hf.HEAD_NORMS), *maxtext.mlp(hf.MLP)]
    return _uniform(layer, scan, tied)


def qwen3_moe(rope: str = "default", scan: bool | None = None, tied: bool | None = None) -> list[Statement]:
    """Hugging Face's Qwen3 mixtures of experts."""
    maxtext.check_rope(rope)
    layer = [*maxtext.attention(hf.PROJECTIONS), *maxtext.head_norms(*hf.HEAD_NORMS), *hf.experts("moe_block")]
    return _uniform(layer, scan, tied, _ANY_PADDING)


# Gemma. Its norms multiply by 1 + weight, and it scales its embeddings. MaxText's weights have both folded in.

_GEMMA_NORMS = {
    "input_layernorm": "pre_self_attention_norm",
    "post_attention_layernorm": "post_self_attention_norm",
    "pre_feedforward_layernorm": "pre_ffw_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GEMMA2_VOCABULARY = (256_000, 256_128)
_GEMMA3_VOCABULARY = (262_208, 262_144)  # MaxText's text model has no rows for the image tokens
_GEMMA3_CYCLE = 6  # five layers with a sliding window, and one without
# The text model's prefix and its head: alone, and beside a vision tower on disk and in memory.
_GEMMA3_NAMES = {
    "text": ("model", "lm_head.weight"),
    "multimodal": ("language_model.model", "language_model.lm_head.weight"),
    "multimodal in memory": ("model.language_model", "lm_head.weight"),
}


def _gemma_norms(suffix: str = "") -> list[Rule]:
    return [
        Rule(f"{name}.weight", f"{path}{suffix}/scale", "e -> e", offset=1.0, expected="feedforward" in name)
        for name, path in _GEMMA_NORMS.items()
    ]


def _gemma_ends(prefix: str, head: str, vocabulary: Sequence[int], tied: bool | None) -> list[Statement]:
    embedding = replace(maxtext.embedding(f"{prefix}.embed_tokens.weight", vocabulary), scale="sqrt(e)")
    return [embedding, maxtext.last_norm(f"{prefix}.norm.weight", offset=1.0), *maxtext.head(embedding, tied, head)]


def gemma2(
    rope: str = "default", scan: bool | None = None, tied: bool | None = None, query_pre_attn_scalar: int | None = None
) -> list[Statement]:
    """Hugging Face's Gemma 2."""
    maxtext.check_rope(rope)
    scalar = query_pre_attn_scalar or "query_pre_attn_scalar or head_dim"
    scanned = []
    unscanned = []
    for place, kind in enumerate(("local", "global")):  # one of MaxText's layers is two of Gemma's
        query, *others = maxtext.attention(hf.PROJECTIONS, f"self_attention_{kind}")
        layer = [
            replace(query, sizes={**query.sizes, "scalar": scalar}, scale="1/sqrt(scalar)"),
            *others,
            *maxtext.mlp(hf.MLP, f"mlp_{kind}"),
            *_gemma_norms(f"_{kind}"),
        ]
        scanned += _of_pairs(maxtext.stacked, layer, "layers", place)
        unscanned += _of_pairs(maxtext.separate, layer, "layers_{layer}", place)
    ends = _gemma_ends(*_GEMMA3_NAMES["text"], _GEMMA2_VOCABULARY, tied)
    return [*ends, *maxtext.by_scan(scan, scanned, unscanned), *hf.state()]


def _gemma3_layers(prefix: str, scan: bool | None) -> list[Rule]:
    """MaxText scans whole cycles of layers, and keeps apart those that are left over."""
    layer = [
        *maxtext.attention(hf.PROJECTIONS),
        *maxtext.head_norms(*hf.HEAD_NORMS, offset=1.0),
        *maxtext.mlp(hf.MLP),
        *_gemma_norms(),
    ]
    end = f"{_GEMMA3_CYCLE}*scanned_cycles"
    *earlier, last = (
        maxtext.stacked(prefix, layer, f"layers/layers_{place}", f"{place}:{end}:{_GEMMA3_CYCLE}")
        for place in range(_GEMMA3_CYCLE)
    )
    scanned = [
        *(rule for rules in earlier for rule in rules),
        *maxtext.counting(last, "scanned_cycles"),
        *maxtext.separate(prefix, layer, "layers_remainder/layers_{layer}", f"{end}:"),
    ]
    return maxtext.by_scan(scan, scanned, maxtext.separate(prefix, layer))


def gemma3(rope: str = "default", scan: bool | None = None, tied: bool | None = None) -> list[Statement]:
    """Hugging Face's Gemma 3: the text model."""
    maxtext.check_rope(rope)
    statements = []
    for form, (prefix, head) in _GEMMA3_NAMES.items():
        model = [*_gemma_ends(prefix, head, _GEMMA3_VOCABULARY, tied), *_gemma3_layers(f"{prefix}.layers", scan)]
        statements += hf.when(model, names=form)
    reason = "this preset is for Gemma 3's text model"
    vision = [
        Skip(torch="*.vision_tower", reason=reason),
        Skip(torch="*.multi_modal_projector", reason=reason),
        Skip(jax="*/vision_encoder", reason=reason),
    ]
    return [*statements, *vision, *hf.state()]


# DeepSeek.

_DENSE_LAYERS = "first_k_dense_replace"
_DEEPSEEK_BLOCK = "DeepSeekMoeBlock_0"
_BIAS_COLLECTION = "MoEBiasVar"


def _latent_attention() -> list[Rule]:
    heads = {"h": "num_attention_heads"}
    return [
        # A model with no q_lora_rank has the first of these in place of the next three.
        Rule("self_attn.q_proj.weight", "self_attention/query/kernel", "(h d) e -> e h d", heads),
        Rule("self_attn.q_a_proj.weight", "self_attention/wq_a/kernel", "r e -> e r"),
        Rule("self_attn.q_a_layernorm.weight", "self_attention/q_norm/scale", "r -> r"),
        Rule("self_attn.q_b_proj.weight", "self_attention/wq_b/kernel", "(h d) r -> r h d", heads),
        Rule("self_attn.kv_a_proj_with_mqa.weight", "self_attention/wkv_a/kernel", "r e -> e r"),
        Rule("self_attn.kv_a_layernorm.weight", "self_attention/kv_norm/scale", "r -> r", expected=True),
        Rule("self_attn.kv_b_proj.weight", "self_attention/wkv_b/kernel", "(h d) r -> r h d", heads),
        Rule("self_attn.o_proj.weight", "self_attention/out/kernel", "e (h d) -> h d e", heads),
    ]


def _routing_biases() -> list[Rule]:
    """No optimizer trains these. MaxText loads them among the weights, and its trainer saves them apart."""
    path = f"{_DEEPSEEK_BLOCK}/MoeBlock_0/gate/bias"
    bias = Rule("mlp.gate.e_score_correction_bias", path, "x -> x", {"x": "n_routed_experts"})
    apart = replace(bias, collection=_BIAS_COLLECTION)
    return [
        *hf.when([bias], state="weights", bias="parameter"),
        *hf.when([apart], state="weights", bias="collection"),
        *hf.when([apart], bias="apart"),
    ]


def _deepseek_layers(scan: bool | None) -> list[Rule]:
    """MaxText has the dense layers and the mixtures in two stacks, and numbers each from 0."""
    common = [*_latent_attention(), *maxtext.norms(*hf.NORMS)]
    dense = maxtext.mlp(hf.MLP)
    shared = [name.replace("mlp.", "mlp.shared_experts.") for name in hf.MLP]
    routed = [
        replace(rule, sizes={"x": "n_routed_experts"}) if rule.torch == hf.ROUTER else rule
        for rule in hf.experts(f"{_DEEPSEEK_BLOCK}/MoeBlock_0")
    ]
    mixture = [*common, *routed, *maxtext.mlp(shared, f"{_DEEPSEEK_BLOCK}/shared_experts")]
    first, rest = f":{_DENSE_LAYERS}", f"{_DENSE_LAYERS}:"

    scanned = [
        *maxtext.stacked(hf.LAYERS, common, "dense_layers", first),
        *maxtext.counting(maxtext.stacked(hf.LAYERS, dense, "dense_layers", first), _DENSE_LAYERS),
        *maxtext.stacked(hf.LAYERS, mixture, "moe_layers", rest),
        *(maxtext.placed(hf.LAYERS, bias, "moe_layers", rest, "x -> layer x") for bias in _routing_biases()),
    ]
    unscanned = [
        *maxtext.separate(hf.LAYERS, common, "dense_layers_{layer}", first),
        *maxtext.counting(maxtext.separate(hf.LAYERS, dense, "dense_layers_{layer}", first), _DENSE_LAYERS),
        *maxtext.separate(hf.LAYERS, [*mixture, *_routing_biases()], "moe_layers_{layer}", rest),
    ]
    return maxtext.by_scan(scan, scanned, unscanned)


def deepseek3(rope: str = "default", scan: bool | None = None, tied: bool | None = None) -> list[Statement]:
    """Hugging Face's DeepSeek-V3 and R1."""
    maxtext.check_rope(rope, "yarn")
    reason = "the module for multi-token prediction is no part of the model"
    return [
        *_model(_deepseek_layers(scan), tied),
        Skip(torch=f"{hf.LAYERS}.{{num_hidden_layers}}", reason=reason),
        Skip(jax="*/mtp_block", reason=reason),
        *hf.state(random_state="nnx_aux/*rngs"),
        Sections(collections={_BIAS_COLLECTION: "nnx_aux/model"}, when={"bias": "apart"}),
    ]


# gpt-oss.


def gpt_oss(rope: str = "default", scan: bool | None = None, tied: bool | None = None) -> list[Statement]:
    """Hugging Face's gpt-oss."""
    maxtext.check_rope(rope, "yarn")
    attention, mlp = "GptOssAttention", "GptOssMlp"
    gate_and_up = {"part": ["0", "1"]}  # their columns alternate
    layer = [
        *maxtext.attention(hf.PROJECTIONS, attention),
        *_biases(attention),
        Rule("self_attn.o_proj.bias", f"{attention}/out/bias", "e -> e"),
        Rule("self_attn.sinks", f"{attention}/sinks", "h -> h", {"h": "num_attention_heads"}),
        Rule("mlp.router.weight", f"{mlp}/gate/kernel", "x e -> e x"),
        Rule("mlp.router.bias", f"{mlp}/gate/bias", "x -> x"),
        Rule("mlp.experts.gate_up_proj", f"{mlp}/wi_{{part}}", "x e (f part) -> x e f", gate_and_up),
        Rule("mlp.experts.gate_up_proj_bias", f"{mlp}/wi_{{part}}_bias", "x (f part) -> x f", gate_and_up),
        Rule("mlp.experts.down_proj", f"{mlp}/wo", "x f e -> x f e"),
        Rule("mlp.experts.down_proj_bias", f"{mlp}/wo_bias", "x e -> x e"),
        *maxtext.norms(*hf.NORMS),
    ]
    scanned = [  # in pairs: a layer with a sliding window, and one without
        *_of_pairs(maxtext.stacked, layer, "layers/layers_0", place=0),
        *_of_pairs(maxtext.stacked, layer, "layers/layers_1", place=1),
    ]
    layers = maxtext.by_scan(scan, scanned, maxtext.separate(hf.LAYERS, layer))
    return [*_model(layers, tied), *hf.state()]
