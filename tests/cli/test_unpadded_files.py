"""Text that would be mostly padding is stored without it."""

import json
from pathlib import Path

import numpy as np
import pytest
from harness import Refused
from preparing import CLS, PAD, RED, SEP, text_model
from sketches import sketch

FIXTURE = Path(__file__).parents[1] / "fixtures/unpadded-1/train.npz"
COPY = "(int64[n,l] input_ids) => (int64[n,l] y) { y = Identity(input_ids) }"


def test_one_long_text_among_many_short_ones(prepare, onnxfit, rng):
    prepare.use(text_model(rng))
    arrays = prepare("text,label\n" + "red " * 500 + ",a\n" + "red,b\n" * 9000)
    assert Path("train.npz").stat().st_size < 1e6 and arrays["input_ids.lengths"][:2].tolist() == [502, 3]
    ids = onnxfit.run(sketch(COPY), Path("train.npz").resolve(), batch_size=1000)["y"]
    assert ids.shape == (9001, 502) and ids[0].tolist() == [CLS, *[RED] * 500, SEP]
    assert (ids[1:] == [CLS, RED, SEP, *[PAD] * 499]).all()


def test_the_first_version_opens(onnxfit):
    assert onnxfit.run(sketch(COPY), FIXTURE)["y"].tolist() == [[5, 6, 3, 3], [3, 3, 3, 3], [7, 8, 9, 4]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids.lengths": [2, 0, 3]}, "add up to 5, but it has 6"),
        ({"input_ids.lengths": [5, 0, 1]}, "example 0: its length is 5"),
        ({"input_ids.lengths": [2.0, 0, 4]}, "integers"),
        ({"unpadded": "{"}, "damaged"),
        ({"unpadded": json.dumps({"version": 2, "arrays": {}})}, "format 2.*Upgrade"),
        ({"unpadded": json.dumps({"version": 1, "arrays": {"other": {"width": 4, "fill": 0}}})}, '"other.values"'),
        ({"unpadded": json.dumps({"version": 1, "arrays": {"input_ids": {"width": 2**44, "fill": 0}}})}, "no room"),
    ],
)
def test_a_damaged_file_is_named(onnxfit, change, message):
    with np.load(FIXTURE) as arrays, pytest.raises(Refused, match=message):
        onnxfit.run(sketch(COPY), dict(arrays) | change)
