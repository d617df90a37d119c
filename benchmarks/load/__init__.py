"""Simulated agents and frameworks, and the loads that they put on a real master. Begin with `cluster`.

`workloads` has the loads of versus.py, and `limits` those of limits.py.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))  # Daemons are started by the tests' harness.
