"""The command line of the commands that read folders and raw data."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

from onnxfit._messages import UserError
from onnxfit._options import options_of
from onnxfit.tasks import all_tasks
from onnxfit.tasks._runner import ANSWERING

# The table of options that each has.
TABLES = {"train": "train", "plan": "train", "eval": "eval", "predict": "run", "merge": "merge"}
DESCRIPTIONS = {
    "prepare": "Turn a table, text, images or sound into the arrays that a model takes",
    "train": "Fine-tune a model and write the result",
    "plan": "Show the memory, collectives and layouts of `train` with the same options",
    "eval": "Measure a model's loss, its accuracy and its task's metrics",
    "predict": "Give labels, spans, scores, vectors or generated text",
    "merge": "Write a model with a LoRA adapter merged into it",
}
EXAMPLES = {
    "prepare": "model.onnx --data train.csv --holdout 0.1 --out train.npz",
    "train": "hf://Xenova/all-MiniLM-L6-v2 --data train.csv --out intents/",
    "plan": "model.onnx --data train.npz --loss next-token --replicas 64 --shard weights",
    "eval": "intents/ --data test.csv",
    "predict": 'intents/ "Where is my card?"',
    "merge": "model/ --adapter adapter/ --out tuned/",
}
RAW_HELP = {
    "data": "CSV, TSV, JSON, Parquet, xlsx, CoNLL, text, or a folder of images or sound; or .npz or .safetensors",
    "out": "A folder such as tuned/, laid out like the model's; or one .onnx file",
    "labels": "The column to predict (guessed; repeatable), or the array of targets (labels)",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def sides(text: str) -> list[int]:
    return [int(number) for number in text.replace("x", ",").split(",")]


def add_engine_options(parser: Parser, command: str) -> None:
    """The engine reads their values."""
    groups: dict[str, Any] = {}
    for name, option in options_of(TABLES[command]).items():
        if command == "predict" and name not in (*ANSWERING, "data"):
            continue
        if option.heading not in groups:
            groups[option.heading] = parser.add_argument_group(option.heading)
        how: dict[str, Any] = {"action": "store_true"}
        if option.placeholder:
            how = {
                "metavar": option.placeholder,
                "action": "append" if option.is_repeatable or name == "labels" else "store",
            }
        is_required = option.is_required and command != "predict"
        groups[option.heading].add_argument(
            option.flag, help=RAW_HELP.get(name, option.help).replace("%", "%%"), required=is_required, **how
        )
        if name == "keep_best":
            groups[option.heading].add_argument(
                "--keep-last", dest=name, action="store_false", help="Write the last weights, whatever the task"
            )


def add_preparing(parser: Parser) -> None:
    add = parser.add_argument
    add("--data", metavar="PATH", required=True, help=RAW_HELP["data"].split(";")[0])
    add("--out", metavar="FILE", required=True, help="Where to write the .npz")
    add("--loss", metavar="NAME", help="One of the task's (what the labels suggest)")
    add("--labels", metavar="COLUMN", action="append", help="What to predict (guessed; repeatable)")
    add("--eval-data", metavar="PATH", help="Held-out data, to prepare in the same way")
    add("--eval-out", metavar="FILE", help="Where to write held-out data (--out, ending in .eval.npz)")
    add("--seed", metavar="N", type=int, help="For choosing the held-out examples (0)")


def add_data_options(parser: Parser, command: str) -> None:
    add = parser.add_argument_group("Raw data").add_argument
    add(
        "--task",
        metavar="NAME",
        help=f"{', '.join(all_tasks())} (the one that fits). It chooses the options that you leave out",
    )
    if command in ("prepare", "train", "plan"):
        usual = "0" if command == "prepare" else "a tenth, of enough data"
        add("--holdout", metavar="X", type=float, help=f"Keep this share of the examples apart, such as 0.1 ({usual})")
        add("--like", metavar="FILE", help="Use the columns, class numbers and scaling of this prepared file")
        add(
            "--standardize",
            action=argparse.BooleanOptionalAction,
            help="Have the model scale each feature to mean 0 and deviation 1 "
            + ("(no)" if command == "prepare" else "(unless it has learned them as they are)"),
        )
    add("--text", metavar="COLUMN", help="The text (guessed)")
    add("--text-pair", metavar="COLUMN", help="The second text of a pair (guessed from usual names)")
    add("--features", metavar="COLUMN", action="append", help="The columns to feed, in order (all; repeatable)")
    add("--ignore", metavar="COLUMN", action="append", help="Leave this column out (repeatable)")
    add("--no-header", action="store_true", help="The first row is an example, and the columns are 1, 2, 3...")
    add("--sheet", metavar="NAME", help="Of a workbook (its only one)")
    add("--decimal", metavar="MARK", help="point or comma (what the numbers show)")
    add("--encoding", metavar="NAME", help="Such as cp1252 (UTF-8 or UTF-16)")
    add("--na-is-class", action="store_true", help="Labels such as NA, None and -1 are classes, and not missing")

    add = parser.add_argument_group("Text").add_argument
    add("--tokenizer", metavar="FILE", help="(tokenizer.json beside the model, or one folder up)")
    add("--max-length", metavar="N", type=int, help="Tokens in an example (the task's, or the model's if that is less)")
    add("--system", metavar="TEXT", help="The system prompt of conversations that have none")
    if command == "predict":
        add("--max-new-tokens", metavar="N", type=int, help="The most that the model may write (128)")

    add = parser.add_argument_group("Images").add_argument
    add("--preprocessor", metavar="FILE", help="(preprocessor_config.json beside the model, or one folder up)")
    add("--image-size", metavar="N|H,W", type=sides, help="In pixels (the model's, or the preprocessor's)")
    add("--image-scale", metavar="X", type=float, help="Multiplies pixels of 0 to 255 first (1/255)")
    add("--image-mean", metavar="R,G,B", type=numbers, help="Subtracted from pixels of 0 to 1 (the preprocessor's)")
    add("--image-std", metavar="R,G,B", type=numbers, help="What they are then divided by (the preprocessor's)")
    add("--bgr", action="store_true", help="The model takes blue first and red last")
    if command in ("train", "plan"):
        add("--augment", metavar="KINDS", help="Some of crop,flip,colour; or none (the task's)")
    if command == "predict":
        add("--mask-out", metavar="DIR", help="Write each image's mask there, as PNG")

    add = parser.add_argument_group("Sound and transcription").add_argument
    add("--sample-rate", metavar="HZ", type=int, help="What the model takes (the preprocessor's)")
    add("--max-seconds", metavar="X", type=float, help="Cut each recording to this length")
    add("--language", metavar="CODE", help="Such as en, for Whisper (the one that it hears)")
    add("--alphabet", metavar="FILE", help="The symbols of a CTC model, or new for the data's own (the model's)")


def parse(command: str, words: list[str]) -> dict[str, Any]:
    """Only the options that are given."""
    parser = Parser(
        prog=f"onnxfit {command}",
        usage=f"onnxfit {command} MODEL {'INPUT... ' * (command == 'predict')}[options]",
        description=DESCRIPTIONS[command],
        epilog=f"Example:\n  onnxfit {command} {EXAMPLES[command]}",
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=28, width=120),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument(
        "model", metavar="MODEL", help="An .onnx file, a model's folder or hf://OWNER/NAME[/FILE]. It is never modified"
    )
    if command == "predict":
        parser.add_argument(
            "inputs",
            metavar="INPUT",
            nargs="*",
            default=[],
            help="A text, a file's path, or a row's values. A pair takes two",
        )
    if command in ("plan", "eval", "predict"):
        parser.add_argument("--json", action="store_true", help="Print JSON")
    add_preparing(parser) if command == "prepare" else add_engine_options(parser, command)
    if command != "merge":
        add_data_options(parser, command)
    return vars(parser.parse_intermixed_args(words))
