"""Jobs that do not fit the memory that there is."""

import os
import re

import numpy as np
import pytest
from harness import Refused, declare, make_model, mpirun, node
from jobs import with_own_mounts
from models import floats

RUN = {"loss": "mse", "batch_size": 1 << 20, "threads": 1}


def wide(rng, examples):
    """Each example has 4 MB of activations, twice over."""
    nodes = [
        node("MatMul", ["x", "up"], ["z"]),
        node("Tanh", ["z"], ["active"]),
        node("MatMul", ["active", "down"], ["y"]),
    ]
    weights = {"up": floats(rng, 1, 1000), "down": floats(rng, 1000, 1) / 30}
    model = make_model(nodes, [declare("x", ["n", "t", 1])], [declare("y", ["n", "t", 1])], weights)
    return model, {"x": floats(rng, examples, 1000, 1), "labels": floats(rng, examples, 1000, 1)}


def in_cgroup(name, limit):
    """A launcher for which /sys/fs/cgroup is a folder of its own, with one limit that nothing enforces."""
    files = {name: limit, "memory.swap.max": 0, "memory/memory.memsw.limit_in_bytes": limit}
    writes = "; ".join(f"echo {value} >/sys/fs/cgroup/{path}" for path, value in files.items())
    return with_own_mounts(f"mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory; {writes}")


def suggestion(refusal):
    assert "Training" not in str(refusal.value)
    accumulate, recompute = re.search(
        r"would fit with --accumulate (\d+) --recompute (\w+)", str(refusal.value)
    ).groups()
    return {"accumulate": accumulate, "recompute": recompute}


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_cgroups_limit(onnxfit, rng, name):
    subject = wide(rng, 16)
    onnxfit.launcher = in_cgroup(name, 60_000_000)
    with pytest.raises(Refused, match=r"the run needs \d+ MB more memory, but the cgroup .* has 60 MB left") as refusal:
        onnxfit.train(*subject, **RUN)
    memory = onnxfit.plan(*subject, **RUN, **suggestion(refusal))["memory"]
    assert memory["total"] - memory["process"] < 60e6
    onnxfit.train(*subject, **RUN, **suggestion(refusal))
    with pytest.raises(Refused, match=r"a batch needs .* Use a smaller --batch-size"):
        onnxfit.eval(*subject, **RUN)


@pytest.mark.skipif("sanitize" in os.environ.get("ONNXFIT", ""), reason="a sanitizer reserves terabytes")
def test_a_limit_on_the_address_space(onnxfit, rng):
    subject = wide(rng, 100)
    onnxfit.launcher = ["prlimit", "--as=400000000"]
    with pytest.raises(Refused, match="ulimit -v") as refusal:
        onnxfit.train(*subject, **RUN)
    onnxfit.train(*subject, **RUN, **suggestion(refusal))


def test_ranks_that_share_a_limit_add_up(onnxfit, rng):
    subject = wide(rng, 8)
    memory = onnxfit.plan(*subject, **RUN, replicas=2)["memory"]
    each = memory["total"] - memory["process"]
    onnxfit.launcher = in_cgroup("memory.max", int(1.9 * each)) + mpirun(2)
    with pytest.raises(Refused, match="would fit with --accumulate"):
        onnxfit.train(*subject, **RUN)
    onnxfit.launcher = in_cgroup("memory.max", int(2.1 * each)) + mpirun(2)
    onnxfit.train(*subject, **RUN)


def test_padding_that_will_be_cut_does_not_count(onnxfit, rng):
    nodes = [
        node("Gather", ["table", "input_ids"], ["embedded"]),
        node("Tanh", ["embedded"], ["active"]),
        node("MatMul", ["active", "down"], ["y"]),
    ]
    weights = {"table": floats(rng, 5, 1000), "down": floats(rng, 1000, 3) / 30}
    model = make_model(nodes, [declare("input_ids", ["n", "t"], np.int64)], [declare("y", ["n", "t", 3])], weights)
    arrays = {"input_ids": np.ones((16, 2000), np.int64), "labels": np.tile(np.repeat([1, -100], [8, 1992]), (16, 1))}
    onnxfit.launcher = in_cgroup("memory.max", 60_000_000)
    onnxfit.train(model, arrays, **RUN | {"loss": "cross-entropy"})
    with pytest.raises(Refused, match="would fit with"):
        onnxfit.train(model, arrays, **RUN | {"loss": "cross-entropy"}, keep_padding=True)


def test_more_than_any_machine_has(onnxfit, rng):
    nodes = [
        node("MatMul", ["x", "w"], ["z"]),
        node("Transpose", ["z"], ["across"], perm=[0, 2, 1]),
        node("MatMul", ["z", "across"], ["square"]),
        node("Tanh", ["square"], ["active"]),
        node("MatMul", ["active", "z"], ["y"]),
    ]
    model = make_model(nodes, [declare("x", ["n", "t", 1])], [declare("y", ["n", "t", 1])], {"w": floats(rng, 1, 1)})
    with pytest.raises(Refused, match=r"needs \d{8,} MB .* no --accumulate or --recompute would make it fit"):
        onnxfit.train(model, dict.fromkeys(["x", "labels"], np.zeros((1, 2_000_000, 1), np.float32)), **RUN)
