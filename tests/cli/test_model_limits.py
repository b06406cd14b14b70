"""Models that are malformed, or small and explosive. Each is refused by name, within the caps."""

import numpy as np
import pytest
from capped import X, parse, refusal
from harness import declare, make_model, node
from models import floats, linear
from onnx import TensorProto

ONES = np.ones((4, 4), np.float32)
BODY = "body = b (int64 i, bool go, float[] v) => (bool more, float[] w)"
VAST = "vast = ConstantOfShape(shape) "
# Makes the model's shapes depend on the value of "a".
NEEDED = " s = ReduceSum<keepdims=0>(a) k = Cast<to=7>(s) y = CumSum(x, k)"


def calls(levels, body):
    """F0 is a Neg, and each further function has this body, in which F is the one before."""
    rest = [f"F{i + 1} <g> (p) => (r) {{ {body.replace('F', f'local.F{i}')} }}" for i in range(levels)]
    return ["F0 <g> (p) => (r) { r = Neg(p) }", *rest]


def repeated(step, times):
    """From "t0" to "a". The step's operand is #."""
    return " ".join(f"t{i + 1} = {step.replace('#', f't{i}')}" for i in range(times)) + f" a = Identity(t{times})"


def field(number, payload):
    """One field of a Protocol Buffers message, for files that the library would not write."""
    size, length = len(payload), b""
    while size >= 128:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + payload


PASSED_TWICE = """r = F<g = twice () => (float[] q) {
    q = If<then_branch: graph = @g, else_branch: graph = @g>(p) }>(p)"""
EXPLOSIONS = {
    "a cycle": (parse("a = Neg(y) y = Neg(a)"), "depends on a cycle"),
    "a cycle through a branch": (
        parse("y = If<then_branch = t () => (float[] a) { a = Neg(y) }>(x)"),
        "depends on a cycle",
    ),
    "a weight that is also a result": (parse("w = Neg(x) y = Neg(w)", w=ONES), 'defines "w" a second time'),
    "mutual recursion": (
        parse("y = local.F(x)", ["F (p) => (r) { r = local.G(p) }", "G (p) => (r) { r = local.F(p) }"]),
        'function "F" calls itself',
    ),
    "deep calls": (parse("y = local.F64(x)", calls(64, "r = F(p)")), "nest more than 64 deep"),
    "calls that double": (parse("y = local.F40(x)", calls(40, "q = F(p) r = F(q)")), "more than 2000000 nodes"),
    "graph attributes that double": (parse("y = local.F25(x)", calls(25, PASSED_TWICE)), "more than 2000000 nodes"),
    "a long name in many calls": (
        parse(f"{'n' * 100_000} = local.F16(x) y = Neg(x)", calls(16, "q = F(p) r = F(q)")),
        "more than 2000000 nodes",
    ),
    "a long loop": (
        parse(f'y = Loop(n, "", x) <{BODY} {{ more = Identity(go) w = Identity(v) }}>', n=2**40),
        "more than 10000 steps",
    ),
    "a long loop of many nodes": (
        parse(
            f'y = Loop(n, "", x) <{BODY} {{ more = Identity(go) w = RandomUniformLike(v) t0 = Neg(v) '
            f"{repeated('Neg(#)', 1000)} }}>",
            n=9999,
        ),
        "more than 2000000 nodes",
    ),
    "a long range": (parse("y = Range(a, b, c)", a=0, b=2**27 + 1, c=1), "the most is 134217728"),
    "a vast constant": (parse(VAST + "y = ReduceSum(vast)", shape=[2**20, 2**20]), "more than 68719476736 elements"),
    "a vast expansion": (parse("y = Expand(x, shape)", shape=[2**31, 2**31, 2, 4]), "not a possible shape"),
    "many axes": (parse("y = Expand(x, shape)", shape=[1] * 65), "the most is 64"),
    "folding an expansion": (
        parse("a = Expand(one, shape)" + NEEDED, one=[1], shape=[2**15, 2**15]),
        "134217728 elements",
    ),
    "folding tiles that double": (
        parse(repeated("Tile(#, two)", 30) + NEEDED, t0=[1, 2], two=[2]),
        "134217728 elements",
    ),
    "folding a product": (parse(VAST + "a = MatMul(vast, vast)" + NEEDED, shape=[4096, 4096]), "8589934592 operations"),
    "folding the data": (parse("a = Expand(x, shape)" + NEEDED, shape=[2**30, 2, 4]), "4294967296 elements"),
    "folding an empty tensor": (
        parse(VAST + "a = CumSum(vast, one)" + NEEDED, shape=[2**40, 0], one=1),
        "134217728 elements",
    ),
    "a stored tensor that is vast and empty": (
        parse("y = Unique<axis=0>(none)", none=np.zeros((2**40, 0), np.float32)),
        "134217728 elements",
    ),
    "a vast dilation": (
        parse(f'y = MaxPool<kernel_shape=[3], dilations=[{2**31 - 1}], auto_pad="SAME_UPPER">(w)', w=ONES[None]),
        "the most is 2147483647",
    ),
    "a vast resize": (parse('y = Resize(x, "", "", sizes)', sizes=[2, 2**30]), "it needs a table"),
    "a vast window": (parse("y = HannWindow(size)", size=2**30), "it needs a table"),
    "a pool of padding": (
        parse(f"y = MaxPool<kernel_shape=[{2**20}], pads=[{2**20}, {2**20}]>(w)", w=ONES[None]),
        "it needs a table",
    ),
    "a wide LRN": (parse(VAST + f"y = LRN<size={2**30}>(vast)", shape=[1, 2**30]), "more than 10000 steps"),
    "a grid of many axes": (
        parse(
            "y = GridSample(image, grid)",
            image=floats(np.random.default_rng(0), *[1] * 32),
            grid=np.zeros([1] * 31 + [30], np.float32),
        ),
        "more than 10000 steps",
    ),
    "a long integer product": (
        parse("a = Expand(one, shape) y = MatMulInteger(a, a)", one=np.uint8([1]), shape=[2**32]),
        "more than 10000 steps",
    ),
    "a vast fixed batch": (parse("y = Neg(x)", inputs=f"float[{2**40}, 4] x"), "fixed batch size above 16777216"),
}


@pytest.mark.parametrize("case", EXPLOSIONS)
def test_explosions_are_refused(capped, case):
    model, reason = EXPLOSIONS[case]
    message = refusal(capped, model)
    assert message.startswith(f"error: {capped.folder / 'model.onnx'}: ")
    assert reason in message


def test_a_vast_recurrence_is_refused_for_its_memory(capped):
    assert "more memory" in refusal(capped, parse(VAST + "y = RNN(vast, w, w)", shape=[2**30, 1, 4], w=ONES[None]))


def test_calls_at_the_limits_run(capped):
    deep = capped.run(parse("y = local.F63(x)", calls(63, "r = F(p)")), X)["y"]
    wide = capped.run(parse("y = local.F10(x)", calls(10, "q = F(p) r = F(q)")), X)["y"]
    assert (deep == -1).all() and (wide == 1).all()


def test_a_slice_of_a_vast_constant_is_not_folded_whole(capped):
    body = "vast = Expand(row, shape) part = Slice(vast, zero, two) y = Add(part, part)"
    model = parse(body, row=np.arange(4), shape=[2**30, 4], zero=[0], two=[2])
    assert capped.run(model, X)["y"].tolist() == [[0, 2, 4, 6]] * 2


def nested_branches(depth):
    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return graph


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (lambda: nested_branches(5000), "nest more than 64 deep"),
        (lambda: field(13, b"") * 2_000_001, "more than 2000000 nodes, attributes and tensors"),
        (lambda: field(11, field(2, field(1, field(2, field(1, b"") * 65)))), "more than 64 axes"),
        (lambda: field(5, field(8, b"w") + b"\x10\x07\x38\x01") * 2, 'defines "w" a second time'),
        (lambda: field(11, b"") * 2, 'defines "" a second time'),
        (lambda: field(15, b""), "sparse initializers are not supported"),
    ],
)
def test_graphs_that_no_library_writes(capped, tmp_path, graph, reason):
    (tmp_path / "bad.onnx").write_bytes(field(7, graph()))
    assert reason in refusal(capped, tmp_path / "bad.onnx")


def test_two_models_in_one_file(capped, rng, tmp_path):
    (tmp_path / "two.onnx").write_bytes(linear(rng).SerializeToString() * 2)
    assert "more than one" in refusal(capped, tmp_path / "two.onnx")


@pytest.mark.parametrize("dims", [[-1], [2**40], [2**31, 2**31, 4], [4, 5], [1] * 65])
@pytest.mark.parametrize(
    "storage", [{"raw_data": bytes(48)}, {"float_data": [0] * 12}, {"data_type": 7, "int64_data": [1]}]
)
def test_a_tensor_must_hold_its_shape(capped, rng, dims, storage):
    model = linear(rng)
    model.graph.initializer[0].CopyFrom(TensorProto(**{"name": "w", "data_type": 1, "dims": dims} | storage))
    assert 'model.onnx: tensor "w": ' in refusal(capped, model)


def chain(first, last, links, length=20_000):
    names = [first, *(f"{first}{i}" for i in range(length - 1)), last]
    return [node(links[i % len(links)], [names[i]], [names[i + 1]]) for i in range(length)]


@pytest.mark.parametrize(
    "options", [{"head": "classifier:3", "dropout": 0.1}, {"lora": 2, "loss": "cross-entropy"}], ids=str
)
def test_very_long_chains_train(capped, rng, options):
    nodes = [
        *chain("x", "features", ["Identity"]),
        *chain("w", "operand", ["Identity", "Transpose"]),
        node("MatMul", ["features", "operand"], ["logits"]),
        node("Softmax", ["logits"], ["p"]),
        *chain("p", "y", ["Identity", "Flatten"]),
    ]
    model = make_model(nodes, [declare("x", ["n", 4])], [declare("y", ["n", 4])], {"w": floats(rng, 4, 4)})
    capped.train(model, X | {"labels": np.arange(2)}, threads=1, steps=2, lr=0.1, **options)
    assert len(capped.losses) == 2


def test_a_branch_may_reuse_outer_names_in_a_ring(capped, rng):
    """Read without their scopes, a = Identity(b) and b = Identity(a) would be a cycle."""
    branch = "() => (float[] r) { a = Identity(b) r = MatMul(x, a) }"
    body = f"b = Identity(a) y = If<then_branch = t {branch}, else_branch = e {branch}>(yes)"
    capped.train(parse(body, a=floats(rng, 4, 4), yes=True), X, labels="x", loss="mse", lora=2, threads=1)
    assert "changes 1 weight" in capped.stderr


def test_wide_nodes_are_not_searched_along_every_path(capped, rng):
    nodes = [node("Concat", [f"t{i}"] * 200, [f"t{i + 1}"], axis=0) for i in range(5)]
    nodes = [node("Relu", ["x"], ["t0"]), *nodes, node("Mul", ["t5", "scale"], ["y"])]
    model = make_model(nodes, [declare("x", ["n", 4])], [declare("y", ["m", 4])], {"scale": floats(rng, 4)})
    assert capped.inspect(model)["trainable_parameters"] == 4
