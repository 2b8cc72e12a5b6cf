"""Forward outputs equal torch's for every layer type, and Flax's own idioms restore our output."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn
from transformers.pytorch_utils import Conv1D

import bridge
from bridge import Keep, Rule, Skip
from tests.support import ranks, stock, training
from tests.support.remedies import quiet, statements

EPS = {"epsilon": 1e-5}
# torch's layer, Flax's name for it, NNX's positional arguments, Linen's, their shared options, the input's shape.
# Channel counts are equal wherever they can be, so that no shape gives a layout away.
LAYERS = {
    "linear": (lambda: nn.Linear(4, 4), ("Linear", "Dense"), (4, 4), (4,), {}, (2, 4)),
    "conv1d hf": (lambda: Conv1D(4, 4), ("Linear", "Dense"), (4, 4), (4,), {}, (2, 4)),
    "embedding": (lambda: nn.Embedding(4, 4), "Embed", (4, 4), (4, 4), {}, None),
    "conv1d": (lambda: nn.Conv1d(3, 3, 3), "Conv", (3, 3, (3,)), (3, (3,)), {"padding": "VALID"}, (2, 3, 7)),
    "conv2d groups": (
        lambda: nn.Conv2d(4, 4, 2, groups=2),
        "Conv",
        (4, 4, (2, 2)),
        (4, (2, 2)),
        {"padding": "VALID", "feature_group_count": 2},
        (2, 4, 5, 6),
    ),
    "conv3d": (
        lambda: nn.Conv3d(2, 2, 2),
        "Conv",
        (2, 2, (2, 2, 2)),
        (2, (2, 2, 2)),
        {"padding": "VALID"},
        (1, 2, 3, 4, 5),
    ),
    **{
        f"transposed {n}d {flag} {out}": (
            lambda n=n, out=out: getattr(nn, f"ConvTranspose{n}d")(3, out, 3, 2),
            "ConvTranspose",
            (3, out, (3,) * n, (2,) * n),
            (out, (3,) * n, (2,) * n),
            {"padding": "VALID", "transpose_kernel": flag},
            (1, 3, 4, 3, 2)[: n + 2],
        )
        for n, flag, out in [(1, False, 3), (2, False, 3), (2, True, 3), (2, True, 5), (2, False, 5), (3, False, 3)]
    },
    "layernorm": (lambda: nn.LayerNorm(4), "LayerNorm", (4,), (), EPS, (2, 4)),
    "rmsnorm": (lambda: nn.RMSNorm(4, 1e-5), "RMSNorm", (4,), (), EPS, (2, 4)),
    "groupnorm": (lambda: nn.GroupNorm(2, 4), "GroupNorm", (4,), (), {"num_groups": 2, **EPS}, (2, 4, 5)),
    "instancenorm": (lambda: nn.InstanceNorm1d(4, affine=True), "InstanceNorm", (4,), (), EPS, (2, 4, 5)),
    "batchnorm": (lambda: nn.BatchNorm2d(4), "BatchNorm", (4,), (), {"use_running_average": True}, (2, 4, 3, 3)),
    "attention": (
        lambda: nn.MultiheadAttention(4, 2, batch_first=True),
        "MultiHeadAttention",
        (2, 4),
        (2,),
        {"decode": False},
        (2, 3, 4),
    ),
}


def randomised(module):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1)
    return module.eval().requires_grad_(False)


@pytest.mark.parametrize("api", ["nnx", "linen"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_computes_what_torch_computes(name, api):
    make, names, nnx_args, linen_args, options, shape = LAYERS[name]
    nnx_name, linen_name = (names, names) if isinstance(names, str) else names
    model = randomised(nn.Sequential(make()))
    x = torch.arange(4) if shape is None else torch.randn(shape)
    expected = model[0](x, x, x)[0] if name == "attention" else model(x)
    if x.dim() > 2 and name != "attention":
        x, expected = x.movedim(1, -1), expected.movedim(1, -1)
    if api == "nnx":
        like, known = (
            nnx.eval_shape(lambda: nnx.Sequential(getattr(nnx, nnx_name)(*nnx_args, **options, rngs=nnx.Rngs(0)))),
            {},
        )
    else:
        module = linen.Sequential([getattr(linen, linen_name)(*linen_args, **options)])
        like = jax.eval_shape(module.init, jax.random.key(0), x.numpy())
        known = {"transpose_kernel": options["transpose_kernel"]} if name.endswith(" 3") else {}
    rules = bridge.infer_rules(model, like, **known)

    def error(state):
        result = bridge.to_jax(state, like=like, rules=rules)
        return np.abs(
            (result(x.numpy()) if api == "nnx" else module.apply(result, x.numpy())) - expected.numpy()
        ).max(), result

    difference, result = error(model.state_dict())
    assert difference < 2e-5
    stock.assert_same_tensors(bridge.to_torch(result, like=model.state_dict(), rules=rules), model.state_dict())
    assert (
        error({key: tensor.flip(0) if tensor.dim() else tensor for key, tensor in model.state_dict().items()})[0] > 1e-3
    )


class Net(nnx.Module):
    """The twin of training.Net, with dropout's random state."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(11, 6, rngs=rngs)
        self.mlp = nnx.Sequential(nnx.Linear(6, 10, rngs=rngs), nnx.relu, nnx.Linear(10, 6, rngs=rngs))
        self.square, self.narrow = nnx.Linear(6, 6, rngs=rngs), nnx.Linear(6, 2, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)


OPTIONS = {"hints": {"module.0": "square"}, "rules": [Keep(torch="seen")]}


def _infer_wrapped():
    return {
        repr(bridge.infer_rules(training.build(kind)[0], Net(nnx.Rngs(0)), **OPTIONS))
        for kind in ("ddp", "fsdp1", "fsdp1-orig", "fsdp2", "wrapped")
    }


def test_meta_and_wrapped_modules_give_the_same_rules():
    with torch.device("meta"):
        rules = bridge.infer_rules(training.Net(), nnx.eval_shape(lambda: Net(nnx.Rngs(0))), **OPTIONS)
    assert (
        bridge.Tie("head.weight", to="embed.weight") in rules
        and Rule("mlp.{n}.weight", "mlp/layers/{n}/kernel", "o i -> i o") in rules
    )
    assert ranks.run(2, _infer_wrapped)[1] == {repr(rules)}


def test_what_cannot_be_settled_is_refused_and_own_rules_win():
    class Custom(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3, 3))

    model = nn.ModuleDict(
        {
            "rnn": nn.LSTMCell(2, 2),
            "custom": Custom(),
            "up": nn.ConvTranspose1d(2, 2, 2),
            "lost": nn.Linear(1, 1, bias=False),
        }
    )
    like = {
        "params": {
            "rnn": {"ii": {"kernel": jnp.ones((2, 2))}},
            "custom": {"kernel": jnp.ones((3, 3))},
            "up": {"kernel": jnp.ones((2, 2, 2)), "bias": jnp.ones(2)},
        }
    }
    with pytest.raises(
        bridge.BridgeError, match="(?s)two biases.*Custom is no layer.*transpose_kernel.*lost.weight: .*no such layer"
    ):
        bridge.infer_rules(model, like)
    own = [Skip(torch="rnn"), Skip(torch="lost"), Keep(jax="rnn"), Rule("custom.weight", "custom/kernel", "o i -> i o")]
    assert bridge.infer_rules(model, like, rules=own, transpose_kernel=True)[:4] == own


def test_a_linear_after_a_flatten_needs_the_documented_rule():
    model, images = randomised(nn.Sequential(nn.Flatten(), nn.Linear(24, 5))), torch.randn(2, 2, 3, 4)
    like = nnx.Sequential(lambda x: x.reshape(2, -1), nnx.Linear(24, 5, rngs=nnx.Rngs(0)))
    own = Rule("1.weight", "layers/1/kernel", "o (c h w) -> (h w c) o", {"c": 2, "h": 3})
    for rules, matches in (([own], True), ([], False)):
        result = bridge.to_jax(model.state_dict(), like=like, rules=bridge.infer_rules(model, like, rules=rules))
        assert np.allclose(result(images.movedim(1, -1).numpy()), model(images), atol=1e-5) == matches


@pytest.fixture
def pair():
    model, target = training.Net(), Net(nnx.Rngs(0))
    return model.state_dict(), target, bridge.infer_rules(model, target, **OPTIONS)


def test_nnx_idioms_restore_our_output(pair, tmp_path):
    state, target, rules = pair
    graph, abstract = nnx.split(nnx.eval_shape(lambda: Net(nnx.Rngs(0))))
    bridge.convert(state, tmp_path / "boxed", like=target, rules=rules)
    bridge.convert(state, tmp_path / "pure", like=nnx.to_pure_dict(nnx.state(target)), rules=rules)
    bridge.convert(state, tmp_path / "run", like=nnx.state(target), rules=rules, step=3)
    checkpointer = ocp.StandardCheckpointer()
    models = [
        nnx.merge(graph, checkpointer.restore(tmp_path / "boxed", abstract)),
        nnx.merge(graph, ocp.v1.load(tmp_path / "boxed", abstract)),
    ]
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        models.append(nnx.merge(graph, manager.restore(3, args=ocp.args.StandardRestore(abstract))))
    nnx.replace_by_pure_dict(abstract, checkpointer.restore(tmp_path / "pure"))
    nnx.update(updated := Net(nnx.Rngs(1)), nnx.restore_int_paths(checkpointer.restore(tmp_path / "pure")))
    for model in (*models, nnx.merge(graph, abstract), updated):
        assert stock.same_bits(model.square.kernel[...], state["module.0.weight"].T)
        assert np.array_equal(model.dropout(jnp.ones(50)), nnx.clone(target).dropout(jnp.ones(50)))
    stock.assert_identical(bridge.to_torch(tmp_path / "boxed"), state)


def test_a_sharded_nnx_module_and_a_linen_train_state(tmp_path):
    mesh, layer = Mesh(np.array(jax.devices("cpu")), "x"), randomised(nn.Linear(8, 8))
    with jax.set_mesh(mesh):
        like = nnx.eval_shape(
            lambda: nnx.Linear(
                8, 8, kernel_init=nnx.with_partitioning(nnx.initializers.zeros, (None, "x")), rngs=nnx.Rngs(0)
            )
        )
    result = bridge.to_jax(layer.state_dict(), like=like, rules=bridge.infer_rules(layer, like), mesh=mesh)
    assert type(result) is nnx.Linear and result.kernel[...].sharding == NamedSharding(mesh, P(None, "x"))

    module = linen.Dense(8, kernel_init=linen.with_partitioning(linen.initializers.zeros, (None, "x")))
    state = TrainState.create(
        apply_fn=module.apply, params=module.init(jax.random.key(0), jnp.ones(8))["params"], tx=optax.adam(0.1)
    )
    optimizer = torch.optim.Adam(layer.requires_grad_().parameters())
    layer(torch.randn(8)).square().sum().backward()
    optimizer.step()
    source, rules = bridge.get_state(layer, optimizer), bridge.infer_rules(layer, {"params": state.params})
    bridge.convert(source, tmp_path / "out", like=state, rules=rules)
    for result in (
        ocp.StandardCheckpointer().restore(tmp_path / "out", state),
        bridge.to_jax(source, like=state, rules=rules),
    ):
        assert type(result) is TrainState and result.step == 1 == result.opt_state[0].count
        assert stock.same_bits(result.opt_state[0].mu["kernel"].value, optimizer.state[layer.weight]["exp_avg"].T)
    stock.assert_identical(bridge.to_torch(tmp_path / "out"), source)


@pytest.mark.parametrize("form", ["nnx", "state", "linen"])
@pytest.mark.parametrize(
    "levels", [["model"], ["model", "head"], ["params"], ["params", "head"], ["module", "head"], ["model", "module"]]
)
def test_a_first_level_may_be_called_as_a_section_is(levels, form):
    theirs = randomised(nn.ModuleDict({level: nn.ModuleDict({"fc": nn.Linear(3, 3)}) for level in levels}))
    ours = nnx.Dict({level: nnx.Dict(fc=nnx.Linear(3, 3, rngs=nnx.Rngs(0))) for level in levels})
    like = {"nnx": ours, "state": nnx.state(ours), "linen": {"params": nnx.to_pure_dict(nnx.state(ours))}}[form]
    rules = bridge.infer_rules(theirs, like)
    with quiet():
        result = bridge.to_jax(theirs.state_dict(), like=like, rules=rules)
        stock.assert_same_tensors(bridge.to_torch(result, like=theirs.state_dict(), rules=rules), theirs.state_dict())
    nnx.update(
        ours, {"nnx": nnx.state, "state": lambda state: state, "linen": lambda tree: tree["params"]}[form](result)
    )
    x = torch.randn(3)
    for level in levels:
        assert np.allclose(ours[level].fc(x.numpy()), theirs[level].fc(x), atol=1e-5)


def variables(**shapes):
    return {"params": {name: {"kernel": jnp.ones(shape)} for name, shape in shapes.items()}}


def linears(**sizes):
    return randomised(nn.ModuleDict({name: nn.Linear(*pair, bias=False) for name, pair in sizes.items()}))


AS_IN_TORCH = Rule("wide.weight", "wide/kernel")


def test_a_square_matrix_follows_its_oblong_siblings():
    theirs, like = linears(wide=(2, 6), square=(2, 2)), variables(wide=(6, 2), square=(2, 2))
    with pytest.warns(UserWarning, match="square.weight fits two layouts.*That one is taken") as caught:
        rules = bridge.infer_rules(theirs, like, rules=[AS_IN_TORCH])
    result = bridge.to_jax(theirs.state_dict(), like=like, rules=rules)
    assert stock.same_bits(result["params"]["square"]["kernel"], theirs.square.weight)
    with quiet():
        rules = bridge.infer_rules(theirs, like, rules=[AS_IN_TORCH, *statements(str(caught[0].message), "Rule")])
    result = bridge.to_jax(theirs.state_dict(), like=like, rules=rules)
    assert stock.same_bits(result["params"]["square"]["kernel"], theirs.square.weight.T)


@pytest.mark.parametrize("wide", [{"wide": (2, 6), "usual": (2, 5)}, {"wide": (2, 2)}])
def test_a_square_matrix_is_named_where_the_evidence_is_divided_or_weak(wide):
    theirs = linears(square=(2, 2), **wide)
    like = variables(square=(2, 2), **wide | {"wide": wide["wide"][::-1]})
    with pytest.warns(UserWarning, match="square.weight fits two layouts.*The usual one is taken"):
        rules = bridge.infer_rules(theirs, like, rules=[AS_IN_TORCH])
    assert Rule("square.weight", "square/kernel", "o i -> i o") in rules


def test_stacked_square_matrices_follow_their_siblings_too():
    theirs = nn.ModuleDict({"wide": nn.Linear(2, 6, bias=False)})
    theirs["h"] = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(3))
    like = variables(wide=(6, 2), h=(3, 2, 2))
    with pytest.warns(UserWarning, match=r"h\.{0\.\.2}\.weight"):
        rules = bridge.infer_rules(randomised(theirs), like, hints={"h.{n}": "h"}, rules=[AS_IN_TORCH])
    result = bridge.to_jax(theirs.state_dict(), like=like, rules=rules)
    assert stock.same_bits(result["params"]["h"]["kernel"][1], theirs.h[1].weight)


def test_a_square_matrix_is_not_doubted_without_cause():
    theirs = linears(wide=(2, 6), square=(2, 2))
    stock_layer = nnx.Dict(
        wide=nnx.Dict(kernel=nnx.Param(jnp.ones((6, 2)))), square=nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    )
    agreeing = Rule("wide.weight", "wide/kernel", "a b -> b a")
    for like, own in ((stock_layer, AS_IN_TORCH), (variables(wide=(2, 6), square=(2, 2)), agreeing)):
        with quiet():
            assert Rule("square.weight", "square/kernel", "o i -> i o") in bridge.infer_rules(theirs, like, rules=[own])
