"""Files that name collectives themselves, against NumPy, on threads and under mpirun."""

import numpy as np
import pytest
from harness import Refused, declare, make_model, mpirun, node, weights_of
from models import floats

DOMAINS = {"ai.graphcore": 1, "ai.onnxfit": 1}
GROUPING, COMM_GROUP, OPERATOR = "__collectiveReplicaGrouping", "__collectiveCommGroup", "__collectiveOperator"
ADD, MEAN, MAX, LOCAL = 0, 1, 4, 8
# In the order of their numbers, and without LOCAL. The first axis runs over the members.
REDUCTIONS = [np.sum, np.mean, np.prod, np.min, np.max, np.all, np.any, lambda x, axis: np.sum(x * x, axis)]


def all_reduce(members, operator=ADD):
    if operator == LOCAL:
        return members
    return np.stack([REDUCTIONS[operator](members, 0).astype(members.dtype)] * len(members))


def reduce_scatter(members, operator=ADD):
    k = len(members)
    flat = all_reduce(members, operator).reshape(k, members[0].size)
    chunks = np.pad(flat, [(0, 0), (0, -flat.shape[1] % k)]).reshape(k, k, -(-flat.shape[1] // k))
    return chunks[range(k), range(k)]


def all_gather(members, operator=ADD):
    return np.stack([members.ravel()] * len(members))


DEFINITIONS = {"AllReduce": all_reduce, "ReduceScatter": reduce_scatter, "AllGather": all_gather}


def in_groups(kind, x, groups, operator=ADD):
    """Every replica's result. The first axis of `x` runs over the replicas."""
    results = np.concatenate([DEFINITIONS[kind](x[group], operator) for group in groups])
    return results[np.argsort(np.concatenate(groups))]


def collective(op, inputs, outputs, attributes=None):
    domain = "ai.onnxfit" if op.startswith("Multi") else "ai.graphcore"
    return node(op, inputs, outputs, name="exchange", domain=domain, **attributes or {})


def run_per_replica(onnxfit, nodes, arrays, weights=None):
    """Returns every output of every node."""
    inputs = [declare(name, value.shape[1:], value.dtype) for name, value in arrays.items()]
    outputs = [declare(name, None) for each in nodes for name in each.output]
    for output in outputs:
        output.type.tensor_type.ClearField("elem_type")
    model = make_model(nodes, inputs, outputs, weights, domains=DOMAINS)
    return onnxfit.run(model, arrays, replicas=len(next(iter(arrays.values()))), per_replica=True)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("kind", ["AllReduce", "ReduceScatter"])
def test_every_operator(onnxfit, rng, kind, dtype, replicas):
    x = rng.integers(-3, 4, size=(replicas, 2, 5)).astype(dtype)
    nodes = [collective(f"Replicated{kind}", ["x"], [f"y{number}"], {OPERATOR: number}) for number in range(9)]
    outputs = run_per_replica(onnxfit, nodes, {"x": x})
    for number in range(9):
        assert_close(outputs[f"y{number}"], DEFINITIONS[kind](x, number))


@pytest.mark.parametrize(
    ("attributes", "groups"),
    [
        ({}, [[0, 1, 2, 3]]),
        ({GROUPING: [8, 2, 2]}, [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ({GROUPING: [2, 1, 1]}, [[0], [1]]),
        ({COMM_GROUP: [0, 0]}, [[0, 1, 2]]),
        ({COMM_GROUP: [1, 3]}, [[0, 1, 2], [3, 4, 5]]),
        ({COMM_GROUP: [2, 3]}, [[0, 2, 4], [1, 3, 5]]),
    ],
)
def test_groupings(onnxfit, rng, attributes, groups):
    x = floats(rng, np.size(groups), 7)
    nodes = [collective(f"Replicated{kind}", ["x"], [kind], attributes) for kind in DEFINITIONS]
    outputs = run_per_replica(onnxfit, nodes, {"x": x})
    for kind in DEFINITIONS:
        assert_close(outputs[kind], in_groups(kind, x, groups))


def mixed_tensors(rng, replicas):
    """A scalar, an empty tensor, fewer elements than replicas, a prime number of them, and two other dtypes."""
    shapes = [(), (0, 3), (2,), (30011,)]
    tensors = [floats(rng, replicas, *shape) for shape in shapes]
    tensors += [rng.integers(100, size=(replicas, 2, 2)), rng.normal(size=(replicas, 5))]
    return {f"x{i}": tensor for i, tensor in enumerate(tensors)}


def multi_forms(arrays):
    return [collective(f"Multi{kind}", list(arrays), [kind + name for name in arrays]) for kind in DEFINITIONS]


def test_multi_forms_equal_separate_calls(onnxfit, rng):
    arrays = mixed_tensors(rng, 3)
    outputs = run_per_replica(onnxfit, multi_forms(arrays), arrays)
    for kind, definition in DEFINITIONS.items():
        for name, x in arrays.items():
            assert_close(outputs[kind + name], definition(x))


def test_mpi_gives_the_same_bits_as_threads(onnxfit, rng):
    arrays = mixed_tensors(rng, 3)
    on_threads = run_per_replica(onnxfit, multi_forms(arrays), arrays)
    onnxfit.launcher = mpirun(3)
    np.testing.assert_equal(run_per_replica(onnxfit, multi_forms(arrays), arrays), on_threads)


def test_the_other_spellings_and_lamb_square(onnxfit, rng):
    x = floats(rng, 2, 3, 2)
    nodes = [
        collective("ReplicatedAllReduceInplace", ["x"], ["sum"]),
        collective("ReplicatedReduceScatter", ["x", "linked"], ["chunk"]),
        collective("LambSquare", ["x"], ["squares"]),
    ]
    outputs = run_per_replica(onnxfit, nodes, {"x": x}, {"linked": np.int32(0)})
    assert_close(outputs["sum"], all_reduce(x))
    assert_close(outputs["chunk"], reduce_scatter(x))
    assert_close(outputs["squares"], (x * x).sum((1, 2)))


def test_a_collective_of_constants_still_communicates(onnxfit):
    nodes = [collective("ReplicatedAllReduce", ["one"], ["count"]), node("Mul", ["x", "count"], ["y"])]
    outputs = run_per_replica(onnxfit, nodes, {"x": np.ones((3, 1), np.float32)}, {"one": np.float32([1])})
    assert outputs["y"].tolist() == [[3], [3], [3]]


def test_a_shape_cannot_come_from_other_replicas(onnxfit):
    nodes = [collective("ReplicatedAllReduce", ["half"], ["shape"]), node("Reshape", ["x", "shape"], ["y"])]
    with pytest.raises(Refused, match=r'depends on other replicas through .*ReplicatedAllReduce "exchange"'):
        run_per_replica(onnxfit, nodes, {"x": np.ones((2, 4), np.float32)}, {"half": np.int64([1, 1])})


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({GROUPING: [8, 2, 2]}, "written for 8 replicas, not 2. Use --replicas 8"),
        ({GROUPING: [2, 2, 2]}, "their product must divide the replicas"),
        ({GROUPING: [2, 0, 1]}, "must be positive"),
        ({GROUPING: [2, 1]}, r"must be \[replicas, stride, size\]"),
        ({COMM_GROUP: [1, 4]}, "Use --replicas 4, or a multiple"),
        ({COMM_GROUP: [2, 0]}, "size must be positive"),
        ({COMM_GROUP: [7, 2]}, "with kind 0"),
        ({COMM_GROUP: [0, 0], GROUPING: [2, 1, 2]}, "Keep one of them"),
        ({OPERATOR: 9}, r"is 9, but must be 0 \(add\)"),
    ],
)
def test_bad_attributes_are_refused_once(onnxfit, attributes, message):
    nodes = [collective("ReplicatedAllReduce", ["x"], ["y"], attributes)]
    with pytest.raises(Refused, match=f'"exchange": .*{message}'):
        run_per_replica(onnxfit, nodes, {"x": np.ones((2, 4), np.float32)})
    assert onnxfit.stderr.count("error:") == 1


def test_a_multi_form_needs_an_output_for_each_input(onnxfit):
    with pytest.raises(Refused, match="an output for each input, but has 1 for 2"):
        run_per_replica(onnxfit, [collective("MultiAllGather", ["x", "x"], ["y"])], {"x": np.ones((2, 4), np.float32)})


def exchanging_model(op, attributes, w):
    """y = sin(collective(x w)) * mean(x), so that every replica weighs what it receives in its own way."""
    nodes = [
        node("MatMul", ["x", "w"], ["product"]),
        collective(op, ["product"], ["received"], attributes),
        node("Sin", ["received"], ["bent"]),
        node("ReduceMean", ["x"], ["own"], keepdims=0),
        node("Mul", ["bent", "own"], ["y"]),
    ]
    return make_model(nodes, [declare("x", ["n", len(w)])], [declare("y", None)], {"w": w}, domains=DOMAINS)


def check_gradient(onnxfit, rng, op, operator, **options):
    """Four replicas in two groups, with three examples each, against central differences."""
    x, w = floats(rng, 4, 3, 2) + 1, floats(rng, 2, 3)
    kind = op.removeprefix("Replicated").removeprefix("Multi")

    def loss(w):
        received = in_groups(kind, x @ w.astype(np.float64), [[0, 2], [1, 3]], operator)
        return np.mean(np.sin(received).reshape(4, -1) * x.mean((1, 2))[:, None])

    steps = 1e-6 * np.eye(w.size).reshape(-1, *w.shape)
    expected = np.reshape([(loss(w + step) - loss(w - step)) / 2e-6 for step in steps], w.shape)
    model = exchanging_model(op, {GROUPING: [4, 2, 2], OPERATOR: operator}, w)
    gradients = onnxfit.gradients(model, {"x": x.reshape(12, 2)}, loss="output:y", replicas=4, **options)
    assert onnxfit.losses == pytest.approx([loss(w)], abs=1e-6)
    np.testing.assert_allclose(gradients["w"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("op", "operator"),
    [
        ("ReplicatedAllReduce", ADD),
        ("ReplicatedAllReduce", MEAN),
        ("ReplicatedReduceScatter", ADD),
        ("ReplicatedAllGather", ADD),
        ("MultiReduceScatter", ADD),
    ],
)
def test_gradients_are_those_of_the_loss_over_all_replicas(onnxfit, rng, op, operator):
    check_gradient(onnxfit, rng, op, operator)


@pytest.mark.parametrize("shard", ["optimizer", "gradients", "weights"])
def test_gradients_do_not_depend_on_sharding(onnxfit, rng, shard):
    check_gradient(onnxfit, rng, "ReplicatedAllGather", ADD, shard=shard, shard_min_elements=1)


def test_gradients_under_mpirun(onnxfit, rng):
    onnxfit.launcher = mpirun(4)
    check_gradient(onnxfit, rng, "ReplicatedReduceScatter", ADD)


@pytest.mark.parametrize(
    ("op", "operator", "name"), [("ReplicatedAllReduce", MAX, "max"), ("ReplicatedReduceScatter", LOCAL, "local")]
)
def test_other_operators_refuse_a_gradient_by_name(onnxfit, rng, op, operator, name):
    model = exchanging_model(op, {OPERATOR: operator}, floats(rng, 2, 3))
    with pytest.raises(Refused, match=f'{op} "exchange".*"{name}" has no gradient'):
        onnxfit.train(model, {"x": floats(rng, 4, 2)}, loss="output:y", replicas=2)


def test_a_weight_trains_through_a_collective(onnxfit):
    nodes = [collective("ReplicatedAllGather", ["w"], ["joined"]), node("MatMul", ["x", "joined"], ["y"])]
    weights = {"w": np.zeros(2, np.float32)}
    model = make_model(nodes, [declare("x", ["n", 4])], [declare("y", ["n"])], weights, domains=DOMAINS)
    data = {"x": np.float32([[1, 2, 3, 4], [5, 6, 7, 8]])}
    tuned = onnxfit.train(model, data, loss="output:y", optimizer="sgd", lr=1, steps=1, replicas=2)
    assert weights_of(tuned)["w"].tolist() == [-8, -10]


def test_a_launch_without_the_module_is_refused(onnxfit, monkeypatch):
    onnxfit.launcher = mpirun(2)
    monkeypatch.setenv("ONNXFIT_MPI_MODULE", str(onnxfit.folder / "missing.so"))
    with pytest.raises(Refused, match="the MPI module did not load"):
        run_per_replica(onnxfit, [collective("ReplicatedAllReduce", ["x"], ["y"])], {"x": np.ones((2, 1), np.float32)})
    assert not (onnxfit.folder / "outputs.npz").exists()
