"""`prepare` on tables of numbers, and what their labels become."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import Refused, declare, make_model, node, run_onnxruntime
from models import linear

X = [[1.5, -2, 1200.25, 0.125], [2.5, 3, 14000, 1.25]]
CLEAN = "a,b,c,d,kind\n1.5,-2,1200.25,0.125,x\n2.5,3,14000,1.250,y\n"
SAME_CONTENT = {
    "clean": CLEAN,
    "decimal commas": "a;b;c;d;kind\n1,5;-2;1200,25;0,125;x\n2,5;3;14000;1,250;y\n",
    "quoted decimal commas": 'a,b,c,d,kind\n"1,5",-2,"1200,25","0,125",x\n"2,5",3,14000,"1,250",y\n',
    "thousands": 'a,b,c,d,kind\n1.5,-2,"1,200.25",0.125,x\n2.5,3,"14,000",1.250,y\n',
    "german thousands": "a;b;c;d;kind\n1,5;-2;1.200,25;0,125;x\n2,5;3;14.000;1,250;y\n",
    "typeset": "a;b;c;d;kind\n+1,5;\u22122;1\u202f200,25;,125;x\n2,5;3;1,4E4;1,25;y\n",
    "an id": "ID,a,b,kind,c,d\n7,1.5,-2,x,1200.25,0.125\n8,2.5,3,y,14000,1.25\n",
    "lists": "\n".join(json.dumps({"x": x, "label": label}) for x, label in zip(X, "xy", strict=True)),
}
FAULTS = {
    'line 2, column "a": "1.5 kg" is not a plain, finite number': CLEAN.replace("1.5", "1.5 kg"),
    '"2.5kg" is not a plain': CLEAN.replace("1.5", "2.5kg").replace("\n2.5,", "\n3kg,"),
    "not clear which column has the labels.*--labels": "x,y,z,t,activity\n1,2,3,4,0\n1,2,3,4,1\n",
    'not clear.*"colour"': "a,b,c,colour,kind\n1,2,3,red,x\n1,2,3,blue,y\n",
    "line 4.*nothing but its first cell": "kind,a,b,c,d\nx,1,2,3,4\ny,1,2,3,4\nSource: a survey\n",
    '"1e99" is not a plain': CLEAN.replace("1.5", "1e99"),
    r'"\(2\)" is not a plain': CLEAN.replace("-2", "(2)"),
    '"1,200" may be 1200 or 1.2.*--decimal': 'a,b,c,d,kind\n1,2,"1,200",4,x\n1,2,3,4,y\n',
    '"1.200" may be 1.2 or 1200': "a;b;c;d;kind\n1;2;1.200;4;x\n1;2;3;4;y\n",
    'line 3, column "a": "2,5" does not have the decimal point': CLEAN.replace("\n2.5", '\n"2,5"'),
    "takes 4 numbers, but the columns have 5.*--ignore": "a,b,c,d,e,label\n1,2,3,4,5,x\n1,2,3,4,5,y\n",
    "looks like an example": "1.5,2,3,4,x\n5,6,7,8,y\n",
    'line 4, column "label": "n/a" is not a plain': "a,b,c,d,label\n1,2,3,4,0.5\n1,2,3,4,0.7\n1,2,3,4,n/a\n",
}


@pytest.fixture(autouse=True)
def model(prepare, rng):
    prepare.use(linear(rng))


@pytest.mark.parametrize("form", SAME_CONTENT)
def test_every_way_to_write_numbers_gives_the_same_arrays(prepare, form):
    arrays = prepare(SAME_CONTENT[form])
    assert (arrays["x"].tolist(), arrays["x"].dtype, arrays["labels"].tolist()) == (X, np.float32, [0, 1])


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(prepare, message):
    with pytest.raises(Refused, match=message):
        prepare(FAULTS[message])


@pytest.mark.parametrize(("mark", "value"), [("point", 1.25), ("comma", 1250)])
def test_the_decimal_mark_can_be_given(prepare, mark, value):
    assert prepare("a;b;c;d;kind\n1.250;2;3;4;x\n1;2;3;4;y\n", decimal=mark)["x"][0, 0] == value


@pytest.mark.parametrize(
    ("cells", "options", "labels", "advice"),
    [
        ("2 0 2.0", {}, [2, 0, 2], "--data train.npz --loss cross-entropy --lr"),
        ("2.000 0.000 1.000", {}, [2, 0, 1], "--loss cross-entropy"),
        ("2.000000000000000000e+00 0.0e+00 1.0e+00", {}, [2, 0, 1], "--loss cross-entropy"),
        ("10 9 10", {}, [1, 0, 1], "--head classifier:2"),
        ("TRUE false true", {"loss": "bce"}, [[1], [0], [1]], "--head classifier:1 --loss bce"),
        ("0.25 0.75 0.25", {"loss": "bce"}, [[0.25], [0.75], [0.25]], "--head classifier:1 --loss bce"),
        ("0.5 2 1", {}, [[0.5], [2], [1]], "--head regressor:1 --loss mse"),
        ("5 2 1", {"loss": "l1"}, [[5], [2], [1]], "--head regressor:1 --loss l1"),
        ("5 2 1", {"labels": ["y", "e"], "ignore": []}, [[5, 0], [2, 0], [1, 0]], "--head regressor:2"),
    ],
)
def test_labels_choose_the_loss_and_the_head(prepare, onnxfit, cells, options, labels, advice):
    table = "a,b,c,d,e,y\n" + "".join(f"1,2,3,4,0,{cell}\n" for cell in cells.split())
    assert prepare(table, **{"ignore": "e", **options})["labels"].tolist() == labels
    assert advice in " ".join(prepare.command)
    onnxfit(*prepare.command)


def test_a_classifier_keeps_its_own_class_numbers(prepare):
    Path("hub/config.json").write_text(json.dumps({"id2label": {"0": "Y", "1": "Z", "2": "X"}}))
    assert prepare(CLEAN)["labels"].tolist() == [2, 0]
    assert "--head" not in prepare.command


def test_the_scaling_comes_from_the_training_rows_alone(prepare, onnxfit, rng):
    x = rng.normal(100, 20, (40, 4)).round(2)
    x[:, 3] = 7
    table = "a,b,c,d,label\n" + "".join(f"{a},{b},{c},{d},{i}\n" for i, (a, b, c, d) in enumerate(x))
    arrays = prepare(table, standardize=True, holdout=0.25, loss="mse")
    held_out = prepare.load("train.eval.npz")
    kept, others = (part["labels"].ravel().astype(int) for part in (arrays, held_out))
    assert sorted([*kept, *others]) == list(range(40)) and len(others) == 10
    np.testing.assert_allclose(arrays["x"], x[kept], rtol=1e-6)
    expected = ((x - x[kept].mean(0)) / [*x[kept].std(0)[:3], 1]).astype(np.float32)
    train = prepare.command
    fed = onnxfit.run(prepare.model, Path("train.eval.npz"))["y"]
    np.testing.assert_allclose(fed, run_onnxruntime(onnx.load(prepare.model), {"x": expected[others]})["y"], atol=1e-4)

    reordered = f"LABEL,d,c,b,a\n0,{','.join(map(str, x[0, ::-1]))}\n"
    np.testing.assert_allclose(prepare(reordered, like="train.npz", out="like.npz")["x"], x[:1], rtol=1e-6)
    onnxfit(*train, eval_data="like.npz")
    prepare("p,q,r,s\n1,2,3,4\n", like="train.npz", features=list("pqrs"), out="renamed.npz")
    onnxfit("run", "tuned.onnx", data="renamed.npz", out="outputs.npz")
    prepare(table, standardize=True, loss="mse", out="own.npz")
    with pytest.raises(Refused, match=r"own\.npz: its columns are not chosen and scaled like those of train\.npz"):
        onnxfit(*train, eval_data="own.npz")
    with pytest.raises(Refused, match=r"like those of tuned\.onnx"):
        onnxfit("eval", "tuned.onnx", data="own.npz", loss="mse")


def test_each_of_several_inputs_takes_the_column_of_its_name(prepare, onnxfit):
    nodes = [node("Cast", ["user"], ["cast"], to=1), node("Mul", ["cast", "age"], ["y"])]
    prepare.use(make_model(nodes, [declare("user", ["n"], np.int64), declare("age", ["n"])], [declare("y", ["n"])]))
    arrays = prepare("Age,rating,User\n30,4.5,7\n40,1,9\n", standardize=True)
    assert (arrays["user"].tolist(), arrays["age"].tolist(), arrays["labels"].tolist()) == ([7, 9], [30, 40], [4.5, 1])
    assert onnxfit.run(prepare.model, Path("train.npz"))["y"].tolist() == [-7, 9]
    with pytest.raises(Refused, match=r'line 2, column "User": 7.5 does not fit'):
        prepare("Age,rating,User\n30,4.5,7.5\n")


def test_a_file_of_format_1_still_serves(prepare):
    """It was made with --standardize from "a,b,c,d,kind", "0,0,0,0,x" and "2,4,8,16,y"."""
    arrays = prepare("a,b,c,d,kind\n3,4,4,0,y\n", like=Path(__file__).parents[1] / "fixtures/prepared-1/train.npz")
    assert (arrays["x"].tolist(), arrays["labels"].tolist()) == ([[2, 1, 0, -1]], [1])
