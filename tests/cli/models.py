"""Small models and data for the command's tests."""

import numpy as np
from harness import declare, make_model, node


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def linear(rng, outputs=3, batch="n", last=None):
    """y = x w + b on 4 features, and then the operator `last`, if given."""
    nodes = [node("MatMul", ["x", "w"], ["product"]), node("Add", ["product", "b"], ["z" if last else "y"])]
    nodes += [node(last, ["z"], ["y"])] if last else []
    weights = {"w": floats(rng, 4, outputs), "b": floats(rng, outputs)}
    return make_model(nodes, [declare("x", [batch, 4])], [declare("y", [batch, outputs])], weights)


def classified(rng, count=10):
    return {"x": floats(rng, count, 4), "labels": rng.integers(3, size=count)}


def encoder(rng, opset=17, attends=False, projects=False):
    """Tokens to features of width 5. If it `attends`, each position sees all the others."""
    nodes = [node("Gather", ["table", "input_ids"], ["embedded"], name="/embeddings/Gather")]
    stored = {"table": floats(rng, 11, 5)}
    if projects:
        nodes.append(node("MatMul", ["embedded", "projection"], ["projected"]))
        stored["projection"] = floats(rng, 5, 5)
    if attends:
        nodes += [
            node("Transpose", ["embedded"], ["keys"], perm=[0, 2, 1]),
            node("MatMul", ["embedded", "keys"], ["scores"]),
            node("Softmax", ["scores"], ["shares"], axis=2),
            node("MatMul", ["shares", "embedded"], ["mixed"]),
        ]
    nodes.append(node("Tanh", [nodes[-1].output[0]], ["hidden"]))
    inputs = [declare(name, ["n", "tokens"], np.int64) for name in ("input_ids", "attention_mask")]
    return make_model(nodes, inputs, [declare("hidden", ["n", "tokens", 5])], stored, opset)


def texts(rng, count=8):
    mask = np.arange(6) < rng.integers(1, 7, size=(count, 1))
    return {
        "input_ids": rng.integers(11, size=(count, 6)),
        "attention_mask": mask.astype(np.int64),
        "labels": rng.integers(3, size=count),
    }


def log_softmax(x, axis=-1):
    x = x.astype(np.float64)
    return x - np.logaddexp.reduce(x, axis, keepdims=True)
