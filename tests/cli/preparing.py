"""Drives `onnxfit prepare` in this process, with a tokenizer whose ids can be told by eye."""

import shlex
from pathlib import Path

import numpy as np
import onnx
from harness import Refused, declare, flags, make_model, node
from models import floats
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from onnxfit.__main__ import run

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "</s>", "red", "green", "blue", "café", ",", '"', ";"]
UNK, CLS, SEP, PAD, END, RED, GREEN, BLUE, CAFE, COMMA, QUOTE, SEMICOLON = range(len(WORDS))


def save_tokenizer(path, marks=True, words=WORDS):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    if marks:
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    # Files on the hub carry such settings, and they must not count.
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=50)
    tokenizer.save(str(path))


def text_model(rng, inputs=("input_ids", "attention_mask"), width=5, tokens="t", dtype=np.int64, **more_weights):
    nodes = [node("Gather", ["table", inputs[0]], ["hidden"])]
    ports = [declare(name, ["n", tokens], dtype) for name in inputs]
    weights = {"table": floats(rng, len(WORDS), width), **more_weights}
    return make_model(nodes, ports, [declare("hidden", ["n", tokens, width])], weights)


class Prepare:
    """Works in a folder of its own, where the model is hub/onnx/model.onnx and the tokenizer hub/tokenizer.json."""

    model = Path("hub/onnx/model.onnx")

    def __init__(self, folder, monkeypatch, capsys):
        monkeypatch.chdir(folder)
        self.model.parent.mkdir(parents=True)
        self.capsys = capsys
        self.command, self.stderr = [], ""

    def use(self, model, marks=True):
        onnx.save(model, self.model)
        save_tokenizer("hub/tokenizer.json", marks)

    def __call__(self, data, name="data.csv", **options):
        """`data` is a path, or a file's content. Returns the arrays, and leaves the next command in `self.command`."""
        if not isinstance(data, Path):
            Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
            data = name
        options = {"data": data, "out": "train.npz", **options}
        status = run(["prepare", str(self.model), *flags(options)])
        stdout, self.stderr = self.capsys.readouterr()
        if status == 2:
            assert self.stderr.splitlines()[-1].startswith("error: ")
            raise Refused(self.stderr)
        assert status == 0, self.stderr
        self.command = shlex.split(stdout)[1:]
        return self.load(options["out"])

    @staticmethod
    def load(path):
        with np.load(path) as archive:
            return dict(archive)
