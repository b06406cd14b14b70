"""A model that one process may not hold trains when it is split, and no rank ever has all of it."""

import sys

import numpy as np
import pytest
from harness import Refused, declare, make_model, mpirun, node, weights_of

LAYERS, WIDTH = 24, 2048
WEIGHT_BYTES = 4 * LAYERS * WIDTH * WIDTH
# Runs a rank, and then prints its peak resident memory.
MEASURED = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print("peak", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
sys.exit(status)
"""


@pytest.mark.parametrize(
    "mesh", [{"tensor_parallel": 4}, {"pipeline": 4}, {"tensor_parallel": 2, "pipeline": 2}], ids=str
)
def test_each_rank_stays_within_a_limit_below_the_weights(onnxfit, rng, mesh):
    weights = {f"w{i}": (rng.random((WIDTH, WIDTH), np.float32) - 0.5) * (12 / WIDTH) ** 0.5 for i in range(LAYERS)}
    nodes = [node("MatMul", [f"h{i}", f"w{i}"], [f"h{i + 1}"]) for i in range(LAYERS)]
    model = onnxfit.model_file(
        make_model(nodes, [declare("h0", ["n", WIDTH])], [declare(f"h{LAYERS}", ["n", WIDTH])], weights)
    )
    arrays = dict(zip(["h0", "labels"], rng.standard_normal((2, 8, WIDTH), np.float32), strict=True))
    options = {"loss": "mse", "optimizer": "sgd", "lr": 0.01, "steps": 2, "threads": 1}
    expected = weights_of(onnxfit.train(model, arrays, **options))

    limit = int(0.75 * WEIGHT_BYTES)
    with pytest.raises(Refused, match="--tensor-parallel or --pipeline"):
        onnxfit.train(model, arrays, **options, memory_limit=limit)
    onnxfit.launcher = [*mpirun(4), sys.executable, "-c", MEASURED]
    tuned = onnxfit.train(model, arrays, **options | mesh, memory_limit=limit, checkpoint=onnxfit.folder / "saved")
    peaks = [int(line.split()[1]) for line in onnxfit.stdout.splitlines() if line.startswith("peak")]
    assert len(peaks) == 4
    assert max(peaks) < limit
    for name, value in weights_of(tuned).items():
        assert np.linalg.norm(value - expected[name]) < 1e-2 * np.linalg.norm(weights[name] - expected[name]), name
