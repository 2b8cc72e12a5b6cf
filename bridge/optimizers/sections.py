"""What the readers of optimizer state need to know of the tree that holds it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from bridge.core.tree import KeyPath


class SectionedTree(Protocol):
    """A tree in which the model and the optimizers have been found. The planner's `StateSections` is one."""

    @property
    def tree(self) -> Any:
        """The whole tree."""

    @property
    def leaves(self) -> Mapping[KeyPath, Any]:
        """Every leaf, by its path."""

    @property
    def model(self) -> Mapping[str, KeyPath]:
        """The paths of the model's tensors, by the names that rules use."""

    @property
    def torch_optimizers(self) -> Sequence[KeyPath]:
        """The branches that have the shape of a torch optimizer's state."""

    @property
    def param_groups(self) -> Sequence[Sequence[str]]:
        """The globs that the user gave for the parameters of groups that list none."""

    @property
    def optax(self) -> KeyPath | None:
        """The branch that holds Optax's state, if any."""

    @property
    def separator(self) -> str:
        """What stands between the steps of a name."""

    def bare(self, path: KeyPath) -> KeyPath:
        """`path` without the step into NNX's or Linen's box."""
