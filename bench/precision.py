"""How far `--precision int16` is from float32: in one batch's gradients, and after whole runs, beside three seeds.

DATA has banking77/.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np
from media import BUILD, Figures, onnxfit, run_trials
from quantised import accuracy_on_intents, tune_minilm
from runs_peer import prepare_texts

sys.path.insert(0, str(BUILD / "python"))

from onnxfit import Model

RUNS = [("fp32", 0), ("fp32", 1), ("fp32", 2), ("int16", 0)]


def gradients(data: Path, flags: list[str]) -> Figures:
    """With respect to all weights, by the norm."""
    for workload, examples in (("classify", 32), ("chat", 8)):
        path = prepare_texts(workload, Path(), data / "banking77", examples)[0]
        head, loss = ("classifier:77", "cross-entropy") if workload == "classify" else (None, "next-token")
        exact, rounded = (
            Model(path, head=head, loss=loss, precision=precision).gradients(dict(np.load("train.npz")))
            for precision in ("fp32", "int16")
        )
        errors = np.array([np.linalg.norm(rounded[name] - exact[name]) for name in exact])
        norms = np.array([np.linalg.norm(each) for each in exact.values()])
        # A key's bias has no gradient but rounding errors.
        worst = np.max(errors / np.maximum(norms, 1e-4 * norms.max()))
        yield workload, f"{np.linalg.norm(errors) / np.linalg.norm(norms):.3%} (in the worst tensor {worst:.3%})"


def intents(data: Path, flags: list[str]) -> Figures:
    for precision, seed in RUNS:
        tuned = tune_minilm(data, "model.onnx", f"--precision={precision}", f"--seed={seed}", *flags)
        yield f"{precision} with seed {seed}", accuracy_on_intents(data, tuned)


def chat(data: Path, flags: list[str]) -> Figures:
    """The held-out loss, in float32 for all."""
    path, *options = prepare_texts("chat", Path(), data / "banking77", 480)
    arrays = np.load("train.npz")
    np.savez("taught.npz", **{name: arrays[name][:320] for name in arrays})
    np.savez("held_out.npz", **{name: arrays[name][320:] for name in arrays})
    for precision, seed in RUNS:
        own = [f"--precision={precision}", f"--seed={seed}", "--lr=1e-3", "--adapter-out=tuned.safetensors"]
        onnxfit("train", path, "--data=taught.npz", *options, *own, *flags)
        said = onnxfit(
            "eval", path, "--adapter=tuned.safetensors", "--data=held_out.npz", "--loss=next-token", "--json"
        )
        yield f"{precision} with seed {seed}", f"{json.loads(said[0][said[0].index('{') :])['loss']:.4f}"


if __name__ == "__main__":
    run_trials(__doc__, [gradients, intents, chat])
