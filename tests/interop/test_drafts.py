"""Drafts. A draft is right if the converted model computes what torch's does, or has what einops makes by hand."""

import dataclasses

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import linen, nnx
from torch import nn

import bridge
from bridge import Rule, Rules, Skip, Tie
from examples import llama
from tests.support import stock
from tests.support.remedies import quiet

pytestmark = pytest.mark.filterwarnings("ignore:The draft has")


def random(**shapes):
    return {name.replace("__", "."): stock.noise(shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def abstract(**shapes):
    tree = {}
    for name, shape in shapes.items():
        *parents, leaf = name.split("__")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = jax.ShapeDtypeStruct(shape, jnp.float32)
    return tree


def pairs(rules):
    return {rule.torch: (rule.jax, rule.layout) for rule in rules if isinstance(rule, Rule)}


def comments_above(rules, torch_name):
    (paragraph,) = (part for part in rules.to_toml().split("\n\n") if f'torch = "{torch_name}"' in part)
    return " ".join(line.strip("# ") for line in paragraph.splitlines() if line.startswith("#"))


@pytest.mark.parametrize("scan", [False, True])
def test_a_llama_is_drafted_from_its_checkpoint_with_no_hint(tmp_path, scan):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 44, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=23, num_hidden_layers=11, tie_word_embeddings=True, **sizes)
    theirs = transformers.LlamaForCausalLM(config)
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path / "hf")
    like = nnx.eval_shape(lambda: llama.Llama(config, nnx.Rngs(0), scan))

    draft = bridge.infer_rules(tmp_path / "hf", like, partial=True)
    assert len(draft) == 11 and "Left" not in draft.to_toml()
    (tmp_path / "rules.toml").write_text(draft.to_toml())
    ours = bridge.to_jax(tmp_path / "hf", like=like, rules=tmp_path / "rules.toml")
    tokens = torch.tensor([[3, 1, 4, 1, 5]])
    np.testing.assert_allclose(ours(tokens.numpy()), theirs(tokens).logits.detach(), atol=1e-4)
    with pytest.raises(bridge.BridgeError, match=r"(?s)partial=True.*would be a guess"):
        bridge.infer_rules(tmp_path / "hf", like)


@pytest.mark.parametrize("leaf", ["kernel", "w", "weight"])
@pytest.mark.parametrize("oblong, layout", [((4, 6), "o i -> i o"), ((6, 4), None)])
def test_a_square_matrix_follows_its_oblong_siblings_and_is_marked(leaf, oblong, layout):
    state = random(embed__weight=(9, 4), mlp__up__weight=(6, 4), mlp__mix__weight=(4, 4), norm__weight=(4,))
    like = abstract(
        embed__embedding=(9, 4), norm__scale=(4,), **{f"mlp__up__{leaf}": oblong, f"mlp__mix__{leaf}": (4, 4)}
    )
    with pytest.warns(UserWarning, match="1 rule with a guess"):
        draft = bridge.infer_rules(state, like, partial=True)
    assert pairs(draft)["mlp.mix.weight"] == (f"mlp/mix/{leaf}", layout)
    assert "guess" in comments_above(draft, "mlp.mix.weight") and "mlp.up.weight" in repr(draft)
    assert not comments_above(draft, "mlp.up.weight")

    with pytest.raises(bridge.BridgeError, match="mlp.mix.weight -> .* would be a guess"):
        bridge.infer_rules(state, like)
    with quiet():
        rules = bridge.infer_rules(state, like, rules=Rule("mlp.mix.weight", f"mlp/mix/{leaf}"))
    assert type(rules) is Rules and len(rules) == 4


def test_a_modules_type_gives_way_where_its_oblong_layers_are_stored_otherwise():
    conv1d = transformers.pytorch_utils.Conv1D
    theirs = nn.ModuleDict({"fc": conv1d(6, 4), "proj": conv1d(4, 4), "head": nn.Linear(4, 4, bias=False)})
    like = abstract(fc__kernel=(6, 4), fc__bias=(6,), proj__kernel=(4, 4), proj__bias=(4,), head__kernel=(4, 4))
    draft = bridge.infer_rules(theirs, like, partial=True)
    assert pairs(draft)["proj.weight"] == ("proj/kernel", "o i -> i o")
    assert "follows fc.weight" in comments_above(draft, "proj.weight") and not comments_above(draft, "head.weight")


@pytest.mark.parametrize("source", [lambda model: model, nn.Module.state_dict])
def test_a_sequential_that_counts_its_activations_is_not_paired_by_number(source):
    theirs = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    like = nnx.Sequential(*(nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(3)))
    draft = bridge.infer_rules(source(theirs), like, partial=True)
    ours = bridge.to_jax(theirs, like=like, rules=draft)
    for layer, twin in zip(theirs[::2], ours.layers, strict=True):
        assert stock.same_bits(twin.kernel[...], layer.weight.T) and stock.same_bits(twin.bias[...], layer.bias)
    assert "by its place" in comments_above(draft, "2.bias")


def test_metas_names_are_paired_with_hugging_faces():
    names = {
        "attention.wq": "self_attn/q_proj",
        "attention.wk": "self_attn/k_proj",
        "attention.wv": "self_attn/v_proj",
        "attention.wo": "self_attn/o_proj",
        "feed_forward.w1": "mlp/gate_proj",
        "feed_forward.w2": "mlp/down_proj",
        "feed_forward.w3": "mlp/up_proj",
        "ffn_norm": "post_attention_layernorm",
        "attention_norm": "input_layernorm",
    }
    shapes = {name: (4,) if "norm" in name else (4, 4) for name in names}
    state = {f"layers.{n}.{name}.weight": torch.ones(shapes[name]) for n in range(2) for name in names}
    like = abstract(
        **{f"layers_{n}__{path.replace('/', '__')}__w": shapes[name] for n in range(2) for name, path in names.items()}
    )
    found = {torch_name: path for torch_name, (path, _) in pairs(bridge.infer_rules(state, like, partial=True)).items()}
    assert found == {f"layers.{{n}}.{name}.weight": f"layers_{{n}}/{path}/w" for name, path in names.items()}


def test_experts_stack_and_a_scan_may_be_on_the_second_axis():
    state = {f"l.{n}.experts.{x}.up.weight": stock.noise((7, 5), seed=3 * n + x) for n in range(2) for x in range(3)}
    state |= {f"l.{n}.norm.weight": stock.noise((5,), seed=n) for n in range(2)}
    like = abstract(l_0__moe__up=(3, 5, 7), l_1__moe__up=(3, 5, 7), l__norm__scale=(5, 2))
    made = bridge.to_jax(state, like=like, rules=bridge.infer_rules(state, like, partial=True))
    experts = [state[f"l.1.experts.{x}.up.weight"] for x in range(3)]
    assert stock.same_bits(made["l_1"]["moe"]["up"], einops.rearrange(experts, "x o i -> x i o"))
    assert stock.same_bits(made["l"]["norm"]["scale"], torch.stack([state[f"l.{n}.norm.weight"] for n in range(2)], 1))


def test_torchs_encoder_layer_goes_into_linens_unnamed_layers():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.LayerNorm(epsilon=1e-5)(x + linen.MultiHeadDotProductAttention(3)(x))
            hidden = linen.relu(linen.Dense(20)(x))
            return linen.LayerNorm(epsilon=1e-5)(x + linen.Dense(12)(hidden))

    theirs, x = nn.TransformerEncoderLayer(12, 3, 20, batch_first=True).eval(), torch.randn(2, 5, 12)
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    like = jax.eval_shape(Block().init, jax.random.key(0), x.numpy())
    variables = bridge.to_jax(theirs, like=like, rules=bridge.infer_rules(theirs, like, partial=True))
    np.testing.assert_allclose(Block().apply(variables, x.numpy()), theirs(x).detach(), atol=1e-5)
    assert bridge.compare(theirs, Block().bind(variables), x).ok


def test_nnx_types_settle_the_layout_of_a_pair_whose_names_differ():
    theirs, x = nn.ModuleDict({"grow": nn.ConvTranspose2d(3, 3, 3)}), torch.randn(1, 3, 4, 5)
    like = nnx.Dict(up=nnx.ConvTranspose(3, 3, (3, 3), padding="VALID", rngs=nnx.Rngs(0)))
    ours = bridge.to_jax(theirs, like=like, rules=bridge.infer_rules(theirs, like, partial=True))
    np.testing.assert_allclose(ours.up(x.movedim(1, -1).numpy()), theirs.grow(x).movedim(1, -1).detach(), atol=1e-5)


def test_what_is_left_is_named_in_comments_that_stay_comments(tmp_path):
    hostile = 'odd\n[[skip]]\ntorch = "*"'
    state = random(fc__weight=(6, 4), head__weight=(9, 4), embed__weight=(9, 4), conv__weight=(2, 3, 5)) | {
        hostile: torch.ones(11)
    }
    like = abstract(fc__kernel=(4, 6), embed__embedding=(9, 4), conv__kernel=(5, 3, 7), gain=(13,))
    draft = bridge.infer_rules(state, like, partial=True)
    text = " ".join(draft.to_toml().replace("#   ", "").split())
    assert (
        "conv.weight is (2, 3, 5), and conv/kernel is (5, 3, 7)" in text
        and 'Keep(jax="gain")' in text
        and "odd" in text
    )
    (tmp_path / "rules.toml").write_text(draft.to_toml())
    loaded = Rules.load(tmp_path / "rules.toml")
    assert sorted(map(repr, loaded)) == sorted(map(repr, draft)) and Tie("head.weight", to="embed.weight") in loaded

    rest = [Skip(torch="odd*"), Skip(torch="conv"), Skip(jax="conv"), Skip(jax="gain")]
    with pytest.raises(bridge.BridgeError, match="they are not tied"):
        bridge.to_jax(state, like=like, rules=[draft, rest])


def test_a_pytree_with_functions_and_settings_among_its_leaves():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        weight: jax.Array
        bias: jax.Array
        activation: object = jax.nn.relu
        rate: float = 0.5

    theirs = nn.Conv2d(2, 3, (1, 5))
    like = Layer(jnp.zeros((3, 2, 1, 5)), jnp.zeros((3, 1, 1)))
    ours = bridge.to_jax(theirs, like=like, rules=bridge.infer_rules(theirs.state_dict(), like))
    assert stock.same_bits(ours.weight, theirs.weight) and stock.same_bits(ours.bias, theirs.bias[:, None, None])
    assert (ours.activation, ours.rate) == (jax.nn.relu, 0.5)


@pytest.mark.parametrize("channels, is_module", [(5, False), (5, True), (3, True)])
def test_a_transposed_convolution_is_flipped_and_is_a_guess_without_its_type(channels, is_module):
    theirs, x = nn.Sequential(nn.ConvTranspose2d(3, channels, 2)), torch.randn(1, 3, 4, 5)
    ours, images = linen.ConvTranspose(channels, (2, 2), padding="VALID"), x.movedim(1, -1).numpy()
    like = {"params": {"up": jax.eval_shape(ours.init, jax.random.key(0), images)["params"]}}
    draft = bridge.infer_rules(theirs if is_module else theirs.state_dict(), like, transpose_kernel=False, partial=True)
    params = bridge.to_jax(theirs, like=like, rules=draft)["params"]["up"]
    np.testing.assert_allclose(ours.apply({"params": params}, images), theirs(x).movedim(1, -1).detach(), atol=1e-5)
    assert ("flipped" in comments_above(draft, "0.weight")) != is_module


def test_a_parameter_in_an_images_shape_and_another_collection_are_marked():
    state = random(norm__weight=(3, 4, 4))
    like = abstract(params__norm__scale=(4, 4, 3), constants__table=(2,))
    draft = bridge.infer_rules(state, like, partial=True)
    assert "guess" in comments_above(draft, "norm.weight") and "Left: constants/table" in draft.to_toml()
    made = bridge.to_jax(state, like=like, rules=[draft, Skip(jax="constants")])
    assert stock.same_bits(made["params"]["norm"]["scale"], state["norm.weight"].movedim(0, -1))


def test_a_given_fallback_leaves_to_inference_what_it_has_no_place_for():
    theirs = nn.ModuleDict({"embed": nn.Embedding(5, 4), "fc": nn.Linear(4, 4, bias=False)})
    rest = Rule("{p*}.weight", "{p*}/kernel", "o i -> i o", fallback=True)
    for source in (theirs, theirs.state_dict()):
        rules = bridge.infer_rules(source, abstract(embed__embedding=(5, 4), fc__kernel=(4, 4)), rules=rest)
        assert rules == [rest, Rule("embed.weight", "embed/embedding")]


@pytest.mark.parametrize("kind", ["Linear", "Linear with no bias", "Conv1D"])
def test_the_two_matrices_of_an_mlp_are_not_crossed_though_each_fits_the_others_place(kind):
    bias = kind != "Linear with no bias"

    def layer(inputs, outputs):
        made = transformers.Conv1D(outputs, inputs) if kind == "Conv1D" else nn.Linear(inputs, outputs, bias=bias)
        return made.apply(lambda module: [nn.init.normal_(parameter) for parameter in module.parameters()])

    class Mlp(nnx.Module):
        def __init__(self):
            self.up = nnx.Linear(3, 5, use_bias=bias, rngs=nnx.Rngs(0))
            self.down = nnx.Linear(5, 3, use_bias=bias, rngs=nnx.Rngs(0))

    model, x = nn.ModuleDict({"fc1": layer(3, 5), "fc2": layer(5, 3)}), torch.randn(2, 3)
    ported = bridge.to_jax(model, like=Mlp(), rules=bridge.infer_rules(model, Mlp(), partial=True))
    expected = model.fc2(model.fc1(x).relu()).detach()
    np.testing.assert_allclose(ported.down(nnx.relu(ported.up(x.numpy()))), expected, atol=1e-4)
