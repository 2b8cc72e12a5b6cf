"""Rules from the two models themselves: modules are paired by name, and layouts come from their types."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from bridge.core.box import Shape
from bridge.core.errors import BridgeError, InvalidType, Problems, nearest, warn
from bridge.core.ranks import Ranks
from bridge.core.tensor import AbstractTensor
from bridge.core.tree import is_instance, slashed
from bridge.interop import siblings
from bridge.interop.layers import Counterpart, leaf_for
from bridge.pipeline.source import open_source
from bridge.planning.preview import preview_model
from bridge.planning.request import Request
from bridge.planning.sections import Framework, StateSections, detect_sections, template_shapes
from bridge.pytorch import names
from bridge.rules.binding import Matcher
from bridge.rules.patterns import INDEX, Pattern, numbered, placeholders
from bridge.rules.statements import Keep, Rule, Rules, Sections, Skip, Tie, collect, of_kind, sections_of


def infer_rules(
    torch_module: nn.Module,
    flax_model: Any,
    *,
    hints: Mapping[str, str] | None = None,
    rules: Any = (),
    transpose_kernel: bool | None = None,
) -> Rules:
    """The rules between two models: modules are paired by name, and layouts come from their types.

    Where a shape fits two layouts, and your rules give layers of the same type the other one, a warning names it.

    Args:
        torch_module: The torch model, which may be meta or wrapped.
        flax_model: An NNX module, which may be abstract, or Linen's variables.
        hints: Renames runs of segments in torch's module names, as in `{"self_attn": "attention", "h.{n}":
            "block_{n}"}`. A hint that drops its placeholder stacks those layers on axis 0.
        rules: Your own rules, which win.
        transpose_kernel: That of Linen's ConvTranspose layers.

    Returns:
        Your own rules, and then the inferred ones.

    Raises:
        BridgeError: With every tensor whose rule is not settled.
    """
    if not isinstance(torch_module, nn.Module):
        raise InvalidType(
            f"infer_rules takes layouts from the types of a torch.nn.Module, and got a {type(torch_module).__name__}."
        )
    own = collect(rules)
    errors = []
    for target, stated in _readings(flax_model, own):
        pairing = _Pairing(torch_module, flax_model, target, hints or {}, transpose_kernel)
        try:
            result, doubts = _infer(torch_module, pairing, target, Rules([*own, *stated]))
        except BridgeError as error:
            errors.append(error)
            continue
        for doubt in doubts:
            warn(doubt)
        return result
    raise errors[0]


def _readings(flax_model: Any, own: Rules) -> list[tuple[StateSections, list[Sections]]]:
    """The ways to read the Flax model, likeliest first, each with the Sections that a plan would need to find it.

    A key such as "model" or "params" may be a section or the model's own first level.
    """
    tree = open_source(flax_model, Ranks(), "Flax model").tree
    stated = []
    try:
        found = detect_sections(tree, Framework.JAX, own)
    except BridgeError:  # it has several such keys
        if sections_of(own).model:
            raise
        stated = [Sections(model=("", ""))]
        found = detect_sections(tree, Framework.JAX, Rules([*own, *stated]))
    if is_instance(flax_model, "flax.nnx", "Module"):
        found.sort(key=lambda side: (side.collections, len(side.root)))
    return [(side, stated) for side in found]


def _infer(module: nn.Module, pairing: "_Pairing", target: StateSections, own: Rules) -> tuple[Rules, list[str]]:
    """The rules for one reading of the Flax model, and what is doubtful about them."""
    shapes, aliases = names.tensors(module)
    source = detect_sections(
        {name: AbstractTensor(shape, np.dtype(np.float32)) for name, shape in shapes.items()}, Framework.TORCH, Rules()
    )[0]
    covered = [s for s in own if isinstance(s, Skip | Keep)]
    matcher, tied = Matcher(of_kind(own, Rule), True, target.collections), {tie.torch for tie in of_kind(own, Tie)}

    found: dict[str, Any] = {}
    faults: dict[str, str] = {}
    for name, shape in shapes.items():
        if not (matcher.takes(name) or name in tied or source.covering(covered, [name])):
            try:
                found[name] = pairing.rule(name, shape)
            except BridgeError as error:
                faults[name] = str(error)
    problems = Problems()
    for name, fault in faults.items():
        twins = [
            other for other in shapes if aliases[other] == aliases[name] and other not in faults and other not in tied
        ]
        if twins:
            found[name] = Tie(name, to=twins[0])
        else:
            problems.add(name, fault)
    problems.raise_any("No rules were inferred.")

    layers = []
    for name, shape in shapes.items():
        if isinstance(rule := found.get(name) or matcher.rule_for(name), Rule):
            is_open = name in found and not pairing.has_stock_layer(rule)
            layers.append(siblings.Weight(name, shape, pairing.type_of(name), rule, name not in found, is_open))
    revised, doubts = siblings.weigh(layers)
    random = [
        Keep(jax=path, reason="random state") for path in pairing.random_state() if not target.covering(covered, [path])
    ]
    result = Rules([*own, *_folded(found | revised, shapes, target.model), *random])
    _check(source, target, result)
    return result, doubts


def _tokens(name: str) -> tuple[str, ...]:
    """Linen spells a list's item `layers_0`, and NNX `layers/0`."""
    return tuple(filter(None, re.split(r"[./]|_(?=\d+(?:[./]|$))", name)))


def _without_lists(tokens: tuple[str, ...]) -> tuple[str, ...]:
    """Flax's Sequential keeps its items under `layers`, where torch's has only their numbers."""
    return tuple(
        token
        for token, after in zip(tokens, (*tokens[1:], ""), strict=False)
        if not (token == "layers" and after.isdecimal())
    )


class _Pairing:
    def __init__(
        self,
        module: nn.Module,
        flax: Any,
        target: StateSections,
        hints: Mapping[str, str],
        transpose_kernel: bool | None,
    ) -> None:
        self._modules, self._transpose_kernel = names.modules(module), transpose_kernel
        self._hints = [(Pattern(old, ".", {}), new.replace("/", ".")) for old, new in hints.items()]
        self._nodes: dict[str, Any] = {}
        if is_instance(flax, "flax.nnx", "Module"):
            from flax import nnx

            self._nodes = {slashed(path): node for path, node in nnx.iter_graph(flax)}
        self._below: dict[str, dict[str, Shape]] = {}  # each Flax layer's tensors, at any depth
        for name, shape in template_shapes(target).items():
            steps = name.removeprefix("batch_stats/" * target.collections).split("/")
            for depth in range(len(steps)):
                self._below.setdefault("/".join(steps[:depth]), {})["/".join(steps[depth:])] = shape
        self._layers: list[dict[tuple, list[str]]] = [{}, {}]
        for layer in self._below:
            for index, key in zip(self._layers, (_tokens(layer), _without_lists(_tokens(layer))), strict=True):
                index.setdefault(key, []).append(layer)

    def random_state(self) -> list[str]:
        found = (path for path, node in self._nodes.items() if is_instance(node, "flax.nnx", "RngState"))
        return list(dict.fromkeys(path.rpartition("/")[0] or path for path in found))

    def type_of(self, name: str) -> type:
        """The type of the torch layer that has the tensor `name`."""
        return type(self._modules[name.rpartition(".")[0]])

    def has_stock_layer(self, rule: Rule) -> bool:
        """Whether `rule` leads to one of NNX's own layers, whose layout is not in doubt."""
        layer = self._nodes.get(rule.jax.rpartition("/")[0])
        return type(layer).__module__.startswith("flax.nnx.nn.")

    def _hinted(self, name: str) -> tuple[str, str, list[str]]:
        """The Flax name for a module; its own name with placeholders where layers are stacked; and those."""
        steps, at = name.split("."), 0
        hinted, pattern, stacked = (list[str]() for _ in range(3))
        while at < len(steps):
            runs = [(stop, old, new) for stop in range(len(steps), at, -1) for old, new in self._hints]
            match = next(
                (
                    (stop, old, new, values)
                    for stop, old, new in runs
                    if (values := old.match(".".join(steps[at:stop]))) is not None
                ),
                None,
            )
            if match is None:
                hinted, pattern, at = [*hinted, steps[at]], [*pattern, steps[at]], at + 1
                continue
            at, old, new, values = match
            dropped = [key for key in values if key not in (placeholders(new) if new else {})]
            hinted += [Pattern(new, ".", {}).format(values)] if new else []
            pattern.append(old.format(values | {key: f"{{{key}}}" for key in dropped}))
            stacked += dropped
        return ".".join(hinted), ".".join(pattern), stacked

    def rule(self, name: str, shape: Shape) -> Rule | Keep:
        owner, _, leaf = name.rpartition(".")
        if leaf == "num_batches_tracked":
            return Keep(torch="*.num_batches_tracked", reason="Flax's BatchNorm does not count")
        parent, _, last = owner.rpartition(".")
        if last == "out_proj" and isinstance(self._modules[parent], nn.MultiheadAttention):
            owner, leaf = parent, f"{last}.{leaf}"
        hinted, pattern, stacked = self._hinted(owner)
        exact, loose = self._layers
        layers = exact.get(_tokens(hinted)) or loose.get(_without_lists(_tokens(hinted)), [])
        if len(layers) != 1:
            fault = f"both {layers[0]} and {layers[1]} fit" if layers else "the Flax model has no such layer"
            raise BridgeError(
                f"{fault}. Give a hint, a Rule or a Skip.{nearest(hinted.replace('.', '/'), self._below)}"
            )
        (layer,) = layers
        shapes = {path: found[len(stacked) :] for path, found in self._below[layer].items()}
        node: Any = self._nodes.get(layer)
        as_gradient = getattr(node, "transpose_kernel", self._transpose_kernel)
        einsum = node.einsum_str if is_instance(node, "flax.nnx", "Einsum") else None
        path, layout, options = leaf_for(self._modules[owner], leaf, shape, Counterpart(shapes, as_gradient, einsum))
        if path.format(part="query") not in shapes:
            raise BridgeError(
                f"the Flax layer {layer or '(the root)'} has no {path.format(part='query')}. Give a Rule or a Skip."
            )
        if stacked:
            layout = (layout or "... -> ...").replace("-> ", f"-> {' '.join(stacked)} ")
        return Rule(".".join(filter(None, [pattern, leaf])), "/".join(filter(None, [layer, path])), layout, **options)


def _folded(found: Mapping[str, Any], torch_names: Iterable[str], jax_names: Iterable[str]) -> list[Any]:
    """One rule for a layer that repeats, where a placeholder matches exactly its copies on both sides."""
    families: dict[str, tuple[Any, dict[str, Any]]] = {}
    for statement in found.values():
        general = statement
        if isinstance(statement, Rule) and INDEX.findall(statement.torch) == INDEX.findall(statement.jax):
            general = replace(statement, torch=numbered(statement.torch), jax=numbered(statement.jax))
        families.setdefault(repr(general), (general, {}))[1][repr(statement)] = statement
    result = []
    for general, members in families.values():
        if len(members) > 1:
            wide, exact = Matcher([general], True), Matcher(list(members.values()), True)
            sides_agree = all(exact.takes(name) for name in torch_names if wide.takes(name))
            if sides_agree and all(exact.gives(name) for name in jax_names if wide.gives(name)):
                result.append(general)
                continue
        result += members.values()
    return result


def _check(source: StateSections, target: StateSections, rules: Rules) -> None:
    """Raise unless every shape fits, and every tensor of the Flax model has a source."""
    made, unfilled, problems = preview_model(source, target, Request(rules=rules))
    for name, shape in template_shapes(target).items():
        if made.get(name, shape) != shape:
            problems.add(name, f"Flax has {shape}, and torch's layer gives {made[name]}. Give a Rule for it.")
        elif name in unfilled:
            problems.add(name, "the torch model has nothing for it. Give a hint, a Rule or a Keep.")
    problems.raise_any("No rules were inferred.")
