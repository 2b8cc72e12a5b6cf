"""Makes the matcher for one reading of a source and a `like`: with the variant that fits, and its slices' bounds."""

from collections.abc import Sequence
from functools import partial

from bridge.core.errors import InvalidValue
from bridge.planning.sections import Framework, StateSections, template_shapes
from bridge.rules import counts
from bridge.rules.binding import Matcher
from bridge.rules.choices import best_variant
from bridge.rules.rule_lists import bounds_of
from bridge.rules.statements import Rule

_SAME_NAME = Rule("{path*}", "{path*}")


def matcher_for(
    rules: Sequence[Rule], source: StateSections, target: StateSections | None, separator: str, sizes: dict[str, int]
) -> Matcher:
    """The matcher from `source` to `target`. The sizes that it has to count are added to `sizes`.

    Raises:
        BridgeError: If a slice asks for a size that is not known, and that no rule counts.
    """
    from_torch = source.framework is Framework.TORCH
    jax_side = target if from_torch else source
    has_collections = jax_side.collections if jax_side else any(rule.collection for rule in rules)
    chosen = best_variant(rules, partial(_names_matched, jax_side)) or [_SAME_NAME]

    for size in bounds_of(chosen):
        if size in sizes:
            continue
        counters = counts.counting(chosen, size)
        if not counters:
            raise InvalidValue(
                f"A rule's slice ends at {size}, which cannot be read. Put it in a config.json beside the weights, "
                "write the number in its place, or have a rule count it: give it as the size of a placeholder."
            )
        matcher = Matcher(counters, from_torch, has_collections, separator, sizes)
        in_source = counts.count(matcher, size, template_shapes(source), sizes)
        in_target = counts.count(matcher.reversed(), size, template_shapes(target), sizes)
        sizes[size] = max(in_source, in_target)
    return Matcher(chosen, from_torch, has_collections, separator, sizes)


def _names_matched(jax_side: StateSections | None, rules: Sequence[Rule]) -> int:
    if jax_side is None:
        return 0
    return sum(map(Matcher(rules, forward=False).takes, jax_side.model))
