#!/usr/bin/env python3
"""Runs stages of the GPU kit. Each has a time limit and a log, and a failure does not stop the next.

It needs a Python with PyTorch for CUDA, torchvision, Transformers, ONNX, ONNX Runtime, safetensors, pytest and
pytest-xdist.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

KIT = Path(__file__).resolve().parent
KERNELS = [str(KIT / "build/bin/onnxfit_cuda_tests"), "--gtest_brief=1"]
PYTEST = [sys.executable, "-m", "pytest", "-n", str(min(len(os.sched_getaffinity(0)), 8))]
BENCH = [sys.executable, "bench/gpu.py"]


def sanitized(tool: str) -> list[str]:
    """Only our own kernels, since NVIDIA's give false alarms."""
    return ["compute-sanitizer", "--tool", tool, "--kernel-name", "regex=^kernel_", "--error-exitcode", "1", *KERNELS]


# Seconds and command, in the order of what is most worth knowing.
TESTS = {
    "load": (30, [*KERNELS, "--gtest_filter=*StochasticRounding*"]),
    "kernels": (90, KERNELS),
    "training": (180, [*PYTEST, "tests/cuda/test_training_on_cuda.py"]),
    "operators": (240, [*PYTEST, "--one-in", "8", "tests/operators"]),
}
STAGES = TESTS | {
    "bench": (400, [*BENCH, "--no-compile", "--profile"]),
    "dropout": (200, [*BENCH, "--no-compile", "--dropout", "bert-base", "gpt2"]),
    "compiled": (500, BENCH),
    **{tool: (120, sanitized(tool)) for tool in ("memcheck", "racecheck", "synccheck")},
}


def library_folders(stand_ins: bool) -> list[Path]:
    if stand_ins:
        return [KIT / "build/mock" / name for name in ("driver", "nvrtc", "cublas", "cudnn", "nccl")]
    found = importlib.util.find_spec("nvidia")
    return [
        folder for place in (found and found.submodule_search_locations) or [] for folder in Path(place).glob("*/lib")
    ]


def outcome_of(command: list[str], seconds: float, log: Path, environment: dict[str, str]) -> str:
    with log.open("w") as file:
        try:
            process = subprocess.Popen(
                command, cwd=KIT, env=environment, stdout=file, stderr=file, start_new_session=True
            )
        except FileNotFoundError:
            return f"FAILED: there is no {command[0]}"
        try:
            return "passed" if process.wait(seconds) == 0 else f"FAILED with status {process.returncode}"
        except subprocess.TimeoutExpired:
            return "FAILED: out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=[*STAGES, "tests", "all"], metavar="STAGE", help="%(choices)s")
    parser.add_argument("--logs", type=Path, default=KIT / "logs", help="the folder for the logs")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    parser.add_argument("--stand-ins", action="store_true", help="rehearse without a GPU, where the kit was made")
    options = parser.parse_args()
    if not (unpacked := KIT / "build/unpacked").exists():
        subprocess.run([sys.executable, "-m", "tarfile", "-e", KIT / "build.tar.xz", KIT], check=True)
        unpacked.touch()
    folders = [*map(str, library_folders(options.stand_ins)), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    environment = os.environ | {"LD_LIBRARY_PATH": ":".join(folders), "XDG_CACHE_HOME": str(KIT / "cache")}
    environment |= {"ONNXFIT": str(KIT / "build/bin/onnxfit"), "ONNXFIT_TEST_DEVICE": "cuda", "HF_HUB_OFFLINE": "1"}
    options.logs.mkdir(parents=True, exist_ok=True)
    failures = 0
    for name in (each for given in options.stages for each in {"tests": TESTS, "all": STAGES}.get(given, [given])):
        (seconds, command), start, log = STAGES[name], time.monotonic(), options.logs / f"{name}.log"
        outcome = outcome_of(command, seconds * options.patience, log, environment)
        failures += outcome != "passed"
        print(f"{name}: {outcome}, after {time.monotonic() - start:.0f} s. See {log}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
