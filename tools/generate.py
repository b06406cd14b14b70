"""Writes the files that follow from the table of options. With --check, it only says which are out of date."""

from __future__ import annotations

import itertools
import sys
from pathlib import Path

from onnxfit._options import Option, options_of

ROOT = Path(__file__).resolve().parents[1]
ARGUMENTS = {"data", "eval_data", "out"}  # Python takes these as arguments of their own.

KEYWORDS_START = '''"""The options' types, for editors and type checkers. `./dev generate` writes this file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

from onnxfit._options import StrPath
'''

FLAGS_START = """# Flags

<!-- `./dev generate` writes this page from include/onnxfit/option_table.h. -->

Defaults are in parentheses. In [Python](python.md) and [C++](cpp.md), `--batch-size` is `batch_size`.
[commands.md](commands.md) explains how the flags work together.

## train and plan

The last column says what happens if a run that [resumes](checkpoints.md) gives the flag another value.

| On resuming | Meaning |
|---|---|
| free | Nothing. The flag only says how far the run goes, or what it writes |
| rounding | Nothing. The result changes only by rounding |
| new value | The new value holds, with a warning |
| new metric | The same, and earlier evaluations no longer count |
| saved value | The checkpoint's value holds, with a warning |
| contents | The file's contents are compared, and a change gets a warning |
| weights | The run is refused if other tensors would train, or the model's files differ |
| refused | The run is refused |
"""


def keywords() -> str:
    run, evaluate, inspect, train = map(options_of, ("run", "eval", "inspect", "train"))
    common = {name: option for name, option in run.items() if name in evaluate}
    text = KEYWORDS_START
    for name, bases, options, inherited in (
        ("CommonOptions", "TypedDict", common, {}),
        ("RunOptions", "CommonOptions", run, common),
        ("EvalOptions", "CommonOptions", evaluate, common),
        ("WeightOptions", "TypedDict", inspect, {}),
        ("TrainOptions", "EvalOptions, WeightOptions", train, evaluate | inspect),
    ):
        text += f"\n\nclass {name}({bases}, total=False):\n"
        own = [key for key in options if key not in inherited.keys() | ARGUMENTS]
        text += "".join(f"    {key}: {options[key].annotation} | None\n" for key in own)
    return text


def spelling(option: Option) -> str:
    return f"`{option.flag} {option.placeholder}`" if option.placeholder else f"`{option.flag}`"


def flags() -> str:
    train = options_of("train")
    text = FLAGS_START
    for heading, options in itertools.groupby(train.values(), lambda option: option.heading):
        text += f"\n### {heading}\n\n| Flag | Meaning | On resuming |\n|---|---|---|\n"
        text += "".join(f"| {spelling(option)} | {option.help} | {option.on_resume} |\n" for option in options)
    for command in ("eval", "run", "inspect", "merge"):
        given = options_of(command)
        shared = [f"`{option.flag}`" for name, option in given.items() if option == train.get(name)]
        own = [option for name, option in given.items() if option != train.get(name)]
        text += f"\n## {command}\n"
        if shared:
            text += f"\nAs for `train`: {', '.join(shared)}.\n"
        if own:
            text += "\n| Flag | Meaning |\n|---|---|\n" + "".join(f"| {spelling(x)} | {x.help} |\n" for x in own)
    return text


def main() -> int:
    stale = False
    for name, text in {"python/onnxfit/_keywords.py": keywords(), "docs/flags.md": flags()}.items():
        if "--check" not in sys.argv:
            (ROOT / name).write_text(text)
        elif (ROOT / name).read_text() != text:
            print(f"{name} is out of date. Run ./dev generate.", file=sys.stderr)
            stale = True
    return int(stale)


if __name__ == "__main__":
    sys.exit(main())
