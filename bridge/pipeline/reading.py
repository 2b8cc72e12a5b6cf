"""`Reading`: the options that say what to read of a checkpoint's folder."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    """How a checkpoint is opened.

    Attributes:
        whole: Whether to read all that a trainer saved, and to carry the objects of unknown classes.
        dequantize: Whether to apply the scales of quantised weights.
        adapter: The path of a LoRA adapter to merge into the weights.
        param_names: Those of Sections, for a trainer's optimizer that is keyed by index.
    """

    whole: bool = False
    dequantize: bool = False
    adapter: str | os.PathLike[str] | None = None
    param_names: tuple[str, ...] = ()

    def for_others(self) -> "Reading":
        """What applies to `like`, and to the output that `verify` checks. Only a source's weights are changed."""
        return Reading(self.whole, param_names=self.param_names)


AS_STORED = Reading()
