"""Leaves in a folder all that checks and times the CUDA back end on a machine with PyTorch, and no network."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ["bin/onnxfit", "bin/onnxfit_cuda_tests"]
RUNTIMES = ("libc.", "libm.", "libstdc++.", "libgcc_s.")  # The other machine has them, at least as new.
MOST_BYTES = 40 << 20


def gather_build(build: Path) -> None:
    """Laid out like build/, where the tests look."""
    for part in ("lib/onnxfit", "mock"):
        shutil.copytree(ROOT / "build" / part, build / part, symlinks=True)
    (build / "bin").mkdir()
    (build / "lib/carried").mkdir()
    for name in PROGRAMS:
        subprocess.run(["strip", "-o", build / name, ROOT / "build" / name], check=True)
        for library in re.findall(r"=> (/\S+)", subprocess.check_output(["ldd", build / name], text=True)):
            if not Path(library).name.startswith(RUNTIMES):
                shutil.copy(library, build / "lib/carried")
        # Unlike LD_LIBRARY_PATH, this keeps them out of PyTorch's way.
        subprocess.run(["patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib/carried", build / name], check=True)


def main() -> None:
    kit = Path(sys.argv[1])
    if kit.exists() and any(kit.iterdir()):
        sys.exit(f"error: {kit} is not empty. Give a new folder.")
    unwanted = shutil.ignore_patterns("__pycache__", "*.cc", "*.h", "CMakeLists.txt", "test_python_on_cuda.py")
    for part in ("bench", "tests/cli", "tests/cuda", "tests/operators"):
        shutil.copytree(ROOT / part, kit / part, ignore=unwanted)
    for path in [*ROOT.glob("tests/*.py"), ROOT / "pyproject.toml"]:
        shutil.copy(path, kit / path.relative_to(ROOT))
    shutil.copy(Path(__file__).with_name("run.py"), kit / "run")
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(kit / "build.tar.xz", "w:xz", preset=1) as archive:
        gather_build(Path(scratch))
        archive.add(scratch, "build")
    size = sum(path.stat().st_size for path in kit.rglob("*"))
    if size > MOST_BYTES:
        sys.exit(f"error: the kit has {size / 2**20:.1f} MiB, and may have {MOST_BYTES >> 20}")
    print(f"{kit}: {size / 2**20:.1f} MiB. Start with `{kit}/run --help`.")


if __name__ == "__main__":
    main()
