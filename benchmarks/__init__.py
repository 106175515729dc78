"""Run each from the repository's root, as `python -m benchmarks.<name>`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "examples"))  # They use the example's GPT.
