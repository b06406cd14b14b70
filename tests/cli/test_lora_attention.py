"""LoRA inside fused attention, and on the parts of a fused QKV weight."""

import numpy as np
import pytest
import safetensors.numpy
from harness import Refused, declare, make_model, node, run_onnxruntime, weights_of
from models import floats

WIDTH, HEADS, TOKENS = 12, 3, 5
THIRDS = "q" * 12 + "k" * 12 + "v" * 12
BY_HEAD = "qqqqkkkkvvvv" * 3
GROUPED = "q" * 24 + "k" * 8 + "v" * 8
NAME = "layers.0.qkv_proj.weight"


def microsoft(operator, inputs, outputs=("y",), **attributes):
    return node(operator, inputs, outputs, domain="com.microsoft", num_heads=HEADS, **attributes)


def spelt_out(*cut):
    """`cut` makes q, k and v of the projection."""
    return [
        node("MatMul", ["x", NAME], ["product"]),
        node("Add", ["product", "bias"], ["all"]),
        *cut,
        node("Einsum", ["q", "k"], ["scores"], equation="...qd,...kd->...qk"),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "v"], ["y"]),
    ]


def integers(name, values):
    return node("Constant", [], [name], **{"value_ints" if isinstance(values, list) else "value_int": values})


def reshaped(shape, perm):
    return [
        integers("shape", shape),
        node("Reshape", ["all", "shape"], ["r"]),
        node("Transpose", ["r"], ["t"], perm=perm),
    ]


SLICES = [
    *(integers(f"at{i}", [i]) for i in (-1, 0, 12, 24, 99)),
    *(
        node("Slice", ["all", f"at{a}", f"at{b}", "at-1"], [p])
        for p, a, b in [("v", 24, 99), ("q", 0, 12), ("k", 12, 24)]
    ),
]
PICKS = [*(integers(f"at{i}", i) for i in range(3)), *(node("Gather", ["t", f"at{i}"], ["qkv"[i]]) for i in range(3))]
# The role of each column of the weight, and the nodes.
FORMS = {
    "Attention": (THIRDS, [microsoft("Attention", ["x", NAME, "bias"])]),
    "Attention with narrow values": (
        "q" * 12 + "k" * 12 + "v" * 6,
        [microsoft("Attention", ["x", NAME, "bias"], qkv_hidden_sizes=[12, 12, 6])],
    ),
    "GroupQueryAttention": (
        GROUPED,
        [
            node("MatMul", ["x", NAME], ["all"]),
            node("Cast", ["last"], ["lengths"], to=6),
            integers("tokens", TOKENS),
            node("Cast", ["tokens"], ["total"], to=6),
            microsoft(
                "GroupQueryAttention", ["all", "", "", "", "", "lengths", "total"], ["y", "k", "v"], kv_num_heads=1
            ),
        ],
    ),
    "Split": (THIRDS, spelt_out(node("Split", ["all"], ["q", "k", "v"], axis=2))),
    "keys first": ("k" * 12 + "v" * 12 + "q" * 12, spelt_out(node("Split", ["all"], ["k", "v", "q"], axis=-1))),
    "Slice": (THIRDS, spelt_out(*SLICES)),
    "timm": (THIRDS, spelt_out(*reshaped([0, 0, 3, HEADS, 4], [2, 0, 3, 1, 4]), *PICKS)),
    "Bloom": (BY_HEAD, spelt_out(*reshaped([0, 0, HEADS, 3, 4], [3, 0, 2, 1, 4]), *PICKS)),
    "NeoX": (
        BY_HEAD,
        spelt_out(*reshaped([0, 0, -1, 12], [0, 2, 1, 3]), node("Split", ["t"], ["q", "k", "v"], axis=3)),
    ),
}
STEP = {"loss": "output:y", "optimizer": "sgd", "lr": 0.5, "lora": 2, "lora_alpha": 3}


def attention(rng, roles, nodes):
    weights = {NAME: floats(rng, WIDTH, len(roles)) / 3, "bias": floats(rng, len(roles))}
    inputs = [declare("x", ["n", TOKENS, WIDTH]), declare("last", ["n"], np.int64)]
    model = make_model(nodes, inputs, [declare("y", None)], weights, domains={"com.microsoft": 1})
    return model, {"x": floats(rng, 4, TOKENS, WIDTH), "last": np.full(4, TOKENS - 1)}


def factors(onnxfit, model, data, **options):
    path = onnxfit.folder / "adapter.safetensors"
    tuned = onnxfit.train(model, data, **STEP, **options, adapter_out=path)
    saved = safetensors.numpy.load_file(path)
    np.testing.assert_allclose(
        onnxfit.run(model, data, adapter=path)["y"], run_onnxruntime(tuned, data, optimise=False)["y"], atol=1e-5
    )
    return tuned, {name[:-7]: (a, saved[name[:-1] + "B"]) for name, a in saved.items() if name.endswith("_A")}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("targets", [[], ["*layers.0.q_proj*", "*v_proj*"]], ids=["whole", "parts"])
def test_the_first_step_is_each_parts_gradient_projected(onnxfit, rng, form, targets):
    roles = np.array(list(FORMS[form][0]))
    model, data = attention(rng, *FORMS[form])
    gradient, expected = onnxfit.gradients(model, data, loss="output:y")[NAME], weights_of(model)[NAME].copy()
    tuned, saved = factors(onnxfit, model, data, lora_target=targets)
    parts = {f"{NAME}.{role}": roles == role for role in "qv"} if targets else {NAME: roles != ""}
    assert set(saved) == set(parts)
    for name, columns in parts.items():
        a, b = saved[name]
        np.testing.assert_allclose(b, -0.5 * 1.5 * gradient[:, columns].T @ a.T, atol=1e-6)
        expected[:, columns] += 1.5 * (b @ a).T
    np.testing.assert_allclose(weights_of(tuned)[NAME], expected, atol=1e-6)
    assert tuned.graph.node == model.graph.node


@pytest.mark.parametrize(
    ("globs", "endings"),
    [
        (["*qkv_proj*"], [""]),
        (["*proj*"], [""]),
        (["*key*"], [".k"]),
        (["*_lin*"], [".k", ".q", ".v"]),
        (["*query*", "*"], [""]),
    ],
)
def test_which_parts_a_glob_means(onnxfit, rng, globs, endings):
    _, saved = factors(onnxfit, *attention(rng, *FORMS["Split"]), lora_target=globs)
    assert sorted(saved) == [NAME + ending for ending in endings]


def test_gates_are_no_queries(onnxfit, rng):
    nodes = [
        node("MatMul", ["x", NAME], ["all"]),
        node("Split", ["all"], [*"abc"], axis=2),
        node("Sum", [*"abc"], ["y"]),
    ]
    with pytest.raises(Refused, match="matches no linear layer"):
        onnxfit.train(*attention(rng, THIRDS, nodes), **STEP, lora_target="*q_proj*")


@pytest.mark.parametrize("form", ["Attention", "NeoX"])
def test_parts_of_a_quantised_weight_stay_as_nodes(onnxfit, rng, form):
    roles, nodes = FORMS[form]
    model, data = attention(rng, roles, [node("DequantizeLinear", ["steps", "scale"], [NAME]), *nodes])
    stored = {"steps": rng.integers(-9, 9, (WIDTH, 36), np.int8), "scale": np.float32(0.05), "bias": floats(rng, 36)}
    model = make_model(model.graph.node, model.graph.input, model.graph.output, stored, domains={"com.microsoft": 1})
    tuned, saved = factors(onnxfit, model, data, lora_target=["*q_proj*", "*v_proj*"])
    assert sorted(saved) == ["steps.q", "steps.v"]
    expected = stored["steps"] * stored["scale"]
    for role in "qv":
        a, b = saved[f"steps.{role}"]
        expected[:, np.array(list(roles)) == role] += 1.5 * (b @ a).T
    merged = attention(rng, roles, nodes)[0]
    for tensor, value in zip(merged.graph.initializer, [expected, stored["bias"]], strict=True):
        tensor.raw_data = value.tobytes()
    np.testing.assert_allclose(onnxfit.run(tuned, data)["y"], run_onnxruntime(merged, data)["y"], atol=1e-5)
