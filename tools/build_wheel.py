"""Makes a wheel of what build/ has, with the libraries that it needs and their licences. `./dev wheel` runs this."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# MPI must be the one that the machine's launcher belongs to, and NVIDIA's libraries are the extra `cuda`.
NOT_CARRIED = ["mpi", "mpich", "cuda", "nvrtc", "cublasLt", "cudnn", "nccl"]
COMPILED_IN = ["libprotozero-dev", "libcli11-dev", "nlohmann-json3-dev"]


def package_of(library: Path) -> str:
    original = re.sub(r"-[0-9a-f]{8}(?=\.so)", "", library.name)  # auditwheel adds a hash to each name.
    return subprocess.check_output(["dpkg-query", "--search", f"*/{original}"], text=True).partition(":")[0]


def module(name: str, *arguments: object) -> None:
    subprocess.run([sys.executable, "-m", name, *map(str, arguments)], check=True)


def add_native_parts(tree: Path) -> None:
    package = tree / "onnxfit"
    subprocess.run(
        ["cmake", "--install", ROOT / "build", "--component=runtime", "--strip", "--prefix", package], check=True
    )
    shutil.copy(ROOT / "build/python/stable/_native.abi3.so", package)
    (about,) = tree.glob("*.dist-info")
    text = re.sub("Tag: .*", f"Tag: cp310-abi3-linux_{platform.machine()}", (about / "WHEEL").read_text())
    (about / "WHEEL").write_text(text.replace("Root-Is-Purelib: true", "Root-Is-Purelib: false"))
    # The part of nanobind that depends on the version of Python.
    text = (about / "METADATA").read_text()
    (about / "METADATA").write_text(
        text.replace("Requires-Dist:", "Requires-Dist: nanobind-backend>=1.0\nRequires-Dist:", 1)
    )


def add_licences(tree: Path) -> None:
    folder = next(tree.glob("*.dist-info")) / "licenses/carried"
    folder.mkdir(parents=True)
    for package in {*map(package_of, tree.glob("*.libs/*")), *COMPILED_IN}:
        shutil.copy(f"/usr/share/doc/{package}/copyright", folder / package)
    # Debian's files refer to these instead of repeating them.
    shutil.copytree("/usr/share/common-licenses", folder / "common-licenses")
    nanobind = next(file for file in importlib.metadata.files("nanobind") or [] if file.name == "LICENSE")
    (folder / "nanobind").write_text(nanobind.read_text())


def repack(source: Path, edit: Callable[[Path], None], target: Path) -> None:
    """From the wheel in one folder to a wheel in another."""
    module("wheel", "unpack", "--dest", source / "tree", *source.glob("*.whl"))
    (tree,) = (source / "tree").iterdir()
    edit(tree)
    target.mkdir(parents=True, exist_ok=True)
    module("wheel", "pack", "--dest-dir", target, tree)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        pure, plain, repaired = (Path(name, stage) for stage in ("pure", "plain", "repaired"))
        module("pip", "wheel", "-q", "--no-deps", "--config-settings=wheel.cmake=false", "-w", pure, ROOT)
        repack(pure, add_native_parts, plain)
        excluded = [f"--exclude=lib{library}.so*" for library in NOT_CARRIED]
        module("auditwheel", "repair", *excluded, "-w", repaired, *plain.glob("*.whl"))
        repack(repaired, add_licences, Path(sys.argv[1]))


if __name__ == "__main__":
    main()
