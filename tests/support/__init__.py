import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
LONG = bool(os.environ.get("STATEBRIDGE_LONG"))
