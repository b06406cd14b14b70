"""Bad input gives one clear message, status 2, and no output."""

import numpy as np
import pytest
from harness import Refused, node
from models import classified, encoder, linear, texts


@pytest.fixture
def refusal(onnxfit):
    """Trains, expects a refusal, and returns its message. An earlier output must survive."""

    def train(model, data, **options):
        out = onnxfit.folder / "tuned.onnx"
        out.write_text("earlier")
        with pytest.raises(Refused) as caught:
            onnxfit.train(model, data, **{"loss": "cross-entropy", **options})
        assert out.read_text() == "earlier"
        assert not list(onnxfit.folder.glob("*.partial"))
        assert str(caught.value).count("error: ") == 1
        return str(caught.value)

    return train


def test_missing_files(refusal, rng, tmp_path):
    assert "absent.onnx: cannot open it" in refusal(tmp_path / "absent.onnx", classified(rng))
    assert "absent.npz: cannot open it" in refusal(linear(rng), tmp_path / "absent.npz")
    assert "folder" in refusal(tmp_path, classified(rng))


@pytest.mark.parametrize("kept", [0, 0.01, 0.3, 0.6, 0.99])
def test_truncated_files(onnxfit, refusal, rng, kept):
    for which in range(2):
        paths = [onnxfit.model_file(linear(rng)), onnxfit.data_file(classified(rng))]
        whole = paths[which].read_bytes()
        paths[which].write_bytes(whole[: int(kept * len(whole))])
        assert f"error: {paths[which]}: " in refusal(*paths)


def test_a_flipped_bit_in_the_data(onnxfit, refusal, rng):
    path = onnxfit.data_file(classified(rng))
    damaged = bytearray(path.read_bytes())
    damaged[250] ^= 1
    path.write_bytes(damaged)
    assert 'array "x": the archive is cut short or damaged' in refusal(linear(rng), path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, 'no array "x" for the model\'s input of that name. The file has "labels"'),
        ({"labels": None}, 'no array "labels"'),
        ({"x": np.zeros((10, 5))}, 'array "x": its shape is [10,5], but the model takes [n,4]'),
        ({"x": np.full((10, 4), "a")}, 'array "x": its dtype "<U1" is not a plain number'),
        ({"labels": np.zeros(9, int)}, 'array "x" has 10 examples, but "labels" has 9'),
        ({"labels": np.zeros((10, 2), int)}, "labels of shape [2,2] do not fit"),
        ({"labels": np.arange(10) / 2}, 'array "labels": example 1: the float64 value 0.5 cannot be used as int64'),
        ({"labels": np.arange(10)}, 'array "labels", example 3: label 3 is outside the model\'s 3 classes'),
        ({"labels": np.full(10, -1)}, "label -1 is outside"),
        ({"x": np.zeros((0, 4)), "labels": np.zeros(0, int)}, "there are no examples"),
        ({"x": np.full((10, 4), np.nan)}, 'array "x", example 0: it holds NaN'),
        ({"x": np.full((10, 4), 3e38)}, "step 1: the loss is not finite"),
    ],
)
def test_bad_arrays(refusal, rng, change, message):
    data = {name: array for name, array in (classified(rng) | change).items() if array is not None}
    assert message in refusal(linear(rng), data)


def test_an_index_out_of_range_is_found_before_training(refusal, rng):
    data = texts(rng)
    data["input_ids"][7, 2] = 99
    message = refusal(encoder(rng), data, head="classifier:3", batch_size=1, steps=1, no_shuffle=True)
    assert (
        'array "input_ids", example 7: index 99 is outside the 11 rows of "table" (Gather "/embeddings/Gather")'
        in message
    )


def test_weights_that_the_last_step_ruins_are_not_written(refusal, rng):
    assert "infinite or NaN" in refusal(linear(rng), classified(rng), optimizer="sgd", lr=1e300)


def test_unsupported_operators_are_listed_together(onnxfit, refusal, rng):
    model = linear(rng, last="Frobnicate")
    model.graph.node.extend([node("Twiddle", ["y"], ["a"], domain="org.example"), node("Frobnicate", ["a"], ["out"])])
    model.graph.output[0].name = "out"
    assert "Frobnicate (2 nodes), org.example.Twiddle (1 node)" in refusal(model, classified(rng))
    assert onnxfit.inspect(model)["unsupported"] == {"Frobnicate": 2, "org.example.Twiddle": 1}


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("absent/t.onnx", "cannot write"),
        (".", "folder"),
        ("model.onnx", "would overwrite"),
        ("data.npz", "would overwrite"),
    ],
)
def test_a_bad_output_path_is_found_before_training(refusal, rng, tmp_path, out, message):
    text = refusal(linear(rng), classified(rng), out=tmp_path / out)
    assert message in text
    assert "step" not in text


@pytest.mark.parametrize(
    "option",
    [
        *(
            {name: "nonsense"}
            for name in ("loss", "optimizer", "schedule", "head", "device", "lr", "train", "freeze", "no_decay")
        ),
        *(
            {name: -1}
            for name in ("lr", "batch_size", "accumulate", "steps", "warmup", "threads", "clip_norm", "beta1")
        ),
        {"head": "classifier:0"},
        {"momentum": 0.9},
        {"pool": "first"},
        {"no_such_flag": True},
    ],
    ids=str,
)
def test_bad_options_are_named(refusal, rng, option):
    assert "--" + next(iter(option)).replace("_", "-") in refusal(linear(rng), classified(rng), **option)


def test_nothing_to_train(refusal, rng):
    assert "no weight that trains" in refusal(linear(rng), classified(rng), freeze="*")


@pytest.mark.parametrize("command", ["train", "eval", "run", "inspect"])
def test_help_has_an_example(onnxfit, command):
    assert f"Example:\n  onnxfit {command} " in onnxfit(command, "--help")
