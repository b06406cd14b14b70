"""Quantised weights: what they compute, LoRA over them, and their memory."""

import numpy as np
import onnx
import pytest
import safetensors.numpy
from harness import Refused, declare, make_model, node, run_onnxruntime
from models import floats, log_softmax
from onnx import TensorProto, helper, numpy_helper
from replica_models import spreads

RUN = {"loss": "cross-entropy", "lora": 2, "optimizer": "sgd", "lr": 0.1, "steps": 3, "threads": 1}


def stored(**arrays):
    return [numpy_helper.from_array(array, name) for name, array in arrays.items()]


def scales(rng, *shape):
    return rng.uniform(0.02, 0.05, shape).astype(np.float32)


def int8(rng, x, y, inputs, outputs):
    w, s = f"{y}_w", f"{y}_s"
    tensors = stored(**{w: rng.integers(-9, 9, (outputs, inputs), np.int8), s: scales(rng, outputs)})
    return [node("DequantizeLinear", [w, s], [f"{y}_f"], axis=0), node("Gemm", [x, f"{y}_f"], [y], transB=1)], tensors


def int4(rng, x, y, inputs, outputs, code=TensorProto.INT4):
    def packed(name, *shape):
        return helper.make_tensor(name, code, shape, rng.bytes(-(-shape[0] * shape[1] // 2)), raw=True)

    blocks = -(-inputs // 16)
    tensors = [packed(f"{y}_w", inputs, outputs), *stored(**{f"{y}_s": scales(rng, blocks, outputs)})]
    tensors.append(packed(f"{y}_z", blocks, outputs))
    expand = node("DequantizeLinear", [tensor.name for tensor in tensors], [f"{y}_f"], axis=0, block_size=16)
    return [expand, node("MatMul", [x, f"{y}_f"], [y])], tensors


def uint4(*arguments):
    return int4(*arguments, TensorProto.UINT4)


def n_bits(rng, x, y, inputs, outputs, bits=4, zero_points=None):
    blocks = -(-inputs // 16)
    arrays = {"w": rng.integers(256, size=(outputs, blocks, 2 * bits), dtype=np.uint8)}
    arrays["s"] = scales(rng, outputs * blocks) / (16 if bits == 8 else 1)
    if zero_points == "packed":
        arrays["z"] = rng.integers(256, size=outputs * -(-blocks * bits // 8), dtype=np.uint8)
    elif zero_points == "float":
        arrays["z"] = 8 + floats(rng, outputs * blocks)
    tensors = stored(**{f"{y}_{name}": array for name, array in arrays.items()})
    sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": 16, "domain": "com.microsoft"}
    return [node("MatMulNBits", [x, *(tensor.name for tensor in tensors)], [y], **sizes)], tensors


def stack(rng, layer, widths, **options):
    """Quantised layers with Tanh between them. As exporters do, it dequantises all weights first."""
    nodes, tensors = [], []
    for i in range(1, len(widths)):
        more_nodes, more_tensors = layer(
            rng, f"a{i - 1}" if i > 1 else "x", f"z{i}", widths[i - 1], widths[i], **options
        )
        nodes += [*more_nodes, node("Tanh", [f"z{i}"], [f"a{i}"])]
        tensors += more_tensors
    nodes = sorted(nodes[:-1], key=lambda each: each.op_type != "DequantizeLinear")
    ports = [declare("x", ["n", widths[0]])], [declare(f"z{len(widths) - 1}", ["n", widths[-1]])]
    model = make_model(nodes, *ports, opset=21, domains={"com.microsoft": 1})
    model.graph.initializer.extend(tensors)
    return model


def logits_of(model, data):
    # Unoptimised, or ONNX Runtime would quantise the activations too.
    return next(iter(run_onnxruntime(model, data, optimise=False).values()))


@pytest.fixture
def data(rng):
    return {"x": floats(rng, 8, 37), "labels": rng.integers(3, size=8)}


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (uint4, {}),
        (n_bits, {"zero_points": "packed"}),
        (n_bits, {"zero_points": "float"}),
        (n_bits, {"bits": 8, "zero_points": "packed"}),
        (n_bits, {"bits": 2}),
    ],
)
def test_other_packings_match_onnx_runtime(onnxfit, rng, data, layer, options):
    model = stack(rng, layer, [37, 5], **options)
    np.testing.assert_allclose(onnxfit.run(model, data)["z1"], logits_of(model, data), atol=1e-5)


@pytest.mark.parametrize("layer", [int8, int4, n_bits])
def test_lora_trains_as_on_the_float_weights_and_stays_beside_them(onnxfit, data, layer):
    widths = [37, 32, 19, 3]
    model = stack(np.random.default_rng(1), layer, widths)
    tuned = onnxfit.train(model, data, **RUN, profile=True)
    assert "LoRA stays as nodes beside 2" in onnxfit.stderr
    assert onnxfit.oracle_calls() == 0
    onnx.checker.check_model(tuned, full_check=True)
    assert tuned.graph.initializer[: len(model.graph.initializer)] == list(model.graph.initializer)
    losses = onnxfit.losses
    onnxfit.train(model, data, **RUN, **spreads([2], ["weights"], recompute="all")[0])
    np.testing.assert_allclose(onnxfit.losses, losses, rtol=1e-5)

    # The same seed gives the same weights, and an identity matrix shows them.
    again, weights = np.random.default_rng(1), {}
    for i in (1, 2, 3):
        weights[f"w{i}"] = logits_of(
            stack(again, layer, widths[i - 1 : i + 1]), {"x": np.eye(widths[i - 1], dtype="f")}
        )
    nodes = [node("MatMul", ["x", "w1"], ["z1"]), node("Tanh", ["z1"], ["a1"]), node("MatMul", ["a1", "w2"], ["z2"])]
    nodes += [node("Tanh", ["z2"], ["a2"]), node("MatMul", ["a2", "w3"], ["z3"])]
    expected = onnxfit.train(make_model(nodes, model.graph.input, model.graph.output, weights), data, **RUN)
    np.testing.assert_allclose(losses, onnxfit.losses, rtol=1e-5)
    np.testing.assert_allclose(logits_of(tuned, data), logits_of(expected, data), atol=1e-5)


@pytest.mark.parametrize("layer", [int4, n_bits])
def test_a_head_external_data_and_a_second_round(onnxfit, rng, data, layer, tmp_path):
    onnx.save(stack(rng, layer, [37, 32, 9]), tmp_path / "base.onnx", save_as_external_data=True, size_threshold=0)
    first = onnxfit.train(tmp_path / "base.onnx", data, **RUN, head="classifier:3")
    assert "replaces the model's last layer" in onnxfit.stderr
    onnxfit.train(first, data, **RUN, out=tmp_path / "second.onnx", adapter_out=tmp_path / "adapter")
    assert onnxfit.losses[0] == pytest.approx(
        -log_softmax(logits_of(first, data))[range(8), data["labels"]].mean(), 1e-5
    )
    assert sorted(safetensors.numpy.load_file(tmp_path / "adapter")) == ["z1_w_2.lora_A", "z1_w_2.lora_B"]


@pytest.mark.parametrize(("layer", "bits"), [(int8, 8), (int4, 6.5), (n_bits, 6)])
@pytest.mark.parametrize("recompute", ["none", "all"])
def test_no_weight_is_expanded(onnxfit, rng, layer, bits, recompute):
    data = {"x": floats(rng, 2, 512), "labels": np.zeros(2, int)}
    memory = onnxfit.plan(stack(rng, layer, [512] * 13), data, **RUN, recompute=recompute)["memory"]
    assert memory["weights"] + memory["constants"] < 1.1 * 12 * 512 * 512 * bits / 8
    assert memory["activations"] < 512 * 512 * 4 * 1.5


def test_inspect_shows_levels_as_weights_and_scales_as_fixed(onnxfit, rng):
    tensors = onnxfit.inspect(stack(rng, int4, [37, 3]), train="*")["tensors"]
    assert [(each["dtype"], each["shape"], each["trainable"], each["bits"]) for each in tensors] == [
        ("int4", [37, 3], True, 4),
        ("float32", [3, 3], False, 0),
        ("int4", [3, 3], False, 0),
    ]


@pytest.mark.parametrize(("layer", "options"), [(int4, {}), (n_bits, {"zero_points": "packed"}), (n_bits, {"bits": 2})])
def test_packed_levels_train_and_are_packed_again(onnxfit, rng, data, layer, options):
    model = stack(rng, layer, [37, 32, 3], **options)
    run = {"loss": "cross-entropy", "lr": 0.01, "eval_data": onnxfit.data_file(data, "held.npz")}
    assert onnxfit.train(model, data, **run | {"lr": 0}).graph.initializer == model.graph.initializer
    assert "No weight has moved half a level" in onnxfit.stderr
    tuned = onnxfit.train(model, data, **run, steps=20)
    loss = -log_softmax(logits_of(tuned, data))[range(8), data["labels"]].mean()
    assert loss == pytest.approx(onnxfit.log[-1]["eval_loss"], 1e-4)
    assert loss < 0.7 * onnxfit.losses[0]
    assert tuned.ByteSize() == model.ByteSize()


@pytest.mark.parametrize(("name", "value"), [("bits", 3), ("N", 4), ("N", -1), ("K", 36), ("block_size", 0)])
def test_attributes_that_do_not_fit_are_refused(onnxfit, rng, data, name, value):
    model = stack(rng, n_bits, [37, 3])
    next(each for each in model.graph.node[0].attribute if each.name == name).i = value
    with pytest.raises(Refused, match='MatMulNBits "z1"'):
        onnxfit.run(model, data)
