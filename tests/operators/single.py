"""Models of one node, described in a line."""

import numpy as np
from harness import declare, make_model, node


def ints(values, dtype=np.int32):
    return np.array(values, dtype)


def single(op, inputs, outputs="y", opset=22, **attributes):
    """Returns the model and its arrays. An input is an array, the shape of a random one, or None to leave it out.

    `outputs` has a letter for each output: "-" leaves it out, "i" is an int32, and any other is a float.
    """
    rng = np.random.default_rng(0)
    given = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    arrays = {n: rng.normal(0, 0.7, x).astype(np.float32) if isinstance(x, tuple) else x for n, x in given.items()}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = ["" if letter == "-" else letter for letter in outputs]
    domain, _, op = op.rpartition(".")
    model = make_model(
        [node(op, names, results, domain=domain, **attributes)],
        [declare(name, array.shape, array.dtype) for name, array in arrays.items()],
        [declare(name, None, np.int32 if name == "i" else np.float32) for name in results if name],
        opset=opset,
        domains={domain: 1} if domain else None,
    )
    return model, arrays
