"""Files whose nodes are out of order, as float16 converters leave them, or have no order at all."""

import numpy as np
import onnx
import pytest
from harness import Refused, node, run_onnxruntime
from models import classified, linear


def test_nodes_may_come_in_any_order(onnxfit, rng):
    model, data = linear(rng, last="Tanh"), classified(rng)
    expected = onnxfit.train(model, data, loss="cross-entropy")
    model.graph.node.reverse()
    np.testing.assert_allclose(onnxfit.run(model, data)["y"], run_onnxruntime(model, data)["y"], atol=1e-6)
    tuned = onnxfit.train(model, data, loss="cross-entropy")
    onnx.checker.check_model(tuned)
    assert tuned == expected


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([("a", "y"), ("y", "a")], "cycle"),
        ([("y", "y")], "cycle"),
        ([("x", "y"), ("x", "y")], '"y" a second time'),
    ],
)
def test_graphs_without_an_order_are_refused(onnxfit, rng, edges, message):
    model = linear(rng)
    del model.graph.node[:]
    model.graph.node.extend(node("Identity", [source], [result]) for source, result in edges)
    with pytest.raises(Refused, match=message):
        onnxfit.train(model, classified(rng), head="classifier:3")
