"""Runs clang-tidy on the given sources, or else all. Skips those that passed before and have not changed."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "onnxfit/tidy"


def compiler_of(entry: dict[str, str]) -> list[str]:
    """The compiler and its flags, less the precompiled header: clang cannot read it, and it hides missing includes."""
    command = shlex.split(re.sub(r"-include \S*cmake_pch\S*", "", entry["command"]))
    return command[: command.index("-o")]


def files_of(entry: dict[str, str]) -> list[dict[str, str]]:
    """Each file of a unity source is checked alone, so that it cannot lean on its neighbours' includes."""
    if "/Unity/" not in entry["file"]:
        return [entry]
    return [entry | {"file": name} for name in re.findall(r'#include "(.*)"', Path(entry["file"]).read_text())]


def fingerprint(entry: dict[str, str]) -> str:
    """A hash of the checks, the flags, and the source with all that it includes, wherever the checkout lies."""
    command = [*compiler_of(entry), "-E", "-C", entry["file"]]
    text = subprocess.run(command, cwd=entry["directory"], capture_output=True, check=True).stdout
    flags = " ".join(flag for flag in command if flag != "-Werror")
    everything = (ROOT / ".clang-tidy").read_bytes() + flags.encode() + text
    return hashlib.sha256(everything.replace(bytes(ROOT), b"")).hexdigest()


def passes(entry: dict[str, str]) -> bool:
    stamp = PASSED / fingerprint(entry)
    if stamp.exists():
        return True
    command = ["clang-tidy-14", "--quiet", entry["file"], "--", *compiler_of(entry)[1:], "-Wno-error"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main() -> int:
    PASSED.mkdir(parents=True, exist_ok=True)
    entries = json.loads((ROOT / "build/compile_commands.json").read_text())
    entries = [each for entry in entries for each in files_of(entry)]
    entries = [entry for entry in entries if "cmake_pch" not in entry["file"] and "/nanobind/" not in entry["file"]]
    if chosen := {str(Path(name).resolve()) for name in sys.argv[1:]}:
        entries = [entry for entry in entries if entry["file"] in chosen]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, entries))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
