"""What each kind of torch layer is called in Flax, and how its tensors are laid out there."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from bridge.core.box import Shape
from bridge.core.errors import BridgeError

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_STATISTICS = {"running_mean": "mean", "running_var": "var"}
_PARTS = ["query", "key", "value"]


class Leaf(NamedTuple):
    """A path below the Flax layer, and the rest of the Rule."""

    path: str
    layout: str | None = None
    options: Mapping[str, Any] = {}


class Counterpart(NamedTuple):
    """The Flax layer: the shapes below it, and where it is known, how it stores its kernel."""

    shapes: Mapping[str, Shape]
    transpose_kernel: bool | None = None
    einsum: str | None = None  # the equation of an nnx.Einsum


def leaf_for(module: nn.Module, name: str, shape: Shape, flax: Counterpart) -> Leaf:
    """Where the tensor `name` of `module` goes. Raises, with the reason, if its type does not settle that."""
    if isinstance(module, nn.MultiheadAttention):
        return _attention(module, name)
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        raise BridgeError(
            "torch's recurrent layers have two biases where Flax's have one, and their sum cannot be undone or trained "
            "alike. Give rules for the weights, and Skip the biases and set them yourself."
        )
    is_conv1d = type(module).__name__ == "Conv1D" and hasattr(module, "nf")  # Hugging Face's Linear, inputs first
    if flax.einsum and name in ("weight", "bias") and (is_conv1d or isinstance(module, nn.Linear)):
        if name == "bias":
            return _einsum_bias(flax.shapes.get("bias", ()))
        return _einsum_kernel(flax.einsum, flax.shapes.get("kernel", ()), inputs_first=is_conv1d)
    if isinstance(module, nn.Linear) and name in ("weight", "bias"):
        return _linear(module, name, flax.shapes.get("kernel", ()))
    if is_conv1d:
        return Leaf({"weight": "kernel"}.get(name, name))
    if name == "weight" and isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Leaf("embedding")
    if name == "weight" and isinstance(module, _CONVOLUTIONS + _TRANSPOSED):
        window = " ".join("dhw"[3 - len(module.kernel_size) :])
        return (
            _transposed(module, window, flax)
            if isinstance(module, _TRANSPOSED)
            else Leaf("kernel", f"o i {window} -> {window} i o")
        )
    if name in _STATISTICS and name not in flax.shapes:
        return Leaf(_STATISTICS[name], options={"collection": "batch_stats"})
    if name == "weight" and name not in flax.shapes and any("Norm" in kind.__name__ for kind in type(module).__mro__):
        return Leaf("scale")
    if name not in flax.shapes and len(shape) > 1:
        raise BridgeError(f"{type(module).__name__} is no layer whose layout is known. Give a Rule for it.")
    return Leaf(name)


def _linear(module: nn.Linear, name: str, kernel: Shape) -> Leaf:
    """Flax's general dense layer may have several axes on either side. The inputs always come first."""
    cut = next((at for at in range(1, len(kernel)) if math.prod(kernel[:at]) == module.in_features), 1)
    inputs, outputs = ([f"{side}{n}" for n in range(count)] for side, count in (("i", cut), ("o", len(kernel) - cut)))
    if len(kernel) <= 2:
        return Leaf("kernel", "o i -> i o") if name == "weight" else Leaf("bias")
    sizes = dict(zip(inputs + outputs, kernel, strict=True))
    i, o = " ".join(inputs), " ".join(outputs)
    if name == "bias":
        return Leaf("bias", f"({o}) -> {o}", {"sizes": {axis: sizes[axis] for axis in outputs}})
    return Leaf("kernel", f"({o}) ({i}) -> {i} {o}", {"sizes": sizes})


def _einsum_kernel(equation: str, kernel: Shape, inputs_first: bool) -> Leaf:
    """Torch's features are the kernel's axes, in the order that the equation's input and its result have them."""
    given, axes, result = re.split(",|->", re.sub(r"[.\s]", "", equation))
    inputs = [axis for axis in given if axis in axes]
    outputs = [axis for axis in result if axis in axes and axis not in given]
    if not inputs or not outputs or len(axes) != len(kernel) or sorted(inputs + outputs) != sorted(axes):
        raise BridgeError(f'the Flax layer\'s equation "{equation}" is not that of a dense layer. Give a Rule for it.')
    if len(kernel) == 2:
        torch = "i o" if inputs_first else "o i"
        flax = "i o" if axes[0] in inputs else "o i"
        return Leaf("kernel", None if torch == flax else f"{torch} -> {flax}")
    names = {axis: f"i{n}" for n, axis in enumerate(inputs)} | {axis: f"o{n}" for n, axis in enumerate(outputs)}
    i, o, flax = (" ".join(names[axis] for axis in group) for group in (inputs, outputs, axes))
    torch = f"({i}) ({o})" if inputs_first else f"({o}) ({i})"
    return Leaf("kernel", f"{torch} -> {flax}", {"sizes": dict(zip(flax.split(), kernel, strict=True))})


def _einsum_bias(bias: Shape) -> Leaf:
    """Whatever its shape, the layer reshapes it to the result's axes."""
    if len(bias) < 2:
        return Leaf("bias")
    sizes = {f"o{n}": size for n, size in enumerate(bias)}
    o = " ".join(sizes)
    return Leaf("bias", f"({o}) -> {o}", {"sizes": sizes})


def _transposed(module: Any, window: str, flax: Counterpart) -> Leaf:
    if module.groups != 1:
        raise BridgeError("Flax's ConvTranspose has no groups. Write the layer yourself, and give a Rule for it.")
    as_gradient = flax.transpose_kernel
    if as_gradient is None and module.in_channels != module.out_channels:  # only one of the two forms can fit
        as_gradient = flax.shapes.get("kernel", (0,))[-1] == module.in_channels
    if as_gradient is None:
        raise BridgeError(
            "Linen's variables do not say how this kernel is stored. Pass transpose_kernel as the layer has it."
        )
    if as_gradient:
        return Leaf("kernel", f"i o {window} -> {window} o i")
    return Leaf("kernel", f"i o {window} -> {window} i o", {"flip": window.split()})


def _attention(module: nn.MultiheadAttention, name: str) -> Leaf:
    heads = {"h": module.num_heads}
    known = {
        "in_proj_weight": Leaf("{part}/kernel", "(part h d) e -> e h d", {"sizes": heads | {"part": _PARTS}}),
        "in_proj_bias": Leaf("{part}/bias", "(part h d) -> h d", {"sizes": heads | {"part": _PARTS}}),
        "out_proj.weight": Leaf("out/kernel", "e (h d) -> h d e", {"sizes": heads}),
        "out_proj.bias": Leaf("out/bias"),
        **{f"{part[0]}_proj_weight": Leaf(f"{part}/kernel", "(h d) e -> e h d", {"sizes": heads}) for part in _PARTS},
    }
    if name not in known:
        raise BridgeError("Flax's attention has no learned key and value biases (add_bias_kv). Give a Rule for it.")
    return known[name]
