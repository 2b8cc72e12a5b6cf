"""Pairs the layers of a torch model with those of a Flax model, by their names and the user's hints."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from bridge.core.box import Shape
from bridge.core.errors import BridgeError, nearest
from bridge.core.tree import is_instance, slashed
from bridge.interop.layers import FlaxLayer, leaf_for
from bridge.planning.sections import StateSections, template_shapes
from bridge.pytorch import names
from bridge.rules.patterns import Pattern, placeholders
from bridge.rules.statements import Keep, Rule
from bridge.types import Tree

Tokens = tuple[str, ...]


class _Renamed(NamedTuple):
    """A torch module's name, or a run of its segments, after the hints."""

    flax: str  # what Flax calls it, with dots
    pattern: str  # its own name, with placeholders where layers are stacked
    stacked: list[str]  # those placeholders


class _Hints:
    """The user's renamings of runs of segments."""

    def __init__(self, hints: Mapping[str, str]) -> None:
        self._hints = [(Pattern(old, ".", {}), new.replace("/", ".")) for old, new in hints.items()]

    def apply(self, name: str) -> _Renamed:
        """Rename a module, from left to right."""
        runs = []
        steps = name.split(".")
        while steps:
            length, run = self._first_run(steps)
            runs.append(run)
            steps = steps[length:]
        flax = ".".join(run.flax for run in runs if run.flax)
        pattern = ".".join(run.pattern for run in runs)
        return _Renamed(flax, pattern, [key for run in runs for key in run.stacked])

    def _first_run(self, steps: Sequence[str]) -> tuple[int, _Renamed]:
        """The longest start of `steps` that a hint matches, or else the first step: its length, and its new name."""
        for length in range(len(steps), 0, -1):
            text = ".".join(steps[:length])
            for old, new in self._hints:
                values = old.match(text)
                if values is not None:
                    return length, _renamed(old, new, values)
        return 1, _Renamed(steps[0], steps[0], [])


def _renamed(old: Pattern, new: str, values: dict[str, str]) -> _Renamed:
    flax, dropped = "", list(values)
    if new:
        flax = Pattern(new, ".", {}).format(values)
        dropped = [key for key in values if key not in placeholders(new)]
    still_open = {key: f"{{{key}}}" for key in dropped}
    return _Renamed(flax, old.format(values | still_open), dropped)


class LayerPairs:
    """Finds the Flax counterpart of each of a torch model's tensors.

    Args:
        module: The torch model.
        flax_model: An NNX module, or Linen's variables.
        target: A reading of `flax_model`.
        hints: As `infer_rules` takes them.
        transpose_kernel: As `infer_rules` takes it.
    """

    def __init__(
        self,
        module: nn.Module,
        flax_model: Tree,
        target: StateSections,
        hints: Mapping[str, str],
        transpose_kernel: bool | None,
    ) -> None:
        self._modules = names.modules(module)
        self._transpose_kernel = transpose_kernel
        self._hints = _Hints(hints)
        self._nodes = _nnx_nodes(flax_model)
        self._shapes_below = _shapes_below(target)
        self._by_tokens: dict[Tokens, list[str]] = {}
        self._by_loose_tokens: dict[Tokens, list[str]] = {}
        for layer in self._shapes_below:
            tokens = _tokens(layer)
            self._by_tokens.setdefault(tokens, []).append(layer)
            self._by_loose_tokens.setdefault(_without_lists(tokens), []).append(layer)

    def random_state(self) -> list[str]:
        """The paths of NNX's random streams."""
        variables = [path for path, node in self._nodes.items() if is_instance(node, "flax.nnx", "RngState")]
        streams = [path.rpartition("/")[0] or path for path in variables]
        return list(dict.fromkeys(streams))

    def type_of(self, name: str) -> type:
        """The type of the torch layer that has the tensor `name`."""
        return type(self._modules[name.rpartition(".")[0]])

    def has_stock_layer(self, rule: Rule) -> bool:
        """Whether `rule` leads to one of NNX's own layers, whose layout is not in doubt."""
        layer = self._nodes.get(rule.jax.rpartition("/")[0])
        return type(layer).__module__.startswith("flax.nnx.nn.")

    def statement_for(self, name: str, shape: Shape) -> Rule | Keep:
        """What is to become of one of torch's tensors. Raises, with the reason, if that is not settled."""
        if name.rpartition(".")[2] == "num_batches_tracked":
            return Keep(torch="*.num_batches_tracked", reason="Flax's BatchNorm does not count")
        owner, attribute = self._owner_of(name)
        renamed = self._hints.apply(owner)
        layer = self._layer_called(renamed.flax)
        flax = self._describe(layer, stacked_axes=len(renamed.stacked))
        path, layout, options = leaf_for(self._modules[owner], attribute, shape, flax)

        first_path = path.format(part="query")
        if first_path not in flax.shapes:
            raise BridgeError(f"the Flax layer {layer or '(the root)'} has no {first_path}. Give a Rule or a Skip.")
        if renamed.stacked:
            layout = (layout or "... -> ...").replace("-> ", f"-> {' '.join(renamed.stacked)} ")
        torch_name = ".".join(filter(None, [renamed.pattern, attribute]))
        jax_name = "/".join(filter(None, [layer, path]))
        return Rule(torch_name, jax_name, layout, **options)

    def _owner_of(self, name: str) -> tuple[str, str]:
        """The layer that a tensor belongs to, and its name there. An attention layer owns its output projection."""
        owner, _, attribute = name.rpartition(".")
        parent, _, last = owner.rpartition(".")
        if last == "out_proj" and isinstance(self._modules[parent], nn.MultiheadAttention):
            return parent, f"{last}.{attribute}"
        return owner, attribute

    def _layer_called(self, name: str) -> str:
        tokens = _tokens(name)
        layers = self._by_tokens.get(tokens) or self._by_loose_tokens.get(_without_lists(tokens), [])
        if len(layers) == 1:
            return layers[0]
        fault = f"both {layers[0]} and {layers[1]} fit" if layers else "the Flax model has no such layer"
        near = nearest(name.replace(".", "/"), self._shapes_below)
        raise BridgeError(f"{fault}. Give a hint, a Rule or a Skip.{near}")

    def _describe(self, layer: str, stacked_axes: int) -> FlaxLayer:
        shapes = {path: shape[stacked_axes:] for path, shape in self._shapes_below[layer].items()}
        node: Any = self._nodes.get(layer)
        # A layer of the user's own may have this setting too.
        transpose_kernel = getattr(node, "transpose_kernel", self._transpose_kernel)
        einsum = node.einsum_str if is_instance(node, "flax.nnx", "Einsum") else None
        return FlaxLayer(shapes, transpose_kernel, einsum)


def _nnx_nodes(flax_model: Any) -> dict[str, object]:
    """Each module and variable of an NNX model, by its path. Linen's variables have none."""
    if not is_instance(flax_model, "flax.nnx", "Module"):
        return {}
    from flax import nnx

    return {slashed(path): node for path, node in nnx.iter_graph(flax_model)}


def _shapes_below(target: StateSections) -> dict[str, dict[str, Shape]]:
    """For each Flax layer, the shapes of its tensors at any depth."""
    below: dict[str, dict[str, Shape]] = {}
    for name, shape in template_shapes(target).items():
        if target.collections:
            name = name.removeprefix("batch_stats/")
        steps = name.split("/")
        for depth in range(len(steps)):
            layer, path = "/".join(steps[:depth]), "/".join(steps[depth:])
            below.setdefault(layer, {})[path] = shape
    return below


def _tokens(name: str) -> Tokens:
    """The steps of a name, in any spelling. Linen spells a list's item `layers_0`, and NNX `layers/0`."""
    return tuple(filter(None, re.split(r"[./]|_(?=\d+(?:[./]|$))", name)))


def _without_lists(tokens: Tokens) -> Tokens:
    """Flax's Sequential keeps its items under `layers`, where torch's has only their numbers."""
    kept = []
    for token, following in zip(tokens, (*tokens[1:], ""), strict=False):
        if not (token == "layers" and following.isdecimal()):
            kept.append(token)
    return tuple(kept)
