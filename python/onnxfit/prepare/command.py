"""The `onnxfit prepare` command."""

from __future__ import annotations

import argparse
import sys
from typing import NoReturn

from onnxfit._messages import printable

from .errors import UserError
from .files import prepare
from .options import LOSSES

SUCCESS, FAILURE, USER_FAULT = 0, 1, 2


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `onnxfit prepare --help`.")


def numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def make_parser() -> Parser:
    parser = Parser(
        prog="onnxfit prepare",
        usage="onnxfit prepare MODEL --data PATH --out FILE.npz [options]",
        description="Turn a table, plain text or a folder of images into the arrays that a model takes",
        epilog="Example:\n  onnxfit prepare model.onnx --data train.csv --holdout 0.1 --out train.npz",
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=28, width=120),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="The .onnx file that will be trained")
    add("--data", metavar="PATH", required=True, help="CSV, TSV, JSON Lines, Parquet, text, or a folder of images")
    add("--out", metavar="FILE", required=True, help="Where to write the .npz")
    add("--loss", metavar="NAME", help=f"{', '.join(LOSSES)} (what the labels suggest)")

    add = parser.add_argument_group("Held-out data").add_argument
    add("--holdout", metavar="X", type=float, help="Keep this share of the examples apart, such as 0.1 (0)")
    add("--eval-data", metavar="PATH", help="Or prepare this file in the same way")
    add("--eval-out", metavar="FILE", help="Where to write either (--out, ending in .eval.npz)")
    add("--seed", metavar="N", type=int, help="For choosing the held-out examples (0)")
    add("--like", metavar="FILE", help="Use the columns, class numbers and scaling of this prepared file")

    add = parser.add_argument_group("Tables").add_argument
    add("--labels", metavar="COLUMN", action="append", help="What to predict (guessed; repeatable)")
    add("--text", metavar="COLUMN", help="The text (guessed)")
    add("--text-pair", metavar="COLUMN", help="The second text of a pair (guessed from usual names)")
    add("--features", metavar="COLUMN", action="append", help="The numbers to feed, in order (all; repeatable)")
    add("--ignore", metavar="COLUMN", action="append", help="Leave this column out (repeatable)")
    add("--standardize", action="store_true", help="Scale each feature to mean 0 and deviation 1")
    add("--no-header", action="store_true", help="The first row is an example, and the columns are 1, 2, 3...")
    add("--decimal", metavar="MARK", help="point or comma (what the numbers show)")
    add("--encoding", metavar="NAME", help="Such as cp1252 (UTF-8 or UTF-16)")

    add = parser.add_argument_group("Text").add_argument
    add("--tokenizer", metavar="FILE", help="(tokenizer.json beside the model, or one folder up)")
    add("--max-length", metavar="N", type=int, help="Tokens in an example (up to 512; 256 for plain text)")

    add = parser.add_argument_group("Images").add_argument
    add("--preprocessor", metavar="FILE", help="(preprocessor_config.json beside the model, or one folder up)")
    add("--image-size", metavar="N", type=int, help="Pixels on each side (the model's, or the preprocessor's)")
    add("--image-mean", metavar="R,G,B", type=numbers, help="Subtracted from pixels of 0 to 1 (the preprocessor's)")
    add("--image-std", metavar="R,G,B", type=numbers, help="What they are then divided by (the preprocessor's)")
    return parser


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


def main(argv: list[str]) -> int:
    """Takes the arguments after `onnxfit prepare`, and returns the exit status."""
    try:
        prepared = prepare(**vars(make_parser().parse_args(argv)), notice=tell)
    except SystemExit:  # After --help.
        return SUCCESS
    except (UserError, OSError, RuntimeError, MemoryError) as error:
        tell(f"error: {str(error) or 'out of memory'}")
        return USER_FAULT if isinstance(error, UserError) else FAILURE
    tell("Next, run:")
    print(printable(prepared.command))
    return SUCCESS
