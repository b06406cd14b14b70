"""Memory stays flat over 20,000 steps of far more shapes than any cache holds."""

import json
import subprocess
import sys
from pathlib import Path


def test_memory_stays_flat():
    soak = Path(__file__).resolve().parents[2] / "bench/soak.py"
    resident = [
        period["resident_bytes"] for period in json.loads(subprocess.check_output([sys.executable, soak, "--json"]))
    ]
    # The caches fill in the first fifth. After that, only the list of reports that `fit` returns may grow.
    assert max(resident) - resident[1] < 8e6, resident
