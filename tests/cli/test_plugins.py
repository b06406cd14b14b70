"""Operators of the user's own, and the C interface that they share with programs."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import BINARY, Refused, declare, make_model, node, run_onnxruntime
from models import floats
from replica_models import assert_same_weights, spreads

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = Path(BINARY).parents[1] / "lib/libonnxfit_c.so"
RUN = {"loss": "cross-entropy", "lr": 0.05, "steps": 5, "batch_size": 7}

# y = gain * x, where the gain is a weight. A text attribute is its complaint.
GAIN = """
#include <onnxfit/c.h>
#define EACH for (int64_t i = 0, w = n->inputs[1].shape[0]; i < n->inputs[0].shape[0] * w; ++i)
#define AT(array) ((float*)(array).data)
static const char* infer(const onnxfit_node* n, onnxfit_type* t) {
  *t = (onnxfit_type){"float32", 2, {n->inputs[0].shape[0], n->inputs[0].shape[1]}};
  return 0;
}
static const char* forward(const onnxfit_node* n) {
  EACH AT(n->outputs[0])[i] = AT(n->inputs[0])[i] * AT(n->inputs[1])[i % w];
  return n->attribute_count > 0 && n->attributes[0].text ? n->attributes[0].text : 0;
}
static const char* backward(const onnxfit_node* n, const onnxfit_array* dy, const onnxfit_array* dx) {
  EACH AT(dx[0])[i] = AT(dy[0])[i] * AT(n->inputs[1])[i % w], AT(dx[1])[i % w] += AT(dy[0])[i] * AT(n->inputs[0])[i];
  return 0;
}
const onnxfit_operator* onnxfit_operators_1(size_t* count) {
  static const onnxfit_operator all[] = {{"example", "Gain", infer, forward, backward, 1},
                                         {"example", "Unpromised", infer, forward, backward, 0},
                                         {"example", "OneWay", infer, forward, 0, 1}};
  return *count = 3, all;
}
"""


def compiled(source, target, *more):
    flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", f"-I{ROOT}/include"]
    subprocess.run(["cc", *flags, source, "-o", target, *more], check=True)
    return target


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "gain.c").write_text(GAIN)
    sources = ROOT / "examples/c/leaky_relu.c", folder / "gain.c"
    return [compiled(source, folder / f"{source.stem}.so", "-shared", "-fPIC") for source in sources]


def net(op, domain="", **attributes):
    rng = np.random.default_rng(0)
    weights = {"w": floats(rng, 4, 6), "v": floats(rng, 6, 3), "gain": floats(rng, 6)}
    middle = node(op, ["h"] if op == "LeakyRelu" else ["h", "gain"], ["a"], domain=domain, name="own", **attributes)
    nodes = [node("MatMul", ["x", "w"], ["h"]), middle, node("MatMul", ["a", "v"], ["y"])]
    model = make_model(nodes, [declare("x", ["n", 4])], [declare("y", ["n", 3])], weights, domains={"example": 1})
    return model, {"x": floats(rng, 20, 4), "labels": rng.integers(3, size=20)}


@pytest.mark.parametrize(("own", "built_in"), [("LeakyRelu", "LeakyRelu"), ("Gain", "Mul"), ("Unpromised", "Mul")])
def test_it_trains_to_the_weights_of_the_built_in_operator(onnxfit, plugins, own, built_in):
    attributes = {"alpha": 0.2} if own == "LeakyRelu" else {}
    expected = onnxfit.train(*net(built_in, **attributes), **RUN)
    model, data = net(own, "example", **attributes)
    for more in [{}, {"device": "reference"}, {"recompute": "all"}, *spreads([3], ["weights"])]:
        tuned = onnxfit.train(model, data, **RUN, plugin=plugins, **more)
        assert_same_weights(tuned, expected, 1e-5)
        assert tuned.graph.node == model.graph.node
    scores = onnxfit.inspect(model, plugin=plugins)["signature"]["scores"]
    assert scores["independent"] is (None if own == "Unpromised" else True)


def test_a_model_cannot_name_one(onnxfit, plugins):
    model, data = net("LeakyRelu", "example", plugin=str(plugins[0]), operator=1)
    onnx.helper.set_model_props(model, {"plugin": str(plugins[0]), "onnxfit.plugin": str(plugins[0])})
    with pytest.raises(Refused, match=r"not supported: example\.LeakyRelu.*--plugin"):
        onnxfit.train(model, data, **RUN)


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("LeakyRelu", {"beta": 1.0}, '"own": its plugin refuses it: its only attribute'),
        ("Gain", {"complaint": "out of order"}, '"own": its plugin failed: out of order'),
        ("OneWay", {}, '"own": its plugin has no `backward`'),
    ],
)
def test_a_plugins_complaints_name_the_node(onnxfit, plugins, op, attributes, message):
    with pytest.raises(Refused, match=message):
        onnxfit.train(*net(op, "example", **attributes), **RUN, plugin=plugins)


@pytest.mark.parametrize(("path", "message"), [("libm.so.6", "did not load"), (LIBRARY, "does not define")])
def test_what_is_no_plugin(onnxfit, path, message):
    with pytest.raises(Refused, match=message):
        onnxfit.train(*net("LeakyRelu"), **RUN, plugin=path)


def assert_learns_in_c(folder, library):
    """The example finds the line behind its samples."""
    weights = {"w": np.float32([[0.13], [-0.21], [0.37], [0.04]]), "b": np.float32([0.5])}
    nodes = [node("Gemm", ["x", "w", "b"], ["y"])]
    onnx.save(make_model(nodes, [declare("x", ["n", 4])], [declare("y", ["n", 1])], weights), folder / "line.onnx")
    program = compiled(ROOT / "examples/c/learn.c", folder / "learn", library, f"-Wl,-rpath,{library.parent}")
    subprocess.run([program, "line.onnx", "tuned.onnx"], cwd=folder, check=True, capture_output=True)
    found = run_onnxruntime(onnx.load(folder / "tuned.onnx"), {"x": np.eye(4, dtype="f")})["y"]
    np.testing.assert_allclose(found[:, 0], [2, 1, 1, -1], atol=0.02)
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library], text=True).split()
    assert symbols and all(name.startswith("onnxfit_") for name in symbols)


def test_a_c99_program_learns_from_memory(tmp_path):
    assert_learns_in_c(tmp_path, LIBRARY)


def test_c_saves_to_memory_and_reports_faults_by_status(tmp_path):
    c, handle, saved, size = ctypes.CDLL(LIBRARY), ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t()
    c.onnxfit_message.restype = ctypes.c_char_p

    def opened(content, *flags):
        options = (ctypes.c_char_p * (len(flags) + 1))(*flags)
        status = c.onnxfit_open_memory(content, ctypes.c_size_t(len(content)), options, ctypes.byref(handle))
        return status, c.onnxfit_message().decode()

    model = net("Mul")[0]
    assert opened(model.SerializeToString(), b"--loss=mse") == (0, "")
    assert c.onnxfit_save_memory(handle, ctypes.byref(saved), ctypes.byref(size)) == 0
    assert onnx.load_from_string(ctypes.string_at(saved, size.value)).graph == model.graph
    assert (c.onnxfit_step(handle, None, ctypes.c_size_t(1), None), c.onnxfit_message()) == (1, b"`arrays` is NULL")
    c.onnxfit_close(handle)
    assert opened(model.SerializeToString(), b"--lr=fast") == (1, '--lr must be a number, not "fast"')
    assert opened(b"no model")[0] == 1 and not handle
    onnx.save(model, tmp_path / "outside.onnx", save_as_external_data=True, size_threshold=0)
    assert "must be opened by its path" in opened((tmp_path / "outside.onnx").read_bytes())[1]
