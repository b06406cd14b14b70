"""The options of RNN, GRU and LSTM that ONNX's node tests leave out."""

import pytest
from checks import assert_like_onnxruntime, assert_outputs
from harness import Refused, run_onnxruntime
from single import ints, single

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, lengths=None, **attributes):
    """Five steps of three examples, with every optional input."""
    ways, rows = 2 if attributes.get("direction") == "bidirectional" else 1, GATES[op] * 4
    inputs = [(5, 3, 2), (ways, rows, 2), (ways, rows, 4), (ways, 2 * rows), lengths and ints(lengths), (ways, 3, 4)]
    if op == "LSTM":
        inputs += [(ways, 3, 4), (ways, 12)]
    return single(op, inputs, "yhc" if op == "LSTM" else "yh", **{"hidden_size": 4, **attributes})


BOTH = {"direction": "bidirectional"}
CASES = [
    *((op, {"direction": way, "lengths": [5, 2, 0]}) for op in GATES for way in ("reverse", "bidirectional")),
    *((op, {"clip": 0.4, "opset": 7}) for op in GATES),
    ("GRU", {"linear_before_reset": 1, "lengths": [1, 5, 3], **BOTH}),
    ("LSTM", {"input_forget": 1}),
    ("RNN", {"activations": ["Relu", "Softplus"], **BOTH}),
    ("RNN", {"activations": ["Affine"], "activation_alpha": [0.5], "activation_beta": [0.1]}),
    ("GRU", {"activations": ["Softsign", "ThresholdedRelu"], "activation_alpha": [0.2]}),
    (
        "LSTM",
        {
            "activations": ["HardSigmoid", "Tanh", "LeakyRelu", "Sigmoid", "ScaledTanh", "Elu"],
            "activation_alpha": [0.3, 0.1, 1.5, 0.7],
            "activation_beta": [0.4, 0.6],
            **BOTH,
        },
    ),
]


@pytest.mark.parametrize(("op", "options"), CASES)
def test_options(onnxfit, op, options):
    model, arrays = layer(op, **options)
    assert set(assert_like_onnxruntime(onnxfit, model, arrays)) == set(arrays) - {"x4"}


def test_batch_first_layout(onnxfit):
    model, arrays = layer("LSTM", [5, 2, 3], **BOTH)
    y, h, c = run_onnxruntime(model, arrays).values()
    inputs = [x.swapaxes(0, 1).copy() if name in ("x0", "x5", "x6") else x for name, x in arrays.items()]
    actual = onnxfit.run(*single("LSTM", inputs, "yhc", hidden_size=4, layout=1, **BOTH))
    assert_outputs(actual, {"y": y.transpose(2, 0, 1, 3), "h": h.swapaxes(0, 1), "c": c.swapaxes(0, 1)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"direction": "up"}, "direction"),
        ({"hidden_size": 5}, "hidden_size"),
        ({"activations": ["Tanh"]}, "needs 2 activations"),
        ({"activations": ["Tanh", "Cube"]}, "Cube"),
        ({"clip": -1.0}, "clip"),
        ({"lengths": [1, 2]}, "sequence_lens"),
        ({"lengths": [1, 2, 6]}, "6 is outside"),
    ],
)
def test_faults(onnxfit, options, message):
    with pytest.raises(Refused, match=message):
        onnxfit.run(*layer("GRU", **options))
