"""Where a model's files are: from MODEL, which is an .onnx file, a folder or hf://OWNER/NAME[/FILE]."""

from __future__ import annotations

import glob
import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxfit import _native
from onnxfit._options import encode

from .errors import UserError, import_extra, quoted
from .options import AnyPath

HUB = "hf://"
MANIFEST = "onnxfit.json"
# Optimum's names for the files of one model. The first decoder that a folder has is the one that trains.
ENCODER = "encoder_model"
DECODERS = ("decoder_model", "decoder_model_merged", "decoder_with_past_model")
MEMBER = re.compile(rf"({'|'.join([ENCODER, *reversed(DECODERS)])})(.*)\.onnx")
SENTENCE_TRANSFORMERS = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "?_*/config.json",
)
# What loaders read. A model may lie among a user's other files, so nothing else is ever copied.
COMPANIONS = (
    *(
        "config.json",
        "generation_config.json",
        "genai_config.json",
        "preprocessor_config.json",
        "processor_config.json",
    ),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *(
        "vocab.txt",
        "vocab.json",
        "tokens.txt",
        "merges.txt",
        "tokenizer.model",
        "spiece.model",
        "sentencepiece.bpe.model",
        "*.spm",
    ),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", "LICENSE*", "NOTICE*"),
    *SENTENCE_TRANSFORMERS,
)


def read_json(path: Path) -> Any:  # noqa: ANN401
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: cannot open it: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: this is not valid JSON ({error}). Download it again.") from error
    if not isinstance(content, list if path.name == "modules.json" else dict):
        raise UserError(f"{path}: this is JSON of another form than that file has. Download it again.")
    return content


@dataclass(frozen=True)
class Folder:
    root: Path
    main: Path  # The only ONNX file, or the decoder that trains.
    encoder: Path | None = None
    others: tuple[Path, ...] = ()  # Further decoders, which have the same weights.
    shown: str = ""  # As the user named it.

    @property
    def files(self) -> list[Path]:
        return [self.main, *filter(None, [self.encoder]), *self.others]

    def companion(self, name: str) -> Path | None:
        return next((place / name for place in (self.main.parent, self.root) if (place / name).is_file()), None)

    def settings(self, name: str) -> dict[str, Any]:
        path = self.companion(name)
        return read_json(path) if path else {}

    def companions(self, patterns: tuple[str, ...] = COMPANIONS) -> list[Path]:
        places = {self.main.parent, self.root}
        return sorted(
            path for place in places for pattern in patterns for path in place.glob(pattern) if path.is_file()
        )

    def as_one_file(self, scratch: Path) -> Path:
        if self.encoder is None:
            return self.main
        joined = scratch / f"{self.encoder.stem}+{self.main.name}"
        if not joined.exists():
            _native.join_files(encode(self.encoder), encode(self.main), encode(joined))
        return joined


def with_members(root: Path, file: Path) -> Folder:
    """A file, and those that Optimum wrote with it."""
    member = MEMBER.fullmatch(file.name)
    paths = [file.with_name(f"{name}{member[2]}.onnx") for name in (ENCODER, *DECODERS)] if member else [file]
    decoders = [path for path in paths[1:] if path.is_file()]
    if not decoders:
        return Folder(root, file)
    if paths[0].is_file():
        return Folder(root, decoders[0], paths[0], tuple(decoders[1:]))
    # By itself, a merged decoder can also generate with its cache.
    main = paths[2] if paths[2] in decoders else decoders[0]
    return Folder(root, main, None, tuple(path for path in decoders if path != main))


def in_folder(root: Path, shown: str) -> Folder:
    if (root / MANIFEST).is_file() and (file := root / str(read_json(root / MANIFEST).get("model"))).is_file():
        return with_members(root, file)
    files = sorted([*root.glob("*.onnx"), *root.glob("onnx/*.onnx")])
    for name in ("model", *DECODERS):
        if usual := [file for file in files if file.stem == name]:
            return with_members(root, usual[0])
    if len(files) == 1:
        return Folder(root, files[0])
    if not files:
        raise UserError(f"{shown} has no .onnx file. Export one, as with `optimum-cli export onnx`.")
    raise UserError(
        f"{shown} has several models, {quoted(file.relative_to(root) for file in files)}. Add one to the path."
    )


def download(name: str) -> Folder:
    parts = name.removeprefix(HUB).strip("/").split("/", 2)
    if len(parts) < 2 or ".." in name.split("/"):
        raise UserError(f"{name}: a model on the hub is {HUB}OWNER/NAME, or {HUB}OWNER/NAME/FILE")
    hub = import_extra("huggingface_hub", "text", f"{name}: downloading")

    def fetch(files: list[str]) -> Path:
        patterns = [*COMPANIONS, *(file + data for file in files for data in ("", ".data", "_data", "_data_*"))]
        try:
            return Path(hub.snapshot_download("/".join(parts[:2]), allow_patterns=patterns))
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            raise UserError(
                f"{name}: cannot download it ({reason}). Check the name, the network and your login."
            ) from error

    if len(parts) == 3:
        file = Path(parts[2])
        member = MEMBER.fullmatch(file.name)
        names = [f"{each}{member[2]}.onnx" for each in (ENCODER, *DECODERS)] if member else [file.name]
        root = fetch([glob.escape(str(file.with_name(each))) for each in names])
        if not (root / file).is_file():
            raise UserError(f"{name}: the hub has no such file")
        return with_members(root, root / file)
    # A repository has many variants of its model, so the usual names come first.
    for stems in (["model"], [ENCODER, *DECODERS]):
        files = [f"{place}{stem}.onnx" for place in ("", "onnx/") for stem in stems]
        root = fetch(files)
        if found := [root / file for file in files if (root / file).is_file()]:
            return with_members(root, found[0])
    raise UserError(
        f"{name} has no model.onnx. Name another file as {name}/FILE, or export one with `optimum-cli export onnx`."
    )


def is_one_file(model: AnyPath) -> bool:
    return not os.fspath(model).startswith(HUB) and not os.path.isdir(model)


def around(path: Path) -> Folder:
    # The hub has the configurations one folder up, and its links must not be followed.
    up = Path(os.path.normpath(path.parent / ".."))
    has_own = any((path.parent / each).is_file() for each in ("config.json", "tokenizer.json"))
    is_nested = any((up / each).is_file() for each in ("config.json", "tokenizer.json", "preprocessor_config.json"))
    root = up if is_nested and (not has_own or path.parent.name == "onnx") else path.parent
    return with_members(root, path)


def locate(model: AnyPath, *, alone: bool = False) -> Folder:
    """With `alone`, one decoder is enough, since no folder will be written."""
    name, path = os.fspath(model), Path(model)
    folder = download(name) if name.startswith(HUB) else in_folder(path, name) if path.is_dir() else around(path)
    if alone and folder.encoder is None:
        folder = Folder(folder.root, path if is_one_file(model) else folder.main)
    return replace(folder, shown=name)
