"""The rule classes, under the module name that the first release's pickles have for them."""

from bridge.rules.rule_lists import Rules
from bridge.rules.statements import Fuse, Keep, Rule, Sections, Skip, Tie

__all__ = ["Fuse", "Keep", "Rule", "Rules", "Sections", "Skip", "Tie"]
