"""Functions, If, Loop, Scan and sequences, on models in ONNX's text form."""

import numpy as np
import onnx
import pytest
from checks import assert_like_onnxruntime
from harness import Refused

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]], np.float32)
FUNCTION = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def parse(body, functions="", opset=18, stored=""):
    """A model from "x" to "y"."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    stored = "int64 zero = {0}, int64 one = {1}, int64 three = {3}, bool yes = {1}, float half = {0.5}" + stored
    model = onnx.parser.parse_model(f"{header} g (float[n,3] x) => (float y) <{stored}> {{ {body} }} {functions}")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def branches(first, second, condition="c"):
    """The first branch must compute "a", and the second "b"."""
    return f"""y = If({condition}) <then_branch = t () => (float[] a) {{ {first} }},
                                    else_branch = e () => (float[] b) {{ {second} }}>"""


POSITIVE = "s = ReduceSum<keepdims=0>(x) c = Greater(s, half) "
TURN = "body = b (int64 i, bool go, float[] v)"
CASES = {
    "functions": parse(
        "a = local.Outer<slope=0.3>(x) b = local.Outer(a, x) y = local.Old(b)",
        f"""{FUNCTION} Outer <slope: float = 0.7> (p, q) => (r) {{ r = local.Inner<a: float = @slope>(p, q) }}
            {FUNCTION} Inner <a, unset> (p, q) => (r) {{
                w = Constant<value = float[3,3] {{1, 2, 0, -1, 0, 1, 0, 1, -2}}>()
                t = Gemm<alpha: float = @unset>(p, w, q) r = LeakyRelu<alpha: float = @a>(t) }}
            {FUNCTION} Old (p) => (r) {{ r = Softmax(p) }}""",
    ),
    "reference_in_subgraph": parse(
        "y = local.F<slope=0.3>(x, yes)",
        f"{FUNCTION} F <slope> (x, c) => (y) {{ {branches('a = LeakyRelu<alpha: float = @slope>(x)', 'b = Neg(x)')} }}",
    ),
    "if_on_data": parse(POSITIVE + branches("a = Mul(x, x)", "b = Tanh(x)")),
    "if_with_nan_in_other_branch": parse(POSITIVE + branches("a = Mul(x, x)", "b = Sqrt(x)")),
    "if_with_bad_index_in_other_branch": parse(
        POSITIVE + "k = Cast<to=7>(s) " + branches("a = Gather(x, one)", "b = Gather(x, k)")
    ),
    "loop_with_scan_output": parse(
        f"""last, y = Loop(three, yes, x) <{TURN} => (bool more, float[] w, float[] out) {{
            more = Less(i, one) w = Mul(v, x) out = Tanh(w) }}>"""
    ),
    "loop_ended_by_data": parse(
        f"""y = Loop(three, yes, x) <{TURN} => (bool more, float[] w) {{
            w = Mul(v, x) s = ReduceSum<keepdims=0>(w) more = Less(s, half) }}>"""
    ),
    "loop_that_fills_a_sequence": parse(
        """parts = SplitToSequence<axis=1, keepdims=0>(x) n = SequenceLength(parts) none = SequenceEmpty()
           all = Loop(n, yes, none) <body = b (int64 i, bool go, seq(float[]) v) => (bool more, seq(float[]) w) {
               more = Identity(go) p = SequenceAt(parts, i) q = Tanh(p) w = SequenceInsert(v, q, zero) }>
           same = Identity(all) y = ConcatFromSequence<axis=-1, new_axis=1>(same)"""
    ),
    "sequences": parse(
        """two = Add(one, one) parts = SplitToSequence<axis=1>(x, two) more = SequenceInsert(parts, x)
           fewer = SequenceErase(more, zero) o = Optional(fewer) got = OptionalGetElement(o)
           mapped = SequenceMap(got, half) <body = b (float[] p, float[] q) => (float[] r) { r = Mul(p, q) }>
           y = ConcatFromSequence<axis=1>(mapped)"""
    ),
    "position_from_data": parse(
        """t = Tanh(x) pair = SequenceConstruct(x, t) s = ReduceSum<keepdims=0>(x) h = Mul(s, half)
           k = Cast<to=7>(h) y = SequenceAt(pair, k)"""
    ),
    "scan_axes_and_directions": parse(
        """start = Gather<axis=1>(x, zero)
           last, y = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[-1], scan_input_directions=[1],
               scan_output_axes=[1], scan_output_directions=[1],
               body = b (float[] v, float[] p) => (float[] w, float[] out) { w = Mul(v, p) out = Tanh(w) }>"""
    ),
    "scan_of_opset_8": parse(
        """start = Gather<axis=1>(x, zero)
           last, y = Scan(lengths, start, x) <num_scan_inputs=1, directions=[1],
               body = b (float v, float p) => (float w, float out) { w = Mul(v, p) out = Tanh(w) }>""",
        opset=8,
        stored=", int64[2] lengths = {3, 2}",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_like_onnxruntime(onnxfit, case):
    # The gradient check stores "x" as a weight, so it passes only if no condition had to be known to compile.
    assert assert_like_onnxruntime(onnxfit, CASES[case], {"x": X}) == ["x"]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("other", ["b = Tanh(x)", "b = Concat<axis=1>(x, x)"])
def test_if_takes_either_branch(onnxfit, sign, other):
    assert_like_onnxruntime(onnxfit, parse(POSITIVE + branches("a = Neg(x)", other)), {"x": sign * X})


def test_branch_that_cannot_lower_is_a_fault_only_when_taken(onnxfit):
    model = parse(POSITIVE + branches("a = Neg(x)", "b = MatMul(x, x)"))
    np.testing.assert_array_equal(onnxfit.run(model, {"x": X})["y"], -X)
    with pytest.raises(Refused, match="cannot multiply"):
        onnxfit.run(model, {"x": -X})


def test_index_is_checked_in_the_branch_taken(onnxfit):
    with pytest.raises(Refused, match="index -7"):
        onnxfit.run(CASES["if_with_bad_index_in_other_branch"], {"x": -3 * X})


def test_loop_of_no_turns(onnxfit):
    body = "more = Identity(go) w = Neg(v) out = Tanh(v)"
    model = parse(f"last, y = Loop(zero, yes, x) <{TURN} => (bool more, float[] w, float[] out) {{ {body} }}>")
    assert onnxfit.run(model, {"x": X})["y"].shape == (0, 2, 3)


def test_function_has_its_own_opset(onnxfit):
    old = '<domain: "local", opset_import: ["": 11]> F (p) => (r) { r = Softmax<axis=0>(p) }'
    assert onnxfit.run(parse("y = local.F(x)", old), {"x": X})["y"].sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "body",
    [
        "a = local.Drop(x, half, yes) b = local.Drop(x, half, yes) y = Concat<axis=0>(a, b)",
        f"""last, y = Loop(three, yes, x) <{TURN} => (bool more, float[] w, float[] out) {{
            more = Identity(go) w = Identity(v) out = Dropout(x, half, yes) }}>""",
    ],
)
def test_each_call_and_turn_draws_its_own_mask(onnxfit, body):
    model = parse(body, f"{FUNCTION} Drop (p, ratio, on) => (r) {{ r = Dropout(p, ratio, on) }}")
    masks = onnxfit.run(model, {"x": np.ones((32, 3), np.float32)})["y"].reshape(-1, 96)
    assert (masks[0] != masks[1]).any()


@pytest.mark.parametrize(
    ("body", "functions", "message"),
    [
        ("y = local.F(x)", f"{FUNCTION} F (p) => (r) {{ r = local.F(p) }}", "calls itself"),
        (
            POSITIVE + "y = local.F(x, c)",
            f"{FUNCTION} F (x, c) => (y) {{ {branches('a = local.F(x, c)', 'b = local.F(x, c)')} }}",
            "calls itself",
        ),
        ("y = local.F(x)", f"{FUNCTION} F (p) => (r) {{ r = local.Unheard(p) }}", "Unheard"),
        ("y = local.F(x, x)", f"{FUNCTION} F (p) => (r) {{ r = Neg(p) }}", "takes 1 inputs"),
        (
            f'y = Loop("", yes, x) <{TURN} => (bool more, float[] w) {{ more = Identity(go) w = Identity(v) }}>',
            "",
            "would unroll",
        ),
        (branches("a = Neg(x)", "b = Neg(x)", "x"), "", "one bool"),
        ("s = SequenceConstruct(x) y = SequenceAt(s, one)", "", "outside a sequence"),
        ("s = SequenceConstruct(x) y = Neg(s)", "", "found a sequence"),
        ("y = SequenceConstruct(x)", "", "found a sequence"),
    ],
)
def test_faults(onnxfit, body, functions, message):
    with pytest.raises(Refused, match=message):
        onnxfit.run(parse(body, functions), {"x": X})
