"""Rewrites the lists that end docs/operators.md, from what `onnxfit operators` prints."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/operators.md"
MARKER = "<!-- The rest is written by `python3 tools/operators_page.py`, after `./dev build`. -->\n"


def operator_lists() -> str:
    binary = os.environ.get("ONNXFIT", str(ROOT / "build/bin/onnxfit"))
    domains = defaultdict(list)
    for operator in subprocess.check_output([binary, "operators"], text=True).split():
        domain, _, name = operator.rpartition(".")
        domains[domain or "ai.onnx"].append(name)
    return "".join(
        f"\n## `{domain}`: {len(names)} operators\n\n{textwrap.fill(', '.join(names), 120)}\n"
        for domain, names in sorted(domains.items())
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if the page is stale")
    check = parser.parse_args().check
    page = PAGE.read_text()
    current = page.partition(MARKER)[0] + MARKER + operator_lists()
    if not check:
        PAGE.write_text(current)
    elif page != current:
        sys.exit("docs/operators.md is stale. Run `python3 tools/operators_page.py`.")


if __name__ == "__main__":
    main()
