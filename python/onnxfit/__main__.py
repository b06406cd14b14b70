"""The `onnxfit` command. One ONNX file and arrays are the native program's work."""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

from onnxfit import _jobs, _messages, _native
from onnxfit._arguments import DESCRIPTIONS, parse
from onnxfit._commands import printed_plan
from onnxfit._messages import UserError, printable, tell
from onnxfit._options import options_of
from onnxfit._results import Evaluation
from onnxfit._shipment import names_folder
from onnxfit._tuning import describe_metrics, set_up
from onnxfit.prepare import prepare
from onnxfit.reading.folder import is_one_file

SUCCESS, FAILURE, USER_FAULT = 0, 1, 2
PROGRAM = Path(__file__).parent / "bin" / "onnxfit"


class Delegated(Exception):
    """The native program has run, and has said all there is to say. Its argument is the exit status."""


def delegate(*words: object) -> None:
    raise Delegated(subprocess.run([PROGRAM, *map(str, words)], check=False).returncode)


def show(line: str) -> None:
    if _native.rank() == 0:
        print(printable(line), flush=True)


def show_evaluation(result: Evaluation, as_json: bool) -> None:
    figures = (
        {"loss": result.loss} | ({} if result.accuracy is None else {"accuracy": result.accuracy}) | result.metrics
    )
    line = f"{describe_metrics(figures)} on {result.examples} examples"
    show(json.dumps(figures | {"examples": result.examples}) if as_json else line)


def typed(options: dict[str, Any]) -> dict[str, Any]:
    """A task chooses its options by the numbers among the user's. The engine explains one that is none."""
    table, kinds = options_of("train"), {"int": int, "float": float}
    for name, value in options.items():
        if name in table and (kind := kinds.get(table[name].annotation)):
            try:
                options[name] = kind(value)
            except ValueError:
                raise UserError(
                    f'{table[name].flag} must be a {"whole " * (kind is int)}number, not "{value}"'
                ) from None
    if len(options.get("labels", ())) == 1:
        options["labels"] = options["labels"][0]
    return options


def predict(model: str, inputs: list[str], as_json: bool, data: str | None = None, **options: Any) -> None:  # noqa: ANN401
    if bool(inputs) == bool(data):
        raise UserError("give either inputs or --data. See `onnxfit predict --help`.")
    with _jobs.answering(model, data, options) as task:
        width = len(task.query_columns)
        queries = inputs if width == 1 else [inputs[first : first + width] for first in range(0, len(inputs), width)]
        for answer in _jobs.answers(task, queries, data):
            show(json.dumps(answer) if as_json else task.show(answer).replace("\n", "\\n"))


def execute(command: str, options: dict[str, Any]) -> None:
    as_json = options.pop("json", False)
    if command == "prepare":
        prepared = prepare(**options, notice=tell)
        tell("Next, run:")
        show(prepared.command)
    elif command == "predict":
        predict(**options, as_json=as_json)
    elif command == "eval":
        show_evaluation(_jobs.evaluate(**options), as_json)
    elif command == "plan":
        model, data, _ = (options.pop(name, None) for name in ("model", "data", "out"))
        with _jobs.job_for("train", model, data, options) as job:
            job.options.notice = tell
            setup = set_up(job, data)
            for line in printed_plan(job.model.path, setup.data, setup.options, as_json=as_json).splitlines():
                show(line)
    elif command == "merge":
        _jobs.merge(**options)
        tell(f"Wrote {options['out']}")
    else:
        trained = _jobs.train(**options, progress=_native.rank() == 0)
        for name in ("adapter_out", "out") if _native.rank() == 0 else ():
            if name in options:
                tell(f"Wrote {options[name]}")
        for line in trained.profile.splitlines():
            show(line)
        for name, value in trained.after.items():
            show(f"{name} {trained.before[name]:.4f} before, {value:.4f} after")
        if trained.evaluation and not trained.after:
            show_evaluation(trained.evaluation, as_json=False)


def is_native(command: str, options: dict[str, Any]) -> bool:
    if command == "merge":
        return is_one_file(options["model"]) and not names_folder(options["out"])
    needs_package = command in ("prepare", "predict") or options.get("keep_best") is False
    return not needs_package and _jobs.is_for_engine(options["model"], options["data"], options.get("out"), options)


def dispatch(words: list[str]) -> bool:
    """Returns False, having done nothing, if this is for the native program as it stands."""
    if len(words) > 1 and words[0] in ("inspect", "run") and not is_one_file(words[1]):
        with _jobs.one_file(words[1]) as path:
            delegate(words[0], path, *words[2:])
    if not words or words[0] not in DESCRIPTIONS:
        return False
    options = parse(words[0], words[1:])
    if is_native(words[0], options):
        return False
    execute(words[0], typed(options))
    return True


def run(words: list[str]) -> int | None:
    """The exit status, or None if this is for the native program."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", _messages.Warning)
            warnings.showwarning = lambda message, *rest: tell(str(message))
            return SUCCESS if dispatch(words) else None
    except Delegated as ended:
        return int(ended.args[0]) if ended.args[0] >= 0 else 128 - int(ended.args[0])
    except SystemExit as ended:  # After --help.
        return int(ended.code or SUCCESS)
    except (KeyboardInterrupt, BrokenPipeError) as error:
        return 128 + (signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGPIPE)
    except (OSError, RuntimeError, MemoryError) as error:
        if _native.rank() == 0:
            tell(f"error: {str(error) or 'out of memory'}")
        return USER_FAULT if isinstance(error, UserError) else FAILURE


def main() -> int:
    _native.spell_as_flags()
    # Transformers would load PyTorch if it is there, which takes seconds and is of no use to a tokenizer.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)
    status = run(sys.argv[1:])
    if status is not None:
        return status
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(PROGRAM, [str(PROGRAM), *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
