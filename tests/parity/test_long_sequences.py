"""Attention in real exports stores nothing that grows with the square of the length."""

import numpy as np
import pytest
import zoo
from test_model_zoo import export, pretrained


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_memory_grows_linearly_with_the_length(onnxfit, tmp_path, exporter):
    path = export(pretrained(zoo.llama), tmp_path / "exported.onnx", dynamo=exporter == "dynamo")

    def activations(length, **options):
        arrays = dict.fromkeys(["input_ids", "attention_mask", "labels"], np.ones((2, length), np.int64))
        return onnxfit.plan(path, arrays, loss="next-token", **options)["memory"]["activations"]

    assert activations(8192) <= 8.1 * activations(1024)
    assert activations(8192, dropout=0.1) <= 8.1 * activations(1024, dropout=0.1)
