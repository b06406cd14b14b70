"""Tables whose gradients stay lists of rows, with exact and with sparse updates."""

import numpy as np
import pytest
from harness import declare, make_model, node, weights_of
from replica_models import EXACT, LEVELS, assert_same_run, assert_same_weights

ROWS, WIDTH, EXAMPLES = 101, 5, 22
RUN = {"loss": "mse", "batch_size": 8, "steps": 5, "no_shuffle": True, "lr": 0.05, "weight_decay": 0.1}
OPTIMIZERS = [{"optimizer": "adamw"}, {"optimizer": "lamb"}, {"optimizer": "sgd", "momentum": 0.9}]


def recommender(dtype=np.float64, batch="n", hidden=False):
    """Each table is looked up in another way. `hidden` puts a product in front of each, so that they are no tables."""
    rng = np.random.default_rng(3)
    sizes = {"twice": (ROWS, WIDTH), "bag": (ROWS, WIDTH), "columns": (WIDTH, ROWS), "groups": (3, ROWS, WIDTH)}
    sizes |= {"small": (4, WIDTH)}
    weights = {name: rng.normal(size=shape).astype(dtype) for name, shape in sizes.items()}
    nodes = [node("Mul", [n, "unit"], [f"{n}_seen"]) if hidden else node("Identity", [n], [f"{n}_seen"]) for n in sizes]
    weights |= {"dense": rng.normal(size=(WIDTH, 2)).astype(dtype), "unit": np.array(1, dtype)}
    weights["zero"] = np.array([0])
    nodes += [
        node("Gather", ["twice_seen", "user"], ["a"]),
        node("Gather", ["twice_seen", "friend"], ["b"]),
        node("Gather", ["bag_seen", "items"], ["rows"]),
        node("ReduceMean", ["rows"], ["c"], axes=[1], keepdims=0),
        node("Gather", ["columns_seen", "user"], ["tall"], axis=1),
        node("Transpose", ["tall"], ["d"]),
        node("Transpose", ["columns_seen"], ["turned"]),
        node("Gather", ["turned", "friend"], ["g"]),
        node("Transpose", ["items"], ["by_group"]),
        node("GroupedGather", ["groups_seen", "by_group"], ["each"], domain="ai.graphcore", axis=1, group_size=3),
        node("ReduceSum", ["each", "zero"], ["e"], keepdims=0),
        node("Gather", ["small_seen", "kind"], ["f"]),
        node("Sum", list("abcdefg"), ["sum"]),
        node("Softsign", ["sum"], ["active"]),
        node("MatMul", ["active", "dense"], ["y"]),
    ]
    popular = rng.permutation(ROWS)[:24]
    popular[0] = 7
    arrays = {"user": rng.choice(popular, EXAMPLES), "friend": rng.choice(popular, EXAMPLES) - ROWS}
    arrays |= {"items": rng.choice(popular, (EXAMPLES, 3)), "kind": np.arange(EXAMPLES) // 6}
    arrays["items"][::4, 0] = 7
    inputs = [declare(name, [batch, *array.shape[1:]], np.int64) for name, array in arrays.items()]
    model = make_model(nodes, inputs, [declare("y", [batch, 2], dtype)], weights, domains={"ai.graphcore": 1})
    return model, arrays | {"labels": rng.normal(size=(EXAMPLES, 2)).astype(dtype)}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("more", [{}, {"clip_norm": 0.05, "padding_row": "bag:7", "accumulate": 3}])
def test_the_default_is_the_dense_update(onnxfit, optimizer, more):
    options = RUN | EXACT | optimizer | more
    expected = onnxfit.train(*recommender(hidden=True), **options)
    assert_same_weights(onnxfit.train(*recommender(), **options), expected)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("mode", [{}, {"sparse_updates": True}])
def test_no_split_changes_the_result(onnxfit, optimizer, mode):
    spreads = [{"accumulate": 3}, {"replicas": 2}, {"replicas": 3, "accumulate": 8}]
    spreads += [{"replicas": 3, "shard": level, "shard_min_elements": 0, "accumulate": 2} for level in LEVELS]
    spreads += [{"replicas": 4, "shard": "weights", "shard_min_elements": 0, "shard_group": 2}]
    options = RUN | EXACT | optimizer | mode | {"clip_norm": 0.05, "padding_row": "bag:7"}
    assert_same_run(onnxfit, *recommender(), options, spreads)


@pytest.mark.parametrize("spread", [{}, {"replicas": 2}])
def test_nor_does_a_fixed_batch_size(onnxfit, spread):
    options = RUN | EXACT | {"sparse_updates": True}
    expected = onnxfit.train(*recommender(), **options)
    assert_same_weights(onnxfit.train(*recommender(batch=3), **options, **spread), expected)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("mode", [{}, {"sparse_updates": True}])
def test_the_kernels_agree_with_the_oracle(onnxfit, optimizer, mode):
    model, arrays = recommender(np.float32)
    options = RUN | optimizer | mode | {"padding_row": "bag:7"}
    expected = onnxfit.train(model, arrays, **options, **EXACT)
    for spread in ({}, {"accumulate": 2, "replicas": 2}, {"layouts": "none"}):
        assert_same_weights(onnxfit.train(model, arrays, **options, **spread, profile=True), expected, 1e-4)
        assert onnxfit.oracle_calls() == 0


def lookup(rng, rows, width, tied=False):
    nodes = [node("Gather", ["table", "ids"], ["rows" if tied else "y"])]
    if tied:
        nodes += [node("Transpose", ["table"], ["columns"]), node("MatMul", ["rows", "columns"], ["y"])]
    outputs = [declare("y", ["n", rows if tied else width])]
    weights = {"table": rng.normal(size=(rows, width)).astype(np.float32)}
    return make_model(nodes, [declare("ids", ["n"], np.int64)], outputs, weights)


@pytest.mark.parametrize("rows", [6, 100])
def test_sparse_updates_are_sparse_adam(onnxfit, rng, rows):
    model, ids, labels = lookup(rng, rows, 3), rng.integers(6, size=(6, 4)), rng.normal(size=(6, 4, 3)).astype("f")
    w = weights_of(model)["table"].astype(np.float64)
    m, v, rate, eps, decay = np.zeros_like(w), np.zeros_like(w), 0.1, 0.01, 0.2
    for step, (batch, targets) in enumerate(zip(ids, labels, strict=True), 1):
        g, seen = np.zeros_like(w), np.unique(batch)
        np.add.at(g, batch, 2 * (w[batch] - targets) / targets.size)
        m[seen] = 0.9 * m[seen] + 0.1 * g[seen]
        v[seen] = 0.999 * v[seen] + 0.001 * g[seen] ** 2
        size = rate * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        w[seen] -= size * m[seen] / (np.sqrt(v[seen]) + eps) + rate * decay * w[seen]

    options = {"loss": "mse", "batch_size": 4, "no_shuffle": True, "lr": rate, "eps": eps, "weight_decay": decay}
    tuned = onnxfit.train(model, {"ids": ids.ravel(), "labels": labels.reshape(-1, 3)}, sparse_updates=True, **options)
    np.testing.assert_allclose(weights_of(tuned)["table"], w, atol=1e-5)


def test_a_tied_table_is_updated_in_full(onnxfit, rng):
    model, arrays = lookup(rng, ROWS, 3, tied=True), {"ids": np.arange(4), "labels": np.arange(4)}
    options = {"loss": "cross-entropy", "steps": 2, "lr": 0.1}
    expected = onnxfit.train(model, arrays, **options)
    assert_same_weights(onnxfit.train(model, arrays, sparse_updates=True, **options), expected, 0)


def test_a_sparse_run_resumes(onnxfit, tmp_path):
    options = RUN | EXACT | {"sparse_updates": True}
    expected = onnxfit.train(*recommender(), **options)
    onnxfit.train(*recommender(), **options | {"steps": 2}, checkpoint=tmp_path / "saved", accumulate=2)
    resumed = onnxfit.train(*recommender(), **options, checkpoint=tmp_path / "saved", resume=True, replicas=2)
    assert_same_weights(resumed, expected)


@pytest.mark.parametrize("mode", [{}, {"sparse_updates": True}])
@pytest.mark.parametrize("more", [{}, {"clip_norm": 1, "accumulate": 4, "replicas": 2, "padding_row": "table:0"}])
def test_no_dense_gradient_is_stored_or_sent(onnxfit, rng, mode, more):
    rows, width = 20_000, 64
    arrays = {"ids": rng.integers(rows, size=32), "labels": np.zeros((32, width), np.float32)}
    plan = onnxfit.plan(lookup(rng, rows, width), arrays, loss="mse", threads=2, **mode, **more)
    memory, table = plan["memory"], 4 * rows * width
    # Beside the two moments, a dense update keeps a number for each row, which says whether a batch has touched it.
    assert memory["optimizer"] == 2 * table + (0 if mode else 4 * rows)
    assert memory["gradients"] + memory["activations"] + memory["in_transit"] < table / 20
    assert sum(collective["bytes"] for collective in plan["collectives"]) < table / 100


def test_a_tied_table_has_one_gradient(onnxfit, rng):
    arrays = {"ids": np.arange(2), "labels": np.arange(2)}
    memory = onnxfit.plan(lookup(rng, 20_000, 64, tied=True), arrays, loss="cross-entropy", threads=1)["memory"]
    assert memory["activations"] < 1.5 * memory["weights"]


@pytest.mark.parametrize("batches", [{"batch_size": 1}, {"batch_size": 3, "accumulate": 2}], ids=str)
def test_what_is_added_before_a_gather_is_no_table_even_in_a_batch_of_one(onnxfit, rng, batches):
    nodes = [node("Add", ["x", "positions"], ["placed"]), node("Gather", ["placed", "some"], ["y"], axis=1)]
    weights = {"positions": rng.normal(size=(6, 2)), "some": np.array([5, 1])}
    model = make_model(nodes, [declare("x", ["n", 6, 2], np.float64)], [declare("y", None, np.float64)], weights)
    arrays = {"x": rng.normal(size=(3, 6, 2)), "labels": rng.normal(size=(3, 2, 2))}
    options = {"loss": "mse", "lr": 0.1, "weight_decay": 0.5} | batches
    dense = weights_of(onnxfit.train(model, arrays, **options))["positions"]
    assert (dense != weights["positions"]).all()
    sparse = weights_of(onnxfit.train(model, arrays, **options, sparse_updates=True))["positions"]
    np.testing.assert_allclose(sparse, dense, rtol=1e-12)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_quantised_table_is_a_table(onnxfit, rng, device):
    levels = rng.integers(-127, 128, size=(ROWS, WIDTH), dtype=np.int8)
    nodes = [node("DequantizeLinear", ["table", "scale"], ["floats"]), node("Gather", ["floats", "ids"], ["y"])]
    inputs, outputs = [declare("ids", ["n"], np.int64)], [declare("y", ["n", WIDTH])]
    model = make_model(nodes, inputs, outputs, {"table": levels, "scale": np.float32(0.01)})
    arrays = {"ids": np.arange(4), "labels": np.zeros((4, WIDTH), "f")}
    options = {"loss": "mse", "steps": 2, "lr": 0.1, "weight_decay": 2, "device": device}
    tuned = weights_of(onnxfit.train(model, arrays, sparse_updates=True, **options))["table"]
    assert (tuned != levels).any(1).tolist() == [True] * 4 + [False] * (ROWS - 4)
