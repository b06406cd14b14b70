"""Adds to a wheel the licences of the libraries that it carries, as Debian's packages have them."""

from __future__ import annotations

import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

COMPILED_IN = ["libprotozero-dev", "libcli11-dev", "nlohmann-json3-dev"]


def package_of(library: Path) -> str:
    original = re.sub(r"-[0-9a-f]{8}(?=\.so)", "", library.name)  # auditwheel adds a hash to each name.
    return subprocess.check_output(["dpkg-query", "--search", f"*/{original}"], text=True).partition(":")[0]


def add_licences(wheel: Path, out: Path) -> None:
    with tempfile.TemporaryDirectory() as work:
        subprocess.run([sys.executable, "-m", "wheel", "unpack", "--dest", work, wheel], check=True)
        (tree,) = Path(work).iterdir()
        folder = next(tree.glob("*.dist-info")) / "licenses/carried"
        folder.mkdir(parents=True)
        for package in {*map(package_of, tree.glob("*.libs/*")), *COMPILED_IN}:
            shutil.copy(f"/usr/share/doc/{package}/copyright", folder / package)
        # Debian's files refer to these instead of repeating them.
        shutil.copytree("/usr/share/common-licenses", folder / "common-licenses")
        nanobind = next(file for file in importlib.metadata.files("nanobind") or [] if file.name == "LICENSE")
        (folder / "nanobind").write_text(nanobind.read_text())
        out.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "wheel", "pack", "--dest-dir", out, tree], check=True)


if __name__ == "__main__":
    add_licences(Path(sys.argv[1]), Path(sys.argv[2]))
