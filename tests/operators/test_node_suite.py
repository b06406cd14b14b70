"""ONNX's own node tests. A case passes, gradients included, or is listed in refused/ and is refused by name."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from checks import assert_gradients, assert_outputs, storable
from harness import Refused, run_onnxruntime
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

NEWEST_OPSET = 29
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
    """Only the operators of ONNX's released domains, and only plain tensors in and out."""
    values = [*model.graph.input, *model.graph.output]
    return all(item.domain in ("", "ai.onnx", "ai.onnx.ml") for item in model.graph.node) and all(
        value.type.tensor_type.elem_type in PLAIN_TYPES for value in values
    )


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Some cases overflow on purpose.
    CASES = {case.name: case for case in collect_testcases(None) if is_in_scope(case.model)}
REFUSED = {words[0] for words in listed("refused")}
# Cases whose expected outputs are one particular generator's random numbers.
RANDOM = {words[0] for words in listed("random")}
# Cases in which ONNX Runtime disagrees with ONNX's reference. A tuned model runs there, so it decides.
DISPUTED = {words[0] for words in listed("disputed")}
# A case, then the inputs in which it has no gradient at these values.
NOT_DIFFERENTIABLE = {words[0]: words[1:] for words in listed("not_differentiable")}


def arrays(values, declared):
    return {
        port.name: numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)
        for port, value in zip(declared, values, strict=True)
    }


@pytest.mark.parametrize("case", sorted(CASES))
def test_node(onnxfit, case):
    model, (given, results) = CASES[case].model, CASES[case].data_sets[0]
    inputs, expected = arrays(given, model.graph.input), arrays(results, model.graph.output)
    if case in DISPUTED:
        model.ir_version = 10
        expected = run_onnxruntime(model, inputs)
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
    assert (REFUSED | RANDOM | DISPUTED | set(NOT_DIFFERENTIABLE)) <= set(CASES)


def test_the_suite_is_whole():
    assert len(CASES) > 1500
    assert max(opset.version for case in CASES.values() for opset in case.model.opset_import) == NEWEST_OPSET
