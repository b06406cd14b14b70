"""What each input is for, and where its examples lie, is found from the graph and never from its name."""

import numpy as np
import pytest
from harness import Refused, run_onnxruntime, weights_of
from models import floats
from sketches import cross_entropies, sketch

NUMBERS = {"zero": np.array(0), "one": np.array(1), "axis0": [0], "axis1": [1], "axis2": [2]}
NUMBERS |= {"hidden": np.float32(-1e9), "unit": np.float32(1), "nought": np.float32(0)}


def attention(rng, hiding, causal="t = Identity(m)"):
    """A language model whose second input has a name that says nothing. `hiding` makes `m` of the scores `s`."""
    text = f"""(int64[n,l] a, int64[n,l] b) => (float[n,l,9] y) {{ e = Gather(table, a) k = Transpose<perm=[0,2,1]>(e)
      s = MatMul(e, k) u = Unsqueeze(b, axis1) {hiding} {causal} p = Softmax(t) v = MatMul(p, e) y = MatMul(v, w) }}"""
    return sketch(text, table=floats(rng, 9, 4), w=floats(rng, 4, 9), **NUMBERS)


CAUSAL = "z = Shape<start=1>(s) o = Expand(hidden, z) c = Trilu(o, one) t = Add(m, c)"
HIDINGS = {
    "added": ("f = Cast<to=1>(u) g = Sub(unit, f) h = Mul(g, hidden) m = Add(s, h)", 1),
    "selected": ("f = Cast<to=9>(u) m = Where(f, s, hidden)", 1),
    "true where padded": ("f = Cast<to=9>(u) m = Where(f, hidden, s)", 0),
}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("hiding", HIDINGS)
def test_masked_positions_neither_predict_nor_are_predicted(onnxfit, rng, hiding, side):
    text, real = HIDINGS[hiding]
    model, lengths = attention(rng, text, CAUSAL), [2, 5, 3, 4]
    ids, mask = rng.integers(9, size=(4, 20)), np.arange(20) < np.array(lengths)[:, None]
    mask = mask if side == "right" else mask[:, ::-1]
    losses = []
    for row in (row[kept][None] for row, kept in zip(ids, mask, strict=True)):
        logits = run_onnxruntime(model, {"a": row, "b": np.full_like(row, real)})["y"]
        losses += list(cross_entropies(logits[0, :-1], row[0, 1:]))
    arrays = {"a": ids, "b": (mask == real).astype(np.int64), "labels": ids}
    assert onnxfit.eval(model, arrays, loss="next-token")["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    signature = onnxfit.inspect(model)["signature"]
    assert (signature["inputs"]["b"]["role"], signature["inputs"]["b"]["marks_padding"]) == ("mask", not real)
    assert (signature["scores"]["mask"], signature["scores"]["causal"]) == ("b", True)


def test_the_sine_of_a_counted_position_hides_nothing(onnxfit, rng):
    text = """(int64[n,l] a, int64[n,l] b) => (float[n,l,9] y) { c = CumSum(b, one) i = Sub(c, b) f = Cast<to=1>(i)
      q = Unsqueeze(f, axis2) r = Sin(q) x = Gather(table, a) e = Mul(x, r) k = Transpose<perm=[0,2,1]>(e)
      s = MatMul(e, k) u = Unsqueeze(b, axis1) g = Cast<to=9>(u) m = Where(g, s, hidden) p = Softmax(m)
      v = MatMul(p, e) y = MatMul(v, w) }"""
    mask = onnxfit.inspect(sketch(text, table=floats(rng, 9, 4), w=floats(rng, 4, 9), **NUMBERS))["signature"][
        "inputs"
    ]["b"]
    assert (mask["role"], mask["marks_padding"]) == ("mask", False) and "Where" in mask["reason"]


def test_masked_positions_count_in_no_other_loss(onnxfit, rng):
    model, mask = attention(rng, HIDINGS["added"][0]), np.arange(20) < rng.integers(1, 6, (4, 1))
    arrays = {"a": rng.integers(9, size=(4, 20)), "b": mask.astype(np.int64)}
    y, classes, amounts = run_onnxruntime(model, arrays)["y"], rng.integers(9, size=(4, 20)), floats(rng, 4, 20, 9)
    expected = {"cross-entropy": cross_entropies(y, classes)[mask], "mse": ((y - amounts) ** 2)[mask]}
    for loss, labels in {"cross-entropy": classes, "mse": amounts}.items():
        result = onnxfit.eval(model, arrays | {"labels": labels}, loss=loss)
        assert result["loss"] == pytest.approx(expected[loss].mean(), rel=1e-5)


def test_a_choice_among_positions_leaves_out_the_masked(onnxfit, rng):
    text = """(int64[n,l] a, int64[n,l] attention_mask) => (float[n,l] y) { e = Gather(table, a) z = MatMul(e, w)
      y = Squeeze(z, axis2) }"""
    model = sketch(text, table=floats(rng, 9, 4), w=floats(rng, 4, 1), **NUMBERS)
    mask = np.arange(20) < np.array([[3], [5]])
    arrays = {"a": rng.integers(9, size=(2, 20)), "attention_mask": mask.astype(np.int64), "labels": np.array([2, 0])}
    expected = cross_entropies(np.where(mask, run_onnxruntime(model, arrays)["y"], -np.inf), arrays["labels"]).mean()
    assert onnxfit.eval(model, arrays, loss="cross-entropy")["loss"] == pytest.approx(expected, rel=1e-5)


def test_an_encoders_mask_says_nothing_of_the_decoders_labels(onnxfit, rng):
    text = """(int64[n,l] source, int64[n,l] mask, int64[n,l] target) => (float[n,l,9] y) { e = Gather(table, source)
      d = Gather(table, target) k = Transpose<perm=[0,2,1]>(e) s = MatMul(d, k) u = Unsqueeze(mask, axis1)
      f = Cast<to=9>(u) m = Where(f, s, hidden) p = Softmax(m) v = MatMul(p, e) r = Add(d, v) y = MatMul(r, w) }"""
    model = sketch(text, table=floats(rng, 9, 4), w=floats(rng, 4, 9), **NUMBERS)
    arrays = {name: rng.integers(9, size=(3, 6)) for name in ("source", "target", "labels")}
    arrays["mask"] = (np.arange(6) < np.array([[2], [6], [4]])).astype(np.int64)
    expected = cross_entropies(run_onnxruntime(model, arrays)["y"], arrays["labels"]).mean()
    assert onnxfit.eval(model, arrays, loss="cross-entropy")["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("mixing", "is_causal"),
    [
        ("h = Conv<pads=[2,0]>(c, filters)", True),
        ("h = Conv<pads=[1,1]>(c, filters)", False),
        ("h = CumSum(c, two)", True),
        ("h = CumSum<reverse=1>(c, two)", False),
        ("m = ReduceMean<axes=[2]>(c) h = Sub(c, m)", False),
    ],
)
def test_next_token_needs_a_causal_model(onnxfit, rng, mixing, is_causal):
    text = f"""(int64[n,l] input_ids) => (float[n,l,9] y) {{ e = Gather(table, input_ids) c = Transpose<perm=[0,2,1]>(e)
      {mixing} t = Transpose<perm=[0,2,1]>(h) y = MatMul(t, w) }}"""
    model = sketch(text, table=floats(rng, 9, 4), w=floats(rng, 4, 9), filters=floats(rng, 4, 4, 3), two=2)
    arrays = {"input_ids": rng.integers(9, size=(3, 100))}
    if not is_causal:
        with pytest.raises(Refused, match="no position sees a later token"):
            onnxfit.eval(model, arrays, loss="next-token")
        return
    expected = cross_entropies(run_onnxruntime(model, arrays)["y"][:, :-1], arrays["input_ids"][:, 1:]).mean()
    assert onnxfit.eval(model, arrays, loss="next-token")["loss"] == pytest.approx(expected, rel=1e-5)


def test_attention_without_a_causal_mask_is_refused(onnxfit, rng):
    ids = rng.integers(9, size=(3, 6))
    with pytest.raises(Refused, match="as in BERT"):
        onnxfit.train(
            attention(rng, HIDINGS["added"][0]), {"a": ids, "b": 0 * ids + 1, "labels": ids}, loss="next-token"
        )


def test_fused_attention_gets_its_caches_and_takes_padding_on_either_side(onnxfit, rng):
    text = """(int64[n,l] input_ids, int64[n,all] b, float[n,1,p,d] c, float[n,1,p,d] d) => (float[n,l,9] y) {
      e = Gather(table, input_ids) r = ReduceSum(b, axis1) m = Sub(r, one) last = Cast<to=6>(m) s = Shape<start=1>(b)
      total = Cast<to=6>(s)
      a, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(e, "", "", c, d, last, total)
      y = MatMul(a, w) }"""
    model = sketch(text, table=floats(rng, 9, 64), w=floats(rng, 32, 9), **NUMBERS)
    ids, empty = rng.integers(9, size=(1, 5)), np.zeros((1, 1, 0, 16), np.float32)
    logits = run_onnxruntime(model, {"input_ids": ids, "b": np.ones_like(ids), "c": empty, "d": empty})["y"]
    for padding in [(0, 3), (3, 0)]:
        arrays = {name: np.pad(x, [(0, 0), padding]) for name, x in {"input_ids": ids, "b": np.ones_like(ids)}.items()}
        loss = onnxfit.eval(model, arrays, loss="next-token")["loss"]
        assert loss == pytest.approx(cross_entropies(logits[:, :-1], ids[:, 1:]).mean(), rel=1e-4)


def recurrent(rng, batch="n"):
    text = f"""(float[{batch},3] x, float[2,{batch},3] s) => (float[{batch},3] y, float[2,{batch},3] next) {{
      h = Gather(s, zero) c = Gather(s, one) p = MatMul(x, w) q = Add(p, h) t = Tanh(q) y = Add(t, c)
      a = Unsqueeze(y, axis0) b = Unsqueeze(t, axis0) next = Concat<axis=0>(a, b) }}"""
    return sketch(text, w=floats(rng, 3, 3), **NUMBERS)


@pytest.mark.parametrize("count", [2, 3, 40])
@pytest.mark.parametrize("options", [{}, {"replicas": 2}, {"accumulate": 2}])
def test_a_state_has_its_examples_on_its_own_axis(onnxfit, rng, count, options):
    model, arrays = recurrent(rng), {"x": floats(rng, count, 3), "s": floats(rng, 2, count, 3)}
    expected = run_onnxruntime(model, arrays)
    onnxfit.train(model, arrays | {"labels": expected["y"]}, loss="mse", lr=0, steps=3, **options)
    assert max(onnxfit.losses) < 1e-10
    for name, value in onnxfit.run(model, arrays).items():
        np.testing.assert_allclose(value, expected[name], atol=1e-5)


@pytest.mark.parametrize(("batch", "options"), [("n", {}), ("n", {"replicas": 2}), ("n", {"accumulate": 2}), (1, {})])
def test_a_state_starts_as_zeros_and_can_be_carried(onnxfit, rng, batch, options):
    model, x = recurrent(rng, batch), floats(rng, 10, 3)
    rows, state = [], np.zeros((2, 1, 3), np.float32)
    alone = np.concatenate([run_onnxruntime(model, {"x": row[None], "s": state})["y"] for row in x])
    assert onnxfit.eval(model, {"x": x, "labels": alone}, loss="mse")["loss"] < 1e-10
    for row in x:
        y, state = run_onnxruntime(model, {"x": row[None], "s": state}).values()
        rows.append(y[0])
    arrays = {"x": x, "labels": np.array(rows)}
    held_out = {"eval_data": onnxfit.data_file(arrays), "eval_every": 1}
    onnxfit.train(model, arrays, loss="mse", carry_state=True, batch_size=4, epochs=2, lr=0, **held_out, **options)
    assert max(onnxfit.losses + [entry["eval_loss"] for entry in onnxfit.log]) < 1e-10


def lstm(rng, shape, states=""):
    weights = {"w": floats(rng, 1, 8, 3), "r": floats(rng, 1, 8, 2), **NUMBERS}
    if not states:
        return sketch(
            f"(float[{shape}] x) => (float[l,n,2] y) {{ a = LSTM<hidden_size=2>(x, w, r) y = Squeeze(a, axis1) }}",
            **weights,
        )
    text = """(float[l,3] x, float[1,1,2] h, float[1,1,2] c) => (float[l,2] y, float[1,1,2] hn, float[1,1,2] cn) {
      u = Unsqueeze(x, axis1) a, hn, cn = LSTM<hidden_size=2>(u, w, r, , , h, c) y = Flatten(a) }"""
    return sketch(text, **weights)


def test_a_model_with_its_steps_first(onnxfit, rng):
    model, x = lstm(rng, "l,n,3"), floats(rng, 5, 40, 3)
    y = run_onnxruntime(model, {"x": x})["y"]
    onnxfit.train(model, {"x": x, "labels": y}, loss="mse", lr=0, batch_size=16)
    assert [entry["examples"] for entry in onnxfit.log] == [16, 16, 8]
    assert max(onnxfit.losses) < 1e-10
    np.testing.assert_allclose(onnxfit.run(model, {"x": x})["y"], y, atol=1e-5)


def test_rows_that_are_one_sequence_stay_in_order_and_resume(onnxfit, rng, tmp_path):
    model, x = lstm(rng, "", states="hc"), floats(rng, 40, 3)
    y = run_onnxruntime(model, {"x": x} | dict.fromkeys("hc", np.zeros((1, 1, 2), np.float32)))["y"]
    onnxfit.train(model, {"x": x, "labels": y}, loss="mse", lr=0, batch_size=8, epochs=2)
    assert max(onnxfit.losses) < 1e-10
    np.testing.assert_allclose(onnxfit.run(model, {"x": x}, batch_size=8)["y"], y, atol=1e-5)

    arrays, options = {"x": x, "labels": -y}, {"loss": "mse", "lr": 0.1, "batch_size": 8}
    expected = weights_of(onnxfit.train(model, arrays, steps=4, **options))
    onnxfit.train(model, arrays, steps=2, checkpoint=tmp_path / "run", **options)
    resumed = onnxfit.train(model, arrays, steps=4, checkpoint=tmp_path / "run", resume=True, **options)
    np.testing.assert_equal(weights_of(resumed), expected)


@pytest.mark.parametrize("count", [3, 40])
def test_a_setting_is_fed_whole(onnxfit, rng, count):
    text = "(float[3] scales, float[n,4] x) => (float[n,3] y) { z = MatMul(x, w) y = Mul(z, scales) }"
    model, arrays = sketch(text, w=floats(rng, 4, 3)), {"x": floats(rng, count, 4), "scales": np.float32([1, 2, 3])}
    y = run_onnxruntime(model, arrays)["y"]
    onnxfit.train(model, arrays | {"labels": y}, loss="mse", lr=0, steps=3, replicas=2)
    assert max(onnxfit.losses) < 1e-10
    np.testing.assert_allclose(onnxfit.run(model, arrays)["y"], y, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "is_batched"),
    [
        ("y = Tanh(x)", True),
        ("m = ReduceMean<axes=[0]>(x) y = Sub(x, m)", False),
        ("s = Shape<end=1>(x) f = Cast<to=1>(s) y = Div(x, f)", False),
        ("y = Trilu(x)", False),
    ],
)
def test_run_takes_batches_where_they_give_the_same_result(onnxfit, rng, monkeypatch, body, is_batched):
    monkeypatch.setenv("ONNXFIT_DUMP", str(onnxfit.folder))
    model, arrays = sketch(f"(float[n,40] x) => (float[n,40] y) {{ {body} }}"), {"x": floats(rng, 100, 40)}
    np.testing.assert_allclose(onnxfit.run(model, arrays)["y"], run_onnxruntime(model, arrays)["y"], atol=1e-5)
    assert any("f32[100,40]" in path.read_text() for path in onnxfit.folder.glob("*.ir")) != is_batched


def test_run_computes_an_inner_tensor(onnxfit, rng):
    model, x = sketch("(float[n,4] x) => (float[n,4] y) { z = Neg(x) y = Tanh(z) }"), floats(rng, 3, 4)
    np.testing.assert_equal(onnxfit.run(model, {"x": x}, model_output="z"), {"z": -x})
