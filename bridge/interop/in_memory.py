"""The steps that `to_jax`, `to_torch`, `Transfer` and `OrbaxReader` share: open, plan, choose targets, and run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from bridge.core.errors import Problems, warn
from bridge.core.ranks import Ranks
from bridge.core.tree import KeyPath, flatten, is_instance
from bridge.interop.copies.inputs import Inputs
from bridge.interop.handover import Handover, Setting
from bridge.interop.outputs import Destination, Output, outputs_of
from bridge.interop.shared_keys import SharedKeys
from bridge.pipeline.ends import open_ends
from bridge.pipeline.own_share import plan_own_share
from bridge.pipeline.participants import ranks_for
from bridge.pipeline.plan import Options
from bridge.pipeline.source import Source, open_source
from bridge.planning.result import Planned
from bridge.planning.sections import Framework
from bridge.reports.progress import shown
from bridge.types import ByteSize, JaxMesh, Like, ProcessGroup, Progress, TorchMesh, Tree
from bridge.types import Source as SourceLike

if TYPE_CHECKING:
    from bridge.interop.filling import Out


@dataclass
class Ends:
    """The two ends of a call, opened.

    Attributes:
        source: The source. Its live tensors are the placeholders of `inputs`.
        inputs: Those tensors.
        like: The template, if there is one.
        options: The other arguments, with their rules read.
        ranks: The ranks that take part.
        shared: The tensors that several stages have.
        keeps_jax_ties: Whether one JAX array may stand at two paths, in the source and in the result. A jitted step
            makes two of it, and cannot be donated it twice, so a plan for many calls has no such ties.
    """

    source: Source
    inputs: Inputs
    like: Source | None
    options: Options
    ranks: Ranks
    shared: SharedKeys
    keeps_jax_ties: bool

    @classmethod
    def open(
        cls,
        source: SourceLike,
        like: Like | None,
        options: Options,
        group: ProcessGroup | None,
        mesh: TorchMesh | None = None,
        keeps_jax_ties: bool = True,
    ) -> Ends:
        """Open what the user has given. Collective."""
        ranks = ranks_for([source, like, mesh], group)
        options = ranks.run_checked(options.collected)
        opened, template = open_ends(source, like, options, ranks, options.selection)
        outline, inputs = _with_placeholders(opened, ranks, keeps_jax_ties)
        return cls(outline, inputs, template, options, ranks, SharedKeys(opened), keeps_jax_ties)

    def with_source(self, source: Tree) -> Ends:
        """The same, with another state as the source. Collective."""
        opened = open_source(source, self.ranks, selection=self.options.selection)
        outline, inputs = _with_placeholders(opened, self.ranks, self.keeps_jax_ties)
        return replace(self, source=outline, inputs=inputs, shared=SharedKeys(opened))

    @property
    def has_stages(self) -> bool:
        """Whether the ranks hold different keys, at either end."""
        return self.inputs.is_united or (self.like is not None and self.like.own is not None)

    def plan(self, side: Framework) -> Planned:
        """The plan for this rank's outputs. It is not collective."""
        return plan_own_share(self.source, side, self.like, self.options)


def _with_placeholders(source: Source, ranks: Ranks, keeps_jax_ties: bool) -> tuple[Source, Inputs]:
    """A source that holds none of its live tensors itself, and those tensors. Collective."""
    if source.checkpoint:
        return source, Inputs({}, None, ranks)
    inputs = Inputs(source.tree, None if source.own is None else flatten(source.own), ranks, keeps_jax_ties)
    return replace(source, tree=inputs.tree, given=None, own=None), inputs


def hand_over(
    ends: Ends,
    side: Framework,
    mesh: JaxMesh | TorchMesh | None = None,
    copy: bool = True,
    max_memory: ByteSize = "512MiB",
) -> tuple[Handover, Setting]:
    """Plan a call whose results belong to the framework `side`, and warn of what the plan shows. Collective."""
    ranks = ends.ranks
    destination = _destination(ends, side, mesh, copy)

    def plan() -> tuple[Planned, list[Output]]:
        planned = ends.plan(side)
        return planned, outputs_of(planned, destination.dtypes, destination.framework)

    planned, outputs = ranks.run_checked(plan)
    for note in planned.notes:
        warn(note)
    keeps_ties = ends.keeps_jax_ties or side != Framework.JAX
    setting = Setting(destination, destination.choose(outputs, ends.inputs), ranks, max_memory, copy, keeps_ties)
    return ranks.run_checked(lambda: Handover(planned, outputs, ends.inputs, setting)), setting


def _destination(ends: Ends, side: Framework, mesh: JaxMesh | TorchMesh | None, copy: bool) -> Destination:
    """Each framework is imported only if it is to get the results."""
    if side == Framework.JAX:
        from bridge.interop.into_jax import IntoJax

        return IntoJax(ends.like, mesh, copy, ends.ranks)
    from bridge.interop.into_torch import IntoTorch

    return IntoTorch(ends.like, mesh)


def transfer_once(ends: Ends, side: Framework, mesh: JaxMesh | TorchMesh | None, copy: bool, progress: Progress) -> Any:
    """What `to_jax` or `to_torch` returns. Collective."""
    try:
        handover, setting = hand_over(ends, side, mesh, copy)
        handover.connect()
        call = ends.ranks.run_checked(lambda: handover.prepare(ends.inputs.leaves(), None))
        with shown(progress) as callback:
            values, notes = handover.run(call, callback)
        result = setting.destination.tree(handover.planned, values)
    finally:
        ends.source.release()
        ends.inputs.release()
    for note in notes:
        warn(note)
    return result


def fill_like(planned: Planned, ranks: Ranks) -> tuple[Any, list[str]]:
    """Read a checkpoint into the torch tensors of the `like` that it was planned for. Collective.

    Returns:
        The plan's tree, with those tensors and with new ones where `like` has none; and warnings.
    """
    from bridge.interop.into_torch import IntoTorch

    destination = IntoTorch(like=None, mesh=None)
    inputs = Inputs({}, None, ranks)
    outputs = ranks.run_checked(lambda: outputs_of(planned, destination.dtypes, destination.framework))
    setting = Setting(destination, destination.choose(outputs, inputs), ranks)
    fillable: Mapping[KeyPath, Any] = {output.path: output.live_template for output in outputs if _can_fill(output)}

    def prepare() -> tuple[Handover, Out]:
        handover = Handover(planned, outputs, inputs, setting)
        problems = Problems()
        out = handover.examine(fillable, problems)
        problems.raise_any("Nothing was changed.")
        return handover, out

    handover, out = ranks.run_checked(prepare)
    handover.connect()
    values, notes = handover.run(ranks.run_checked(lambda: handover.prepare({}, out)))
    return destination.tree(planned, values), notes


def _can_fill(output: Output) -> bool:
    return is_instance(output.live_template, "torch", "Tensor") and not (output.template and output.template.abstract)
