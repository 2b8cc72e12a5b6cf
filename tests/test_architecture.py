"""The guide for contributors names only files that exist."""

import re

from tests.support import ROOT


def test_every_file_in_the_guide_exists():
    names = re.findall(r"`([\w/-]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    missing = [name for name in names if not (ROOT / name).exists() and not (ROOT / "bridge" / name).exists()]
    assert len(names) > 50 and not missing
