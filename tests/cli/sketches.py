"""Models in ONNX's text form, for tests that are about a few nodes."""

import numpy as np
import onnx.parser
from models import log_softmax
from onnx import numpy_helper


def sketch(text, **weights):
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]> g ' + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return model


def cross_entropies(logits, labels):
    return -np.take_along_axis(log_softmax(logits), labels[..., None], -1)[..., 0]
