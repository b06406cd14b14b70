"""Checks that each folder of src/ includes only from itself and from the folders before it."""

from __future__ import annotations

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAYERS = [
    *("base", "options", "ir", "reference", "onnx", "autodiff", "passes", "layout", "parallel", "plan", "rows"),
    *("comm", "runtime", "backends", "data", "checkpoint", "report", "model", "train", "compile", "engine", "api"),
]


def main() -> int:
    faults = []
    for path in sorted(path for path in (ROOT / "src").rglob("*") if path.suffix in (".h", ".cc")):
        layer = path.relative_to(ROOT / "src").parts[0]
        if layer not in LAYERS:
            faults.append(f"{path}: give src/{layer} its place in {Path(__file__).name}")
            continue
        # The public headers include nothing of ours, so any folder may use them.
        allowed = [*LAYERS[: LAYERS.index(layer) + 1], "onnxfit"]
        included = re.findall(r'^#include "([^/"]+)/', path.read_text(), re.MULTILINE)
        faults += [f"{path}: {layer} must not include from {other}" for other in included if other not in allowed]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
