"""The JAX side of the benchmark: MiniLM's step as one compiled function. It takes as long with any weights."""

from __future__ import annotations

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

LAYERS, WIDTH, HEADS, HIDDEN, VOCABULARY, POSITIONS, CLASSES = 6, 384, 12, 1536, 30522, 512, 77

Tree = Any  # Arrays in nested lists and dictionaries.


def random_weights() -> Tree:
    random = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> jax.Array:
        return jax.numpy.asarray(0.02 * random.standard_normal((rows, columns), np.float32))

    def linear(rows: int, columns: int) -> Tree:
        return matrix(rows, columns), jax.numpy.zeros(columns)

    def norm() -> Tree:
        return jax.numpy.ones(WIDTH), jax.numpy.zeros(WIDTH)

    def layer() -> Tree:
        square = {name: linear(WIDTH, WIDTH) for name in ("query", "key", "value", "output")}
        return square | {"up": linear(WIDTH, HIDDEN), "down": linear(HIDDEN, WIDTH), "norms": [norm(), norm()]}

    return {
        "words": matrix(VOCABULARY, WIDTH),
        "positions": matrix(POSITIONS, WIDTH),
        "types": matrix(2, WIDTH),
        "norm": norm(),
        "layers": [layer() for _ in range(LAYERS)],
        "head": linear(WIDTH, CLASSES),
    }


def project(x: jax.Array, weights: Tree) -> jax.Array:
    return x @ weights[0] + weights[1]


def normalise(x: jax.Array, weights: Tree) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-12) * weights[0] + weights[1]


def loss(weights: Tree, batch: Tree) -> jax.Array:
    ids, mask = batch["input_ids"], batch["attention_mask"]
    x = weights["words"][ids] + weights["positions"][: ids.shape[1]] + weights["types"][batch["token_type_ids"]]
    x = normalise(x, weights["norm"])
    for layer in weights["layers"]:
        heads = [project(x, layer[name]).reshape(*ids.shape, HEADS, -1) for name in ("query", "key", "value")]
        attended = jax.nn.dot_product_attention(*heads, mask=mask[:, None, None, :] != 0)
        x = normalise(x + project(attended.reshape(x.shape), layer["output"]), layer["norms"][0])
        hidden = jax.nn.gelu(project(x, layer["up"]), approximate=False)
        x = normalise(x + project(hidden, layer["down"]), layer["norms"][1])
    logits = project((x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True), weights["head"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--threads", type=int, required=True)
    arguments = parser.parse_args()
    # XLA has no setting for this. It starts a thread for each core that it may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    batch = {name: jax.numpy.asarray(array) for name, array in np.load(arguments.folder / "batch.npz").items()}
    optimizer = optax.adamw(1e-5, weight_decay=0.01)

    def step(weights: Tree, moments: Tree, batch: Tree) -> Tree:
        updates, moments = optimizer.update(jax.grad(loss)(weights, batch), moments, weights)
        return optax.apply_updates(weights, updates), moments

    compiled = jax.jit(step, donate_argnums=(0, 1))
    weights = random_weights()
    state = weights, optimizer.init(weights)
    for _ in sys.stdin:
        start = time.perf_counter()
        state = jax.block_until_ready(compiled(*state, batch))
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
