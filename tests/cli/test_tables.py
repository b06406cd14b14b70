"""Tables with categories and missing values. The tuned file takes their own values, in ONNX Runtime too."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import Refused, run_onnxruntime, weights_of
from sketches import sketch
from tasking import weights

import onnxfit as package

FIXTURES = Path(__file__).parents[1] / "fixtures"
SIZES, COLOURS = ["large", "small"], ["blue", "grün", "red"]


def save_network(width, outputs=3):
    text = f"(float[n,{width}] x) => (float[n,{outputs}] y) {{ z = Gemm(x, w, b) h = Tanh(z) y = Gemm(h, v, c) }}"
    Path("base").mkdir(exist_ok=True)
    onnx.save(sketch(text, **weights(0, w=(width, 16), b=16, v=(16, outputs), c=outputs)), "base/model.onnx")


def table(rng, count=120):
    """The kind follows from the mass and the colour."""
    rows = []
    for i in range(count):
        mass, colour = rng.normal(4000, 500), rng.choice(COLOURS)
        kind = "rare" if colour == "red" else "heavy" if mass > 4000 else "light"
        rows.append({"mass": round(mass), "colour": colour, "size": SIZES[i % 2], "age": i % 7, "label": kind})
    rows[3] |= {"age": None, "size": "NA"}
    return rows


def feeds(*rows):
    columns = {name: np.array([[row[name]] for row in rows]) for name in ("mass", "colour", "size", "age")}
    return {name: x.astype(object if x.dtype.kind == "U" else np.float32) for name, x in columns.items()}


ODD_ROWS = [
    {"mass": 5000, "colour": "grün", "size": "small", "age": np.nan},
    {"mass": 3000, "colour": "blue", "size": "", "age": 2},
    {"mass": np.nan, "colour": "red", "size": "unheard of", "age": 2},
]


@pytest.mark.parametrize("width", [7, 6, 5, 4])
def test_the_tuned_file_takes_the_tables_own_values(command, rng, width):
    save_network(width)
    assert command.train(table(rng), lr=0.03, epochs=60)["accuracy"][1] > 0.9
    assert "values are missing (2), the first on line 4" in command.stderr
    tuned = onnx.load("tuned/model.onnx")
    onnx.checker.check_model(tuned, full_check=True)
    logits = run_onnxruntime(tuned, feeds(*ODD_ROWS))["logits"]
    assert logits.argmax(1).tolist() == [0, 1, 2]
    np.testing.assert_allclose(package.Model("tuned/model.onnx").predict(feeds(*ODD_ROWS))["logits"], logits, atol=1e-4)
    assert [each["label"] for each in package.predict("tuned", ODD_ROWS)] == ["heavy", "light", "rare"]
    assert command.predict(5000, "grün", "NA", "")[0]["label"] == "heavy"


def test_columns_that_are_empty_for_the_first_thousands_of_rows_are_read(command, rng):
    save_network(7)
    rows = [row | {"spare": ""} for row in table(rng, 3000)]
    rows[:2100] = [row | {"colour": "", "age": ""} for row in rows[:2100]]
    command.train(rows, lr=0, epochs=1)
    assert 'these columns are empty, and are not read: "spare"' in command.stderr
    inputs = {each.name: each.type.tensor_type.elem_type for each in onnx.load("tuned/model.onnx").graph.input}
    number, word = onnx.TensorProto.FLOAT, onnx.TensorProto.STRING
    assert inputs == {"mass": number, "colour": word, "size": word, "age": number}


def test_the_encoding_is_what_numpy_makes_of_the_table(command, onnxfit, rng):
    save_network(7)
    rows = [row | {"label": i % 3} for i, row in enumerate(table(rng))]
    command.train(rows, lr=0, epochs=1, holdout=0, standardize=True)
    masses, ages = (np.array([row[name] for row in rows], float) for name in ("mass", "age"))
    first = [(5000 - masses.mean()) / masses.std(), 0, 1, 0, 0, 1, 0]
    second = [(3000 - masses.mean()) / masses.std(), 1, 0, 0, 0, 0, (2 - np.nanmean(ages)) / np.nanstd(ages)]
    expected = run_onnxruntime(onnx.load("base/model.onnx"), {"x": np.float32([first, second])})["y"]
    arrays = {name: x.astype(str) if x.dtype == object else x for name, x in feeds(*ODD_ROWS[:2]).items()}
    np.testing.assert_allclose(onnxfit.run(Path("tuned/model.onnx"), arrays)["y"], expected, atol=1e-5)
    with pytest.raises(Refused, match='array "colour": the model takes strings there'):
        onnxfit.run(Path("tuned/model.onnx"), arrays | {"colour": np.zeros((2, 1), int)})


def test_a_tuned_file_trains_further_and_takes_a_new_head_and_an_adapter(command, rng):
    save_network(7)
    rows = table(rng)
    command.train(rows, epochs=40, lora=2, adapter_out="adapter")
    command("merge", "base", adapter="adapter", out="merged.onnx")
    first = onnx.load("tuned/model.onnx")
    expected = run_onnxruntime(first, feeds(*ODD_ROWS))["logits"]
    np.testing.assert_allclose(
        run_onnxruntime(onnx.load("merged.onnx"), feeds(*ODD_ROWS))["logits"], expected, atol=1e-5
    )
    shutil.rmtree("base")
    Path("tuned").rename("base")
    assert command.train([row | {"label": row["mass"] > 4200} for row in rows], epochs=60)["accuracy"][1] > 0.9
    second = onnx.load("tuned/model.onnx")
    assert second.graph.input == first.graph.input
    assert run_onnxruntime(second, feeds(*ODD_ROWS))["logits"].argmax(1).tolist() == [1, 0, 0]


def test_amounts_far_from_zero_are_learned(command, rng):
    save_network(2, outputs=1)
    rows = [{"a": a, "b": b, "target": 50_000 + 30 * a} for a, b in rng.normal(200, 40, (150, 2)).tolist()]
    assert command.train(rows, lr=0.01, epochs=100)["rmse"][1] < 100
    answer = run_onnxruntime(onnx.load("tuned/model.onnx"), {"x": np.float32([[220, np.nan]])})["y"]
    assert answer.item() == pytest.approx(56_600, abs=150)


def test_a_model_that_knows_the_raw_values_keeps_them(command, rng):
    Path("base").mkdir()
    model = sketch(
        "(float[n,1] x) => (float[n,2] y) { y = Gemm(x, w, b) }", w=np.float32([[0, 0.02]]), b=np.float32([0, -80])
    )
    onnx.save(model, "base/model.onnx")
    rows = [{"mass": row["mass"], "label": int(row["mass"] > 4000)} for row in table(rng)]
    assert command.train(rows, lr=0, epochs=1)["accuracy"] == (1, 1)
    assert [each.op_type for each in onnx.load("tuned/model.onnx").graph.node] == ["Gemm"]


def test_a_pipeline_that_is_there_gets_the_raw_values(command, rng):
    text = """(float[n,1] mass, string[n,1] colour) => (string[n] label, float[n,3] p) {
      f = ai.onnx.ml.Imputer<imputed_value_floats=[4000.0], replaced_value_float=0.0>(mass)
      s = ai.onnx.ml.Scaler<offset=[4000.0], scale=[0.002]>(f)
      gap = ai.onnx.ml.LabelEncoder<keys_strings=[""], values_int64s=[1], default_int64=0>(colour)
      isGap = Cast<to=9>(gap) c = Where(isGap, usual, colour)
      o = ai.onnx.ml.OneHotEncoder<cats_strings=["red", "blue"]>(c) e = Flatten(o) x = Concat<axis=1>(s, e)
      label, p = ai.onnx.ml.LinearClassifier<classlabels_strings=["rare", "light", "heavy"], post_transform="SOFTMAX",
        coefficients=[0.1, 0.2, 0.3, 0.1, 0.3, 0.2, 0.2, 0.1, 0.3], intercepts=[0.1, 0.2, 0.3]>(x) }"""
    model = sketch(text, usual=np.array(["red"], object))
    model.opset_import.add(domain="ai.onnx.ml", version=2)
    model.graph.node[0].attribute[1].f = np.nan
    Path("base").mkdir()
    onnx.save(model, "base/model.onnx")
    rows = [{name: row[name] for name in ("label", "colour", "mass")} for row in table(rng)]
    rows[0] |= {"mass": None, "colour": None, "label": "rare"}
    assert command.train(rows, lr=0.2, epochs=100, holdout=0)["accuracy"][1] > 0.9
    tuned = onnx.load("tuned/model.onnx")
    assert [each.op_type for each in tuned.graph.node].count("Imputer") == 1
    odd = [*ODD_ROWS[:2], ODD_ROWS[2] | {"colour": ""}]
    outputs = run_onnxruntime(tuned, feeds(*odd))
    assert outputs["label"].tolist() == ["heavy", "light", "rare"]
    answers = package.predict("tuned", odd)
    np.testing.assert_allclose([each["score"] for each in answers], outputs["p"].max(1), atol=1e-5)


def test_a_file_that_expects_scaled_features_still_gets_them(command, onnxfit):
    """Format 1 has the scaled values: here (x - [1, 2, 4, 8]) / [1, 2, 4, 8]."""
    save_network(4, outputs=2)
    onnxfit("train", "base/model.onnx", data=FIXTURES / "prepared-1/train.npz", loss="cross-entropy", out="old.onnx")
    old = onnx.load("old.onnx")
    logits = run_onnxruntime(old, {"x": np.float32([[2, 1, 0, -1]])})["y"][0]
    Path("rows.csv").write_text("a,b,c,d,kind\n3,4,4,0,y\n3,4,4,0,x\n")
    assert command.predict(3, 4, 4, 0, model="old.onnx")[0]["score"] == pytest.approx(1 / (1 + np.exp(-np.ptp(logits))))
    assert command.eval("rows.csv", "old.onnx")["loss"] == pytest.approx(
        np.logaddexp(*logits) - logits.mean(), rel=1e-5
    )
    command("prepare", "old.onnx", data="rows.csv", out="new.npz")
    np.testing.assert_allclose(onnxfit.run(Path("old.onnx"), Path("new.npz"))["y"][0], logits, atol=1e-5)
    command("train", "old.onnx", data="rows.csv", lr=0, out="again.onnx")
    assert onnx.load("again.onnx").graph.node == old.graph.node
    assert command.predict(3, 4, 4, 0, model="again.onnx") == command.predict(3, 4, 4, 0, model="old.onnx")


def test_prepared_data_with_an_encoding_of_format_1_still_serves(command, onnxfit):
    """It was made with --standardize from "mass,colour,kind", "10,red,x", "30,blue,y" and ",red,y"."""
    save_network(3, outputs=2)
    expected = run_onnxruntime(onnx.load("base/model.onnx"), {"x": np.float32([[-1, 0, 1], [1, 1, 0], [0, 0, 1]])})
    outputs = onnxfit.run(Path("base/model.onnx"), FIXTURES / "encoded-1/train.npz")
    np.testing.assert_allclose(outputs["y"], expected["y"], atol=1e-6)


def test_columns_that_do_not_fit_and_a_damaged_record_are_named(command, onnxfit, rng):
    save_network(9)
    with pytest.raises(Refused, match="takes 9 numbers, but the columns have 7 or 6 or 5 or 4"):
        command.train(table(rng))
    save_network(7)
    arrays = command.prepare(table(rng))
    assert set(weights_of(onnxfit.train(Path("base/model.onnx"), arrays, loss="cross-entropy"))) == set("wbvc")
    notes = json.loads(str(arrays["preparation"]))
    del notes["numbers"]["encoding"]["inputs"][0]["parts"][0]["fill"]
    with pytest.raises(Refused, match="how it was prepared is damaged"):
        onnxfit.run(Path("base/model.onnx"), arrays | {"preparation": json.dumps(notes)})
