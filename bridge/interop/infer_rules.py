"""Rules from the two models themselves: modules are paired by name, and layouts come from their types."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from torch import nn

from bridge.core.box import Shape
from bridge.core.errors import BridgeError, InvalidType, Problems, warn
from bridge.core.ranks import Ranks
from bridge.core.tensor import AbstractTensor
from bridge.core.tree import is_instance
from bridge.interop import siblings
from bridge.interop.layer_pairs import LayerPairs
from bridge.pipeline.source import open_source
from bridge.planning.preview import preview_model
from bridge.planning.request import Request
from bridge.planning.sections import Framework, StateSections, detect_sections, template_shapes
from bridge.pytorch import names
from bridge.rules.binding import Matcher
from bridge.rules.patterns import INDEX, numbered
from bridge.rules.rule_lists import Rules, collect, of_kind, sections_of
from bridge.rules.statements import Keep, Rule, Sections, Skip, Statement, Tie
from bridge.types import RulesLike, Tree

_OUTCOME = "No rules were inferred."


def infer_rules(
    torch_module: nn.Module,
    flax_model: Tree,
    *,
    hints: Mapping[str, str] | None = None,
    rules: RulesLike = (),
    transpose_kernel: bool | None = None,
) -> Rules:
    """Work out the rules between a torch model and its Flax twin.

    Modules are paired by name, and layouts come from their types, never from shapes alone. The known types are Linear,
    Embedding, Conv and ConvTranspose, the norms, MultiheadAttention and Hugging Face's Conv1D. A bare parameter with
    the same name on both sides is copied as it is, tied weights get a `Tie`, and NNX's random state gets a `Keep`.
    Layers that repeat share one rule with a placeholder.

    No weights are read, and neither model is changed. Where a shape fits two layouts, and your rules give layers of
    the same type the unusual one, a warning says which was taken.

    Args:
        torch_module: The torch model. It may be on the meta device, or wrapped by FSDP, DDP or `torch.compile`.
        flax_model: An NNX module, which may be abstract, or Linen's variables.
        hints: Renames runs of segments in torch's module names, as in
            `{"self_attn": "attention", "h.{n}": "block_{n}"}`. A hint that drops its placeholder stacks those layers
            on axis 0, as `scan` has them.
        rules: Your own rules. They win, and nothing is inferred for the tensors that they cover.
        transpose_kernel: The setting of Linen's ConvTranspose layers, which their variables do not show. It is
            needed only where a layer has as many channels in as out.

    Returns:
        Your own rules, and then the inferred ones. They serve in both directions.

    Raises:
        BridgeError: With every tensor, of either model, that has no counterpart, no known layout, or a shape that does
            not fit. If `torch_module` is not a `torch.nn.Module`, the error is also a `TypeError`.

    Examples:
        >>> import bridge
        >>> from flax import nnx
        >>> from torch import nn
        >>> theirs = nn.ModuleDict({"proj": nn.Linear(2, 3, bias=False)})
        >>> ours = nnx.Dict(dense=nnx.Linear(2, 3, use_bias=False, rngs=nnx.Rngs(0)))
        >>> rules = bridge.infer_rules(theirs, ours, hints={"proj": "dense"})
        >>> [(rule.torch, rule.jax, rule.layout) for rule in rules]
        [('proj.weight', 'dense/kernel', 'o i -> i o')]
        >>> bridge.to_jax(theirs.state_dict(), like=ours, rules=rules).dense.kernel.shape
        (2, 3)
    """
    if not isinstance(torch_module, nn.Module):
        raise InvalidType(
            f"infer_rules takes layouts from the types of a torch.nn.Module, and got a {type(torch_module).__name__}."
        )
    readings, given = _readings(flax_model, collect(rules))
    errors = []
    for target in readings:
        pairs = LayerPairs(torch_module, flax_model, target, hints or {}, transpose_kernel)
        try:
            inferred, doubts = _Inference(torch_module, pairs, target, given).run()
        except BridgeError as error:
            errors.append(error)
            continue
        for doubt in doubts:
            warn(doubt)
        return inferred
    raise errors[0]


def _readings(flax_model: Tree, given: Rules) -> tuple[list[StateSections], Rules]:
    """The ways to read the Flax model, likeliest first, and the `given` rules with any Sections that a plan will need.

    A key such as "model" or "params" may be a section or the model's own first level.
    """
    tree = open_source(flax_model, Ranks(), "Flax model").tree
    try:
        readings = detect_sections(tree, Framework.JAX, given)
    except BridgeError:  # it has several such keys
        if sections_of(given).model:
            raise
        given = Rules([*given, Sections(model=("", ""))])
        readings = detect_sections(tree, Framework.JAX, given)
    if is_instance(flax_model, "flax.nnx", "Module"):  # which is most likely the model itself
        readings.sort(key=lambda reading: (reading.collections, len(reading.root)))
    return readings, given


class _Inference:
    """Infers the rules for one reading of the Flax model."""

    def __init__(self, module: nn.Module, pairs: LayerPairs, target: StateSections, given: Rules) -> None:
        self._pairs = pairs
        self._target = target
        self._given = given
        self._shapes, self._originals = names.tensors(module)
        self._source = _as_source(self._shapes)
        self._matcher = Matcher(of_kind(given, Rule), True, target.collections)
        self._aliases = {tie.torch for tie in of_kind(given, Tie)}
        self._skips_and_keeps = [statement for statement in given if isinstance(statement, Skip | Keep)]

    def run(self) -> tuple[Rules, list[str]]:
        """The given rules followed by the inferred ones, and warnings of what is doubtful about them."""
        inferred = self._statements()
        revised, doubts = siblings.weigh(self._weights(inferred))
        folded = _folded(inferred | revised, self._shapes, self._target.model)
        rules = Rules([*self._given, *folded, *self._random_state_keeps()])
        self._check(rules)
        return rules, doubts

    def _statements(self) -> dict[str, Statement]:
        """A statement for each of torch's tensors that the given rules do not cover."""
        statements: dict[str, Statement] = {}
        faults: dict[str, str] = {}
        for name, shape in self._shapes.items():
            if self._is_covered(name):
                continue
            try:
                statements[name] = self._pairs.statement_for(name, shape)
            except BridgeError as error:
                faults[name] = str(error)

        problems = Problems()
        for name, fault in faults.items():
            twin = self._twin(name, faults)
            if twin is None:
                problems.add(name, fault)
            else:
                statements[name] = Tie(name, to=twin)
        problems.raise_any(_OUTCOME)
        return statements

    def _is_covered(self, name: str) -> bool:
        if self._matcher.takes(name) or name in self._aliases:
            return True
        return self._source.covering(self._skips_and_keeps, [name]) is not None

    def _twin(self, name: str, unpaired: Collection[str]) -> str | None:
        """Another name of the same tensor, which does have a place in Flax."""
        for other in self._shapes:
            is_same = self._originals[other] == self._originals[name]
            if is_same and other not in unpaired and other not in self._aliases:
                return other
        return None

    def _weights(self, inferred: Mapping[str, Statement]) -> list[siblings.Weight]:
        """Each tensor that has a Rule, be it given or inferred."""
        weights = []
        for name, shape in self._shapes.items():
            is_given = name not in inferred
            rule = self._matcher.rule_for(name) if is_given else inferred[name]
            if isinstance(rule, Rule):
                is_open = not is_given and not self._pairs.has_stock_layer(rule)
                weights.append(siblings.Weight(name, shape, self._pairs.type_of(name), rule, is_given, is_open))
        return weights

    def _random_state_keeps(self) -> list[Keep]:
        keeps = []
        for path in self._pairs.random_state():
            if self._target.covering(self._skips_and_keeps, [path]) is None:
                keeps.append(Keep(jax=path, reason="random state"))
        return keeps

    def _check(self, rules: Rules) -> None:
        """Raise unless every shape fits, and every tensor of the Flax model has a source."""
        made, unfilled, problems = preview_model(self._source, self._target, Request(rules=rules))
        for name, shape in template_shapes(self._target).items():
            if name in unfilled:
                problems.add(name, "the torch model has nothing for it. Give a hint, a Rule or a Keep.")
            elif name in made and made[name] != shape:
                problems.add(name, f"Flax has {shape}, and torch's layer gives {made[name]}. Give a Rule for it.")
        problems.raise_any(_OUTCOME)


def _as_source(shapes: Mapping[str, Shape]) -> StateSections:
    """A state dict with these shapes, as the planner reads it."""
    tree = {name: AbstractTensor(shape, np.dtype(np.float32)) for name, shape in shapes.items()}
    return detect_sections(tree, Framework.TORCH, Rules())[0]


def _folded(
    statements: Mapping[str, Statement], torch_names: Collection[str], jax_names: Collection[str]
) -> list[Statement]:
    """One rule for a layer that repeats, where a placeholder matches exactly its copies on both sides."""
    families: dict[str, dict[str, Statement]] = {}  # by the repr of the general form, and then by their own
    for statement in statements.values():
        family = families.setdefault(repr(_generalised(statement)), {})
        family[repr(statement)] = statement

    folded: list[Statement] = []
    for family in families.values():
        members = list(family.values())
        general = _generalised(members[0])
        rules = [member for member in members if isinstance(member, Rule)]
        if len(rules) > 1 and isinstance(general, Rule) and _matches_no_more(general, rules, torch_names, jax_names):
            folded.append(general)
        else:
            folded += members
    return folded


def _generalised(statement: Statement) -> Statement:
    """A Rule with placeholders for its layers' numbers, if both its names have the same ones."""
    if isinstance(statement, Rule) and INDEX.findall(statement.torch) == INDEX.findall(statement.jax):
        return replace(statement, torch=numbered(statement.torch), jax=numbered(statement.jax))
    return statement


def _matches_no_more(
    general: Rule, members: list[Rule], torch_names: Collection[str], jax_names: Collection[str]
) -> bool:
    wide, exact = Matcher([general], True), Matcher(members, True)
    if not all(exact.takes(name) for name in torch_names if wide.takes(name)):
        return False
    return all(exact.gives(name) for name in jax_names if wide.gives(name))
