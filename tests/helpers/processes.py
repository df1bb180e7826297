"""What a test needs to start Python as a user of this checkout would."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment_with(**variables):
    search = [
        *(str(ROOT / part) for part in ("", "tests", "tests/helpers", "benchmarks")),
        *sys.path,
    ]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search), **variables}
