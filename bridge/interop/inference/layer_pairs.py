"""Pairs the layers of a torch model with those of a Flax model, by their names and the user's hints."""

from typing import Any

from torch import nn

from bridge.core.box import Shape
from bridge.core.errors import BridgeError, nearest
from bridge.core.tree import is_instance
from bridge.interop.inference.hints import Hints
from bridge.interop.inference.layers import FlaxLayer, leaf_for
from bridge.interop.inference.nnx_models import nnx_nodes
from bridge.interop.inference.pairing import STATISTICS
from bridge.interop.inference.words import Steps, steps, without_lists
from bridge.planning.sections import StateSections, template_shapes
from bridge.pytorch import names
from bridge.rules.statements import Rule
from bridge.types import Tree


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
        hints: Hints,
        transpose_kernel: bool | None,
    ) -> None:
        self._modules = names.modules(module)
        self._transpose_kernel = transpose_kernel
        self._hints = hints
        self._nodes = nnx_nodes(flax_model)
        self._shapes_below = _shapes_below(target)
        self._by_tokens: dict[Steps, list[str]] = {}
        self._by_loose_tokens: dict[Steps, list[str]] = {}
        for layer in self._shapes_below:
            tokens = steps(layer)
            self._by_tokens.setdefault(tokens, []).append(layer)
            self._by_loose_tokens.setdefault(without_lists(tokens), []).append(layer)

    def type_of(self, name: str) -> type:
        """The type of the torch layer that has the tensor `name`."""
        return type(self._modules[name.rpartition(".")[0]])

    def has_stock_layer(self, rule: Rule) -> bool:
        """Whether `rule` leads to one of NNX's own layers, whose layout is not in doubt."""
        layer = self._nodes.get(rule.jax.rpartition("/")[0])
        return type(layer).__module__.startswith("flax.nnx.nn.")

    def rule_for(self, name: str, shape: Shape, layer: str | None = None) -> Rule:
        """The rule that takes one of torch's tensors into a Flax `layer`, or by default into the one of its name.

        Raises:
            BridgeError: With the reason, if the names and the types do not settle that.
        """
        owner, attribute = self._owner_of(name)
        renamed = self._hints.apply(owner)
        layer = self._layer_called(renamed.flax) if layer is None else layer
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
        tokens = steps(name)
        layers = self._by_tokens.get(tokens) or self._by_loose_tokens.get(without_lists(tokens), [])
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


def _shapes_below(target: StateSections) -> dict[str, dict[str, Shape]]:
    """For each Flax layer, the shapes of its tensors at any depth."""
    below: dict[str, dict[str, Shape]] = {}
    for name, shape in template_shapes(target).items():
        if target.collections:
            name = name.removeprefix(STATISTICS)
        keys = name.split("/")
        for depth in range(len(keys)):
            layer, path = "/".join(keys[:depth]), "/".join(keys[depth:])
            below.setdefault(layer, {})[path] = shape
    return below
