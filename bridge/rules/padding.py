"""An axis that has different lengths in torch and in JAX, as a padded vocabulary does."""

from collections.abc import Sequence
from typing import NamedTuple

from bridge.core.box import Box, Shape
from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor, filled
from bridge.core.views import Joined, Sliced


class Resize(NamedTuple):
    """Makes the source's `axis`, which has `before` elements, have `after`."""

    axis: int
    before: int
    after: int

    def shape(self, shape: Shape, length: int) -> Shape:
        """`shape`, with this length along the axis."""
        return (*shape[: self.axis], length, *shape[self.axis + 1 :])

    def result(self, shape: Shape) -> Shape:
        """What becomes of a source's `shape`. One that does not have the expected length stays, to be refused later."""
        has_length = self.axis < len(shape) and shape[self.axis] == self.before
        return self.shape(shape, self.after) if has_length else shape

    def apply(self, tensor: LazyTensor) -> LazyTensor:
        """`tensor` with its end cut off, or with zeros after it."""
        if self.after < self.before:
            return Sliced(tensor, Box.whole(self.shape(tensor.shape, self.after)))
        zeros = filled(self.shape(tensor.shape, self.after - self.before), tensor.dtype)
        return Joined([tensor, zeros], self.axis)

    def __str__(self) -> str:
        verb = "cut" if self.after < self.before else "padded with zeros"
        return f"{verb} from {self.before} to {self.after}"


def target_length(name: str, length: int, in_like: int | None, usual: Sequence[int], from_torch: bool) -> int:
    """How long a padded axis is to be.

    Args:
        name: The axis, for messages.
        length: Its length in the source.
        in_like: Its length in the template, if there is one.
        usual: Its usual lengths in torch and in JAX, or nothing.
        from_torch: Whether the source is torch's side.

    Raises:
        BridgeError: If JAX's would be the shorter, and those are not the usual lengths.
    """
    if in_like is None:
        if not usual:
            return length
        usual_source, usual_target = usual if from_torch else reversed(usual)
        return usual_target if length == usual_source else length
    in_torch, in_jax = (length, in_like) if from_torch else (in_like, length)
    if in_jax < in_torch and [in_torch, in_jax] != list(usual):
        raise BridgeError(
            f"{name} has the length {in_torch} in torch and only {in_jax} in JAX, which is no padding. "
            "Make the JAX model's at least as long."
        )
    return in_like
