"""Moves optimizer slots by their parameters' rules."""

from collections.abc import Mapping

from bridge.core.box import Shape
from bridge.core.elementwise import widened
from bridge.core.tensor import LazyTensor
from bridge.planning.context import MappedTensor, PlanContext
from bridge.planning.rows import Status
from bridge.planning.sections import template_shapes
from bridge.rules.binding import Matcher
from bridge.rules.bound_rules import BoundRule, Scaling
from bridge.rules.statements import Fuse, of_kind


class SlotMover:
    """Takes per-parameter tensors from the source optimizer's names to the destination optimizer's.

    Those are the model's names, but for two things on the torch side: a tied parameter may go by its alias, and the
    optimizer may hold as one what the model has in parts. `shapes` and `wanted` give each side's parameters.
    """

    def __init__(self, context: PlanContext, shapes: Mapping[str, Shape], wanted: Mapping[str, Shape | None]) -> None:
        self._context = context
        problems, source = context.builder.problems, context.source
        fuser = Matcher([fuse._rule() for fuse in of_kind(context.rules, Fuse)], context.from_torch, separator=".")
        names, torch_names = list(shapes), shapes if context.from_torch else wanted
        aliases = {alias: name for alias, name in context.ties.items() if alias in torch_names}
        self._renames = aliases if context.from_torch else {name: alias for alias, name in aliases.items()}
        known = {name: shape for name, shape in wanted.items() if shape is not None}

        fusing: list[BoundRule] = []
        if context.from_torch:
            shapes = {self._renames.get(name, name): shape for name, shape in shapes.items()}
            fused = {name: shape for name, shape in shapes.items() if name not in source.model and fuser.takes(name)}
            fusing = fuser.bind(fused, template_shapes(source), context.sizes, problems)
            shapes = {name: shape for name, shape in shapes.items() if name not in fused}
            shapes |= {name: shape for move in fusing for name, shape in move.target_shapes.items()}
        unbound = {name: shape for name, shape in shapes.items() if name not in source.model}
        moves = [*context.model_rules, *context.matcher.bind(unbound, known, context.sizes, problems)]
        if not context.from_torch:
            parts = {name: shape for move in moves for name, shape in move.target_shapes.items() if name not in wanted}
            parts = {name: shape for name, shape in parts.items() if set(fuser.targets_of(name)) & wanted.keys()}
            fusing = fuser.bind(parts, known, context.sizes, problems)
        self._stages = [fusing, moves] if context.from_torch else [moves, fusing]
        self._moves = {name: move for move in moves for name in move.sources.values()}

        # The source's parameters behind each of the destination's.
        self.owners = {self._before(name): [name] for name in names}
        for stage, moves in enumerate(self._stages):
            passing = dict(self.owners) if self._passes(stage) else {}
            for move in moves:
                held = list(dict.fromkeys(n for name in move.sources.values() for n in self.owners.get(name, ())))
                for name in move.sources.values():
                    passing.pop(name, None)
                passing |= dict.fromkeys(move.targets.values(), held) if held else {}
            self.owners = passing
        self.owners = {self._after(name): names for name, names in self.owners.items()}

    def _passes(self, stage: int) -> bool:
        """Whether names that no move of a stage takes go through it unchanged, as with fusing."""
        return bool(stage) != self._context.from_torch

    def _before(self, name: str) -> str:
        return self._renames.get(name, name) if self._context.from_torch else name

    def _after(self, name: str) -> str:
        return name if self._context.from_torch else self._renames.get(name, name)

    def move_of(self, name: str) -> BoundRule | None:
        return self._moves.get(self._before(name))

    def moved(self, slot: str, tensors: Mapping[str, LazyTensor], scaling: Scaling | None) -> dict[str, MappedTensor]:
        current = {self._before(name): MappedTensor(tensor, [name], tensor.dtype) for name, tensor in tensors.items()}
        for stage, moves in enumerate(self._stages):
            taken = {name for move in moves for name in move.sources.values()}
            result = {name: moved for name, moved in current.items() if self._passes(stage) and name not in taken}
            inputs = {name: moved.tensor for name, moved in current.items()}
            if stage:  # of the parts that are fused, some may have been widened for a scale
                inputs = _in_one_dtype(moves, inputs)
            for name, moved in self._context.apply_rules(moves, inputs, scaling, slot):
                earlier = [current[source] for source in moved.sources]
                shown = next((step for step in (moved, *earlier) if step.status != Status.EXACT), moved)
                sources = list(dict.fromkeys(source for step in earlier for source in step.sources))
                result[name] = shown._replace(tensor=moved.tensor, sources=sources, dtype=earlier[0].dtype)
            current = result
        return {self._after(name): moved for name, moved in current.items()}


def _in_one_dtype(moves: list[BoundRule], tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    for move in moves:
        names = [name for name in move.sources.values() if name in tensors]
        if len({tensors[name].dtype for name in names}) > 1:
            tensors = tensors | {name: widened(tensors[name]) for name in names}
    return tensors
