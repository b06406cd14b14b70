"""LoRA on float weights, and adapters. tests/parity compares its steps with PEFT's."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from harness import Refused, declare, make_model, node, run_onnxruntime, weights_of
from models import classified, floats, linear
from onnx import helper
from replica_models import EXACT, TEN_STEPS, assert_same_run, convnet, spreads, tagger

FIXTURE = Path(__file__).parents[1] / "fixtures/adapter-1"
RUN = {"loss": "cross-entropy", "lora": 2, "lora_alpha": 3, "lr": 0.05, "steps": 4, "threads": 1}


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter.safetensors"


def layered(rng, dtype=np.float32):
    """A layer of each form. "plain" is applied twice."""
    nodes = [
        node("MatMul", ["x", "plain"], ["a"], name="/first/MatMul"),
        node("MatMul", ["a", "plain"], ["again"]),
        node("Gemm", ["again", "by_output", "bias"], ["b"], transB=1, alpha=0.5),
        node("Transpose", ["b"], ["columns"]),
        node("Gemm", ["columns", "by_input"], ["c"], transA=1),
        node("Tanh", ["c"], ["active"]),
        node("Transpose", ["turned"], ["upright"]),
        node("MatMul", ["active", "upright"], ["d"]),
        node("MatMul", ["d", "last"], ["y"]),
    ]
    shapes = {"plain": (4, 4), "by_output": (5, 4), "bias": (5,), "by_input": (5, 6), "turned": (7, 6), "last": (7, 3)}
    weights = {name: (floats(rng, *shape) / 2).astype(dtype) for name, shape in shapes.items()}
    return make_model(nodes, [declare("x", ["n", 4], dtype)], [declare("y", ["n", 3], dtype)], weights)


def changes(adapter):
    factors = safetensors.numpy.load_file(adapter)
    names = [name.removesuffix(".lora_A") for name in factors if name.endswith(".lora_A")]
    return {name: 1.5 * factors[name + ".lora_B"] @ factors[name + ".lora_A"] for name in names}


def assert_adapter_gives(onnxfit, model, adapter, data, tuned, tolerance=1e-5):
    """With `run`, and with `merge`."""
    onnx.checker.check_model(tuned, full_check=True)
    outputs = onnxfit.run(model, data, adapter=adapter)
    for name, expected in run_onnxruntime(tuned, data).items():
        np.testing.assert_allclose(outputs[name], expected, atol=tolerance, rtol=tolerance)
    onnxfit("merge", onnxfit.model_file(model), adapter=adapter, out=onnxfit.folder / "merged.onnx")
    assert onnx.load(onnxfit.folder / "merged.onnx") == tuned


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-2)])
def test_every_layer_but_the_last_is_changed_and_merged(onnxfit, rng, adapter, dtype, tolerance):
    model, data = layered(rng, dtype), classified(rng)
    data["x"] = data["x"].astype(dtype)
    tuned = onnxfit.train(model, data, **RUN, adapter_out=adapter)
    assert tuned.graph.node == model.graph.node
    before, after, change = weights_of(model), weights_of(tuned), changes(adapter)
    assert set(change) == {"plain", "by_output", "by_input", "turned"}
    assert all(np.abs(matrix).min() > 0 for matrix in change.values())
    assert list(after) == list(before)
    for name, weight in before.items():
        expected = change[name].T if name in ("plain", "by_input") else change.get(name, 0)
        np.testing.assert_allclose(after[name], weight + expected, atol=tolerance / 10)
    assert_adapter_gives(onnxfit, model, adapter, data, tuned, tolerance)


def test_the_first_step_is_the_full_gradient_projected(onnxfit, rng, adapter):
    model, data = layered(rng), classified(rng)
    slopes = onnxfit.gradients(model, data, loss="cross-entropy")
    options = RUN | {"optimizer": "sgd", "steps": 1, "lora_target": ["first.weight", "by_o*"], "train": "bias"}
    onnxfit.train(model, data, **options, adapter_out=adapter)
    saved = safetensors.numpy.load_file(adapter)
    assert len(saved) == 5
    np.testing.assert_allclose(saved["bias"], weights_of(model)["bias"] - 0.05 * slopes["bias"], atol=1e-6)
    for name, slope in {"plain": slopes["plain"].T, "by_output": slopes["by_output"]}.items():
        np.testing.assert_allclose(saved[name + ".lora_B"], -0.05 * 1.5 * slope @ saved[name + ".lora_A"].T, atol=1e-6)


def test_a_tied_table_keeps_its_rows(onnxfit, rng, adapter):
    nodes = [
        node("Gather", ["table", "input_ids"], ["rows"]),
        node("Transpose", ["table"], ["projection"]),
        node("MatMul", ["rows", "projection"], ["y"]),
    ]
    inputs, outputs = [declare("input_ids", ["n", 5], np.int64)], [declare("y", ["n", 5, 9])]
    model, data = (
        make_model(nodes, inputs, outputs, {"table": floats(rng, 9, 4)}),
        {"input_ids": rng.integers(9, size=(6, 5))},
    )
    tuned = onnxfit.train(model, data, **RUN | {"loss": "next-token"}, adapter_out=adapter)
    table = weights_of(model)["table"]
    np.testing.assert_array_equal(weights_of(tuned)["table"], table)
    expected = table[data["input_ids"]] @ (table + changes(adapter)["table"]).T
    np.testing.assert_allclose(run_onnxruntime(tuned, data)["y"], expected, atol=1e-5)
    assert_adapter_gives(onnxfit, model, adapter, data, tuned)


def test_both_branches_of_an_if_share_the_factors(onnxfit, rng, adapter):
    def branch(activation):
        nodes = [node("MatMul", ["x", "w"], ["z"]), node(activation, ["z"], ["a"]), node("MatMul", ["a", "v"], ["r"])]
        return helper.make_graph(nodes, activation, [], [declare("r", ["n", 3])])

    choice = node("If", ["flag"], ["y"], then_branch=branch("Tanh"), else_branch=branch("Relu"))
    inputs, weights = (
        [declare("x", ["n", 4]), declare("flag", [], bool)],
        {"w": floats(rng, 4, 5), "v": floats(rng, 5, 3)},
    )
    model, data = make_model([choice], inputs, [declare("y", ["n", 3])], weights), classified(rng)
    tuned = onnxfit.train(model, data | {"flag": np.array(True)}, **RUN, adapter_out=adapter)
    assert list(changes(adapter)) == ["w"]
    assert tuned.graph.node == model.graph.node
    assert_adapter_gives(onnxfit, model, adapter, data | {"flag": np.array(False)}, tuned)


def test_an_adapter_brings_its_head_and_trains_further(onnxfit, rng, adapter, tmp_path):
    model, data = layered(rng), classified(rng)
    options = {"optimizer": "sgd", "lr": 0.1, "threads": 1, "no_shuffle": True}
    new = {"lora": 2, "head": "classifier:5"}
    unbroken = onnxfit.train(model, data, **options, **new, steps=5)
    losses = onnxfit.losses
    onnxfit(
        "train", tmp_path / "model.onnx", data=tmp_path / "data.npz", **options, **new, steps=2, adapter_out=adapter
    )
    assert onnxfit.eval(model, data, loss="cross-entropy", adapter=adapter)["loss"] == pytest.approx(losses[2], 1e-5)
    assert onnxfit.train(model, data, **options, steps=3, adapter=adapter, adapter_out=tmp_path / "next") == unbroken
    assert_adapter_gives(onnxfit, model, tmp_path / "next", data, unbroken)
    with pytest.raises(Refused, match="its own head"):
        onnxfit.train(model, data, adapter=adapter, head="classifier:5")
    for outputs in [{"adapter_out": adapter}, {"adapter_out": tmp_path / "new", "out": tmp_path / "new"}]:
        with pytest.raises(Refused, match="would overwrite"):
            onnxfit.train(model, data, adapter=adapter, **outputs)


def test_an_adapter_brings_batch_norms_statistics(onnxfit, adapter):
    model, data = convnet(np.float32)
    assert_adapter_gives(onnxfit, model, adapter, data, onnxfit.train(model, data, **RUN, adapter_out=adapter), 1e-4)


def test_no_plan_changes_the_result_and_a_run_resumes(onnxfit, tmp_path):
    common = TEN_STEPS | EXACT | {"lora": 2, "lora_target": ["up", "down"], "dropout": 0.1}
    assert_same_run(onnxfit, *tagger(), common, spreads([3], ["weights"], accumulate=2, recompute="all"))
    saved = {"checkpoint": tmp_path / "saved", "resume": True}
    onnxfit.train(*tagger(), **common | {"steps": 4}, **saved)
    assert onnxfit.train(*tagger(), **common, **saved) == onnxfit.train(*tagger(), **common)


def test_a_version_1_adapter_still_opens(onnxfit):
    with np.load(FIXTURE / "data.npz") as data:
        outputs = onnxfit.run(FIXTURE / "model.onnx", FIXTURE / "data.npz", adapter=FIXTURE / "adapter.safetensors")
        np.testing.assert_allclose(outputs["logits"], data["expected"], atol=1e-5)


def test_bad_adapters_are_refused(onnxfit, rng, adapter, tmp_path):
    model, data = layered(rng), classified(rng)
    onnxfit.train(model, data, **RUN, adapter_out=adapter)
    good = adapter.read_bytes()
    for contents, base, message in [
        (good, layered(rng), "trained on other weights"),
        (good, linear(rng), "no place for"),
        (good[:-9], model, "cut short"),
        (good[:-1] + bytes([good[-1] ^ 1]), model, "checksum"),
        (good.replace(b'"version":"1"', b'"version":"2"'), model, "version 2"),
        (safetensors.numpy.save(data), model, "not an adapter"),
        ((tmp_path / "data.npz").read_bytes(), model, "not an adapter"),
    ]:
        adapter.write_bytes(contents)
        with pytest.raises(Refused, match=message):
            onnxfit.run(base, data, adapter=adapter)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": 0}, "a rank from 1"),
        ({"lora": 2, "lora_target": "bias"}, 'matches no linear layer.*"first.weight"'),
        ({"lora_alpha": 4}, "must be used with --lora"),
        ({"adapter_out": "adapter"}, "must be used with --lora"),
    ],
)
def test_bad_options(onnxfit, rng, options, message):
    with pytest.raises(Refused, match=message):
        onnxfit.train(layered(rng), classified(rng), loss="cross-entropy", **options)
