"""Measures the state that each MPI rank holds at each shard level, and prints plans for larger jobs than can be run."""

from __future__ import annotations

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper
from step import BINARIES, plan, prepare

ONNXFIT = str(BINARIES / "onnxfit")
# Of AdamW's 16 bytes for each parameter, those that every rank holds whole.
WHOLE_BYTES = {"none": 16, "optimizer": 8, "gradients": 4, "weights": 0}
VOCABULARY = 32000


def write_decoder(folder: Path, width: int, layers: int, examples: int, tokens: int) -> list[str]:
    """A GPT with random weights, which are written one at a time. Returns onnxfit's arguments for it."""
    rng = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:  # noqa: ANN401
        nodes.append(helper.make_node(operator, inputs, [f"t{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    with (folder / "weights").open("wb") as data:

        def weight(*shape: int) -> str:
            tensor = TensorProto(name=f"w{len(weights)}", dims=shape, data_type=TensorProto.FLOAT)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": "weights", "offset": data.tell(), "length": 4 * np.prod(shape)}.items():
                tensor.external_data.add(key=key, value=str(value))
            data.write(((rng.random(shape, np.float32) - 0.5) / 16).data)
            weights.append(tensor)
            return str(tensor.name)

        table = weight(VOCABULARY, width)
        x = add("Gather", table, "input_ids")
        heads = {"q_num_heads": width // 64, "kv_num_heads": width // 64}
        for _ in range(layers):
            normal = add("LayerNormalization", x, weight(width), weight(width))
            parts = [add("MatMul", normal, weight(width, width)) for _ in "qkv"]
            x = add("Add", x, add("MatMul", add("Attention", *parts, is_causal=1, **heads), weight(width, width)))
            wide = add("MatMul", add("LayerNormalization", x, weight(width), weight(width)), weight(width, 4 * width))
            x = add("Add", x, add("MatMul", add("Gelu", wide), weight(4 * width, width)))
        logits = add("MatMul", x, add("Transpose", table))

    inputs = [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "tokens"])]
    outputs = [helper.make_tensor_value_info(logits, TensorProto.FLOAT, ["batch", "tokens", VOCABULARY])]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    np.savez(folder / "data.npz", input_ids=rng.integers(VOCABULARY, size=(examples, tokens)))
    return [str(folder / "model.onnx"), f"--data={folder / 'data.npz'}", "--loss=next-token"]


def private_bytes_of_ranks(launcher: int) -> list[int]:
    """Without the pages of mapped files, which the ranks share and the system can take back."""
    children = " ".join(path.read_text() for path in Path(f"/proc/{launcher}/task").glob("*/children")).split()
    lines = [line for child in children for line in Path(f"/proc/{child}/status").read_text().splitlines()]
    return [1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon")]


def measure_state(folder: Path, ranks: int) -> None:
    arguments = [*write_decoder(folder, 768, 12, 2 * ranks, 8), "--accumulate=2"]
    mpirun = ["mpirun", "-n", str(ranks), "--oversubscribe", *(["--allow-run-as-root"] if os.geteuid() == 0 else [])]
    print("| `--shard` | Resident | Of which in flight (planned) | The rest | The formula |\n|---|---|---|---|---|")
    for level, whole in WHOLE_BYTES.items():
        planned = plan(*arguments, f"--shard={level}", f"--replicas={ranks}")
        log = folder / f"{level}.jsonl"
        command = [ONNXFIT, "train", *arguments, f"--shard={level}", "--steps=1000", f"--out={folder / 'out.onnx'}"]
        with subprocess.Popen([*mpirun, *command, f"--log={log}"], stderr=subprocess.DEVNULL) as job:
            while job.poll() is None and not (log.exists() and log.read_text().count("\n") >= 2):
                time.sleep(0.1)
            resident = max(private_bytes_of_ranks(job.pid))
            job.terminate()
        in_flight = planned["memory"]["activations"] + planned["memory"]["in_transit"]
        formula = planned["trainable_parameters"] * (whole + (16 - whole) / ranks)
        cells = [f"{size / 1e6:.0f} MB" for size in (resident, in_flight, resident - in_flight, formula)]
        print(f"| `{level}` | {' | '.join(cells)} |", flush=True)


def count_collectives(folder: Path) -> None:
    arguments = [*prepare("bert-base", folder), "--replicas=2", "--shard=gradients"]
    for extra in ([], ["--optimizer=lamb", "--clip-norm=1"]):
        planned = plan(*arguments, *extra)
        buckets = 4 * planned["trainable_parameters"] / 25e6
        print(f"BERT-base {' '.join(extra)}: {len(planned['collectives'])} collectives for {buckets:.1f} x 25 MB")


def plan_a_billion(folder: Path) -> None:
    arguments = write_decoder(folder, 2048, 19, 512, 1024)
    print(
        "| Ranks | `--shard` | State | Activations | In transit | Collectives | Sent in a step |\n" + "|---" * 7 + "|"
    )
    for ranks in (8, 64, 512):
        for level in ("none", "gradients", "weights"):
            planned = plan(*arguments, f"--replicas={ranks}", f"--batch-size={ranks}", f"--shard={level}")
            memory, collectives = planned["memory"], planned["collectives"]
            sizes = [memory["weights"] + memory["optimizer"], memory["activations"], memory["in_transit"]]
            cells = " | ".join(f"{size / 1e9:.2f} GB" for size in sizes)
            sent = sum(each["bytes_sent"] for each in collectives)
            print(f"| {ranks} | `{level}` | {cells} | {len(collectives)} | {sent / 1e9:.1f} GB |", flush=True)
    print(f"({planned['trainable_parameters']:,} parameters)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4, help="of the job that is measured")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        measure_state(Path(name), options.ranks)
        count_collectives(Path(name))
        plan_a_billion(Path(name))


if __name__ == "__main__":
    main()
