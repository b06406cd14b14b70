"""ONNX's own node tests. A case passes, gradients included, or is listed in refused/ and is refused by name."""

from pathlib import Path

import onnx
import onnx.backend.test
import pytest
from checks import assert_gradients, assert_outputs, storable
from harness import Refused
from onnx import TensorProto, numpy_helper

SUITE = Path(onnx.backend.test.__file__).parent / "data/node"
PLAIN_TYPES = {
    getattr(TensorProto, name)
    for name in [
        "BOOL",
        "INT8",
        "INT16",
        "INT32",
        "INT64",
        "UINT8",
        "UINT16",
        "UINT32",
        "UINT64",
        "FLOAT16",
        "BFLOAT16",
        "FLOAT",
        "DOUBLE",
    ]
}


def listed(kind):
    """The lines of every file in a folder beside this one, each as its words. `#` starts a comment."""
    lines = [line for path in (Path(__file__).parent / kind).glob("*.txt") for line in path.read_text().splitlines()]
    return [words for line in lines if (words := line.partition("#")[0].split())]


def is_in_scope(model):
    """Only standard operators, and only plain tensors in and out."""
    values = [*model.graph.input, *model.graph.output]
    return all(item.domain in ("", "ai.onnx") for item in model.graph.node) and all(
        value.type.tensor_type.elem_type in PLAIN_TYPES for value in values
    )


CASES = sorted(path.parent.name for path in SUITE.glob("*/model.onnx") if is_in_scope(onnx.load(path)))
REFUSED = {words[0] for words in listed("refused")}
# Cases whose expected outputs are one particular generator's random numbers.
RANDOM = {words[0] for words in listed("random")}
# A case, then the inputs in which it has no gradient at these values.
NOT_DIFFERENTIABLE = {words[0]: words[1:] for words in listed("not_differentiable")}


def arrays(case, kind, declared):
    paths = [SUITE / case / f"test_data_set_0/{kind}_{i}.pb" for i in range(len(declared))]
    return {
        value.name: numpy_helper.to_array(onnx.load_tensor(path)) for value, path in zip(declared, paths, strict=True)
    }


@pytest.mark.parametrize("case", CASES)
def test_node(onnxfit, case):
    model = onnx.load(SUITE / case / "model.onnx")
    inputs, expected = arrays(case, "input", model.graph.input), arrays(case, "output", model.graph.output)
    if case in REFUSED:
        with pytest.raises(Refused, match="|".join(item.op_type for item in model.graph.node)):
            onnxfit.run(model, storable(inputs))
        return
    actual = onnxfit.run(model, storable(inputs))
    if case in RANDOM:
        assert {n: (a.dtype, a.shape) for n, a in actual.items()} == {
            n: (a.dtype, a.shape) for n, a in expected.items()
        }
    else:
        assert_outputs(actual, expected)
    assert_gradients(onnxfit, model, inputs, expected, NOT_DIFFERENTIABLE.get(case, ()))


def test_lists_name_real_cases():
    assert (REFUSED | RANDOM | set(NOT_DIFFERENTIABLE)) <= set(CASES)
