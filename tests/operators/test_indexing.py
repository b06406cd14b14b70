"""What the node suite misses of the operators that read and write by index."""

import numpy as np
import pytest
from harness import Refused
from single import assert_devices_agree, assert_node, floats, single

REPEATED = np.array([[1, -3, 1], [0, 3, -1]])


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize("operator", ["ScatterElements", "ScatterND"])
def test_scatter_with_repeats(onnxfit, operator, reduction):
    if operator == "ScatterND":
        case = single(operator, [floats(4, 3), REPEATED[..., None], floats(2, 3, 3)], reduction=reduction)
    else:
        case = single(operator, [floats(2, 4), REPEATED, floats(2, 3)], axis=1, reduction=reduction)
    assert_node(onnxfit, case)
    assert_devices_agree(onnxfit, case)


@pytest.mark.parametrize(
    "case",
    [
        single("TopK", [floats(3, 5)], opset=9, outputs="yi", k=2, axis=0),
        single("TopK", [floats(2, 5, 3), [4]], outputs="yi", axis=1, largest=0),
        single("TopK", [floats(2, 5), [1]], outputs="yi"),
        single("OneHot", [[0, -1, 3, -4], [3], floats(2)], axis=0),
        single("ReverseSequence", [floats(4, 3, 2), [4, 1, 3]]),
        single("Compress", [floats(3, 2), [False, True]], axis=0),
    ],
)
def test_like_onnxruntime(onnxfit, case):
    assert_node(onnxfit, case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (single("ScatterND", [floats(2), [[2]], floats(1)]), "index 2"),
        (single("ReverseSequence", [floats(2, 1), [3]]), "index 3"),
        (single("TopK", [floats(2), [3]], outputs="yi"), "cannot take 3"),
    ],
)
def test_refused(onnxfit, case, message):
    with pytest.raises(Refused, match=message):
        onnxfit.run(*case)
