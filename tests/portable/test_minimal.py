"""The C library of a minimal build, which `./dev test portable minimal` installs first."""

import re
import subprocess

from test_plugins import ROOT, assert_learns_in_c

LIBRARY = ROOT / "build/portable/minimal/installed/lib/libonnxfit_c.so"


def test_it_is_small_and_needs_only_the_runtimes():
    assert LIBRARY.stat().st_size < 6e6
    needed = re.findall(r"NEEDED +(?:lib)?([a-z+_]+)", subprocess.check_output(["objdump", "-p", LIBRARY], text=True))
    assert "c" in needed and set(needed) <= {"c", "m", "stdc++", "gcc_s", "ld"}


def test_it_learns(tmp_path):
    assert_learns_in_c(tmp_path, LIBRARY)
