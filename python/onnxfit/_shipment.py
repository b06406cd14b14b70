"""The folder that a tuned model ships in. It is laid out like the source's, and appears whole or not at all."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxfit import _native
from onnxfit._options import StrPath, encode
from onnxfit.reading.archive import copy_permissions
from onnxfit.reading.errors import UserError, quoted
from onnxfit.reading.folder import MANIFEST, SENTENCE_TRANSFORMERS, read_json
from onnxfit.reading.model import Model

VERSION = 1


def names_folder(out: StrPath | None) -> bool:
    return out is not None and (os.fspath(out).endswith("/") or os.path.isdir(out))


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


class Shipment:
    """Everything is written to OUT.partial first, where an interrupted run also keeps what `--resume` needs."""

    def __init__(self, out: StrPath, model: Model) -> None:
        self.model, self.source = model, model.folder
        self.shown, self.out = os.fspath(out), Path(out).resolve()
        self.partial = self.out.with_name(f"{self.out.name}.partial")
        self.has_several_files = bool(self.source.files[1:])

    def place_of(self, file: Path) -> Path:
        return self.partial / os.path.relpath(file, self.source.root)

    @property
    def tuned(self) -> Path:
        """Where the graph that trains is to be written."""
        return self.partial / "tuned.onnx.partial" if self.has_several_files else self.place_of(self.source.main)

    def inside(self, path: StrPath) -> str:
        """Where a further output must go for now, if it is to end up in the folder."""
        place = Path(path).resolve()
        if not place.is_relative_to(self.out):
            return os.fspath(path)
        return str(self.partial / place.relative_to(self.out)) + "/" * os.fspath(path).endswith("/")

    def check_replaceable(self) -> None:
        if not self.out.exists():
            return
        if not self.out.is_dir():
            raise UserError(f"{self.shown} is a file. Choose another folder.")
        manifest = read_json(self.out / MANIFEST) if (self.out / MANIFEST).is_file() else {}
        if others := sorted(set(files_in(self.out)) - set(manifest.get("files", []))):
            raise UserError(
                f"{self.shown} has files that onnxfit did not write there: {quoted(others)}. "
                "Move them, or choose another folder."
            )

    def begin(self) -> None:
        """Rejects all that would keep the folder from being written."""
        if self.source.main.parent.resolve().is_relative_to(self.out):
            raise UserError(f"writing {self.shown} would overwrite {self.source.main}. Choose another folder.")
        self.check_replaceable()
        if self.partial.exists() and not (self.partial / MANIFEST).is_file():
            raise UserError(f"{self.partial} is in the way. Move it, or choose another folder.")
        for file in self.source.files if self.has_several_files else []:
            _native.transfer_weights(encode(file), encode(self.model.path), encode(self.model.path), b"")
        try:
            self.tuned.parent.mkdir(parents=True, exist_ok=True)
            write_json(self.partial / MANIFEST, {"version": VERSION})
            if self.out.exists():
                copy_permissions(self.out, self.partial)
        except OSError as error:
            raise UserError(
                f"cannot write {self.partial}: {error.strerror}. Choose a place that you may write to."
            ) from error

    def abandon(self) -> None:
        """Leaves the folder only if it has something that was trained, or a log."""
        with suppress(OSError):
            if files_in(self.partial) == [MANIFEST]:
                shutil.rmtree(self.partial)

    def finish(self, configure: Callable[[dict[str, Any]], None] | None, tokenizer: Path | None = None) -> None:
        """`configure` is given if the model has a new head. It is then no longer one of sentence-transformers'."""
        if self.has_several_files:
            for file in self.source.files:
                self.place_of(file).parent.mkdir(exist_ok=True)
                _native.transfer_weights(*map(encode, (file, self.model.path, self.tuned, self.place_of(file))))
            for path in self.partial.glob(f"{self.tuned.name}*"):
                path.unlink()
        stale = self.source.companions(SENTENCE_TRANSFORMERS) if configure else []
        for file in set(self.source.companions()) - set(stale):
            self.place_of(file).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, self.place_of(file))
        if tokenizer and tokenizer not in self.source.companions():
            shutil.copyfile(tokenizer, self.partial / "tokenizer.json")
            if (settings := tokenizer.with_name("tokenizer_config.json")).is_file():
                shutil.copyfile(settings, self.partial / settings.name)
        for path in map(self.place_of, self.source.companions(("config.json",))) if configure else ():
            configure(config := read_json(path))  # type: ignore[misc]
            write_json(path, config)
        main = os.path.relpath(self.source.main, self.source.root)
        write_json(self.partial / MANIFEST, {"version": VERSION, "model": main, "files": files_in(self.partial)})
        self.move_into_place()

    def move_into_place(self) -> None:
        try:
            self.check_replaceable()
        except UserError as error:
            raise UserError(f"{error} The tuned model is in {self.partial}.") from error
        earlier = self.out.with_name(f"{self.out.name}.{os.getpid()}.replaced")
        if self.out.exists():
            self.out.rename(earlier)
        self.partial.rename(self.out)
        shutil.rmtree(earlier, ignore_errors=True)
