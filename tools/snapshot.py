"""Shows that a refactoring changes nothing: records the final IR and the results of many small runs, and compares them.

    ./dev snapshot record before    # on the commit before the change
    ./dev snapshot check before     # after it

Both must run on the same processor, since it decides the layouts and the rounding.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "tests/cli")]
harness, models, replica_models, split_models = map(
    importlib.import_module, ["harness", "models", "replica_models", "split_models"]
)

# Each is a command, the name of a model with its data, and flags.
RUNS = """
train linear --loss cross-entropy --eval-data data.npz --keep-best --eval-every 1
train linear --loss cross-entropy --label-smoothing 0.1 --class-weights 1,2,3 --optimizer adamax
train linear --loss cross-entropy --lr-for b:0.1 --schedule cosine --warmup 1 --optimizer adagrad
train softmax --loss cross-entropy --optimizer sgd --momentum 0.9 --nesterov
train targets --loss cross-entropy --optimizer rmsprop
train targets --loss mse --optimizer adadelta --skip-nonfinite
train targets --loss l1 --optimizer adam --weight-decay 0.1 --no-decay b
train targets --loss bce --accumulate 2
train targets --loss output:y --replicas 2
train targets --loss graph:loss.onnx --accumulate 2
train targets --head regressor:3 --freeze *
train fixed --loss cross-entropy
train fixed --loss cross-entropy --replicas 2 --eval-data data.npz
train texts --head classifier:3 --dropout 0.2 --eval-data data.npz
train texts --head classifier:3 --pool first --keep-padding --padding-row table:0
train texts --head classifier:3 --sparse-updates --accumulate 2
train texts --head classifier:3 --accumulate 2 --replicas 2 --shard optimizer
train pairs --loss contrastive --eval-data data.npz
train pairs --loss contrastive --accumulate 2 --temperature 0.1 --eval-data data.npz
train pairs --loss contrastive --accumulate 2 --replicas 2 --head regressor:4
train convnet --loss cross-entropy --clip-norm 0.5
train convnet --loss cross-entropy --accumulate 2 --layouts none
train convnet --head classifier:5 --batch-norm frozen --recompute none
train convnet --loss cross-entropy --replicas 3 --shard gradients --accumulate 2
train tagger --loss cross-entropy --optimizer lamb --replicas 2 --shard weights
train tagger --loss cross-entropy --lora 2 --adapter-out adapter.safetensors
train tagger --loss cross-entropy --device reference --replicas 4 --shard weights --shard-group 2
train decoder --loss next-token --recompute all --dropout 0.1
train decoder --loss next-token --lora 2 --lora-target *qkv* --dropout 0.1 --replicas 2
train decoder --loss next-token --tensor-parallel 2 --clip-norm 1 --eval-data data.npz
train decoder --loss next-token --pipeline 2 --eval-data data.npz --keep-best
train decoder --loss next-token --pipeline 2 --tensor-parallel 2 --replicas 2 --shard optimizer
train decoder --loss next-token --device reference --precision bf16
train wide --loss cross-entropy --precision bf16
train wide --loss cross-entropy --precision bf16 --replicas 2 --lora 4
eval linear --loss cross-entropy
eval fixed --loss cross-entropy --replicas 2
eval texts --loss output:hidden
eval pairs --loss contrastive --batch-size 4
eval decoder --loss next-token --replicas 2
run convnet
run fixed
run decoder --batch-size 5 --replicas 2
""".strip().splitlines()

COMMON_FLAGS = {
    "train": "--threads 1 --steps 4 --batch-size 8 --lr 0.01 --shard-min-elements 0 --log log.jsonl --out tuned.onnx",
    "eval": "--threads 1 --json",
    "run": "--threads 1 --out outputs.npz",
}
# The passes that can end the list of src/compile/passes.cc.
FINAL_PASSES = ("decompose", "fuse-scatters", "precision")


def subjects() -> dict[str, tuple[onnx.ModelProto, dict[str, Any]]]:
    rng = np.random.default_rng(0)
    node, declare = harness.node, harness.declare

    def texts() -> dict[str, Any]:
        return {name: np.pad(x, [(0, 0), (0, 20)]) if x.ndim == 2 else x for name, x in models.texts(rng, 20).items()}

    encoder = models.encoder(rng)
    table = onnx.numpy_helper.from_array(models.floats(rng, 999, 5), "table")
    encoder.graph.initializer[0].CopyFrom(table)  # Large enough for its gradient to be a list of rows.
    layers = [node("MatMul", ["x", "up"], ["h"]), node("Tanh", ["h"], ["a"]), node("MatMul", ["a", "down"], ["y"])]
    weights = {"up": models.floats(rng, 256, 256) / 16, "down": models.floats(rng, 256, 256) / 16}
    wide = harness.make_model(layers, [declare("x", ["n", 32, 256])], [declare("y", ["n", 32, 256])], weights)
    return {
        "linear": (models.linear(rng), models.classified(rng, 20)),
        "softmax": (models.linear(rng, last="Softmax"), models.classified(rng, 20)),
        "targets": (models.linear(rng), {"x": models.floats(rng, 20, 4), "labels": rng.dirichlet([1, 1, 1], 20)}),
        "fixed": (models.linear(rng, batch=3), models.classified(rng, 20)),
        "texts": (encoder, texts()),
        "pairs": (encoder, texts() | {name + "_pair": x for name, x in texts().items()}),
        "convnet": replica_models.convnet(np.float32),
        "tagger": replica_models.tagger(np.float32),
        "decoder": split_models.decoder(np.float32, fused=True),
        "wide": (wide, {"x": models.floats(rng, 16, 32, 256), "labels": rng.integers(256, size=(16, 32))}),
    }


def loss_graph() -> onnx.ModelProto:
    nodes = [harness.node("Sub", ["y", "labels"], ["error"]), harness.node("Softplus", ["error"], ["loss"])]
    inputs = [harness.declare(name, ["n", 3]) for name in ("y", "labels")]
    model: onnx.ModelProto = harness.make_model(nodes, inputs, [harness.declare("loss", ["n", 3])])
    return model


def without_private_names(ir: str) -> str:
    """Numbers onnxfit's own Inputs and States in order of appearance, so that they can be renamed."""
    numbers: dict[str, int] = {}
    return re.sub(r'"onnxfit::[^"]*"', lambda name: f'"#{numbers.setdefault(name[0], len(numbers))}"', ir)


def final_programs(dumps: Path, only_steps: bool) -> Iterator[str]:
    """A step is told from the probes around it by its update of one of onnxfit's own States."""
    last = next(name for name in reversed(FINAL_PASSES) if any(dumps.glob(f"*-{name}.ir")))
    for path in dumps.glob(f"*-{last}.ir"):
        if 'update "onnxfit::' in (ir := path.read_text()) or not only_steps:
            yield without_private_names(ir)


def observe(run: str, model: onnx.ModelProto, arrays: dict[str, Any]) -> dict[str, bytes]:
    """What a run compiles and writes, by file name."""
    command, _, *flags = run.split()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        onnx.save(model, folder / "model.onnx")
        onnx.save(loss_graph(), folder / "loss.onnx")
        np.savez(folder / "data.npz", **arrays)
        line = [harness.BINARY, command, "model.onnx", "--data", "data.npz", *COMMON_FLAGS[command].split(), *flags]
        environment = os.environ | {"ONNXFIT_DUMP": scratch, "ONNXFIT_EMULATE_BF16": "1"}
        done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, check=False)
        if done.returncode != 0:
            sys.exit(f"{run}: {done.stderr.decode()}")
        # Ranks compile at the same time, so the programs have no order.
        programs = sorted(set(final_programs(folder, only_steps=command == "train")))
        if not programs:
            sys.exit(f"{run}: no final IR was dumped")
        files = {"stdout": done.stdout, "final.ir": "\n".join(programs).encode()}
        for name in ("tuned.onnx", "adapter.safetensors", "log.jsonl", "outputs.npz"):
            if (folder / name).exists():
                files[name] = (folder / name).read_bytes()
        if "log.jsonl" in files:
            files["log.jsonl"] = re.sub(rb'"seconds": [^,}]*', b"", files["log.jsonl"])
        if "outputs.npz" in files:  # A zip file holds the time.
            files["outputs.npz"] = json.dumps(
                {k: x.tolist() for k, x in np.load(folder / "outputs.npz").items()}
            ).encode()
        return files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    known = subjects()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda run: observe(run, *known[run.split()[1]]), RUNS))
    changed = 0
    for run, files in zip(RUNS, results, strict=True):
        folder = arguments.folder / hashlib.sha256(run.encode()).hexdigest()[:8]
        folder.mkdir(parents=True, exist_ok=True)
        for name, contents in files.items():
            if arguments.action == "record":
                (folder / name).write_bytes(contents)
            elif not (folder / name).exists() or (folder / name).read_bytes() != contents:
                (folder / f"new-{name}").write_bytes(contents)
                print(f"{run}: compare {folder / name} with new-{name}")
                changed += 1
    print(f"{len(RUNS)} runs" + (f", {changed} files differ" if arguments.action == "check" else " recorded"))
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
