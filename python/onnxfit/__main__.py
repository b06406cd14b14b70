"""The `onnxfit` command. All but `prepare` is the native program's work."""

import importlib
import os
import signal
import sys
from pathlib import Path


def main() -> int:
    if sys.argv[1:2] == ["prepare"]:
        status: int = importlib.import_module("onnxfit.prepare").main(sys.argv[2:])
        return status
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = Path(__file__).parent / "bin" / "onnxfit"
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
