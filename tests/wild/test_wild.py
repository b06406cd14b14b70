"""Other people's files train as they are: the first loss is ONNX Runtime's, it falls, and the result loads."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from models import floats, log_softmax

WILD = Path(__file__).resolve().parents[2] / "build/wild"
SILERO = WILD / "packages/silero_vad/data"
WAKE = WILD / "packages/openwakeword/resources/models"
OCR = WILD / "packages/rapidocr_onnxruntime/models"


def outputs_of(path, arrays):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {port.name: arrays[port.name] for port in session.get_inputs()})


def of_labels(log_probabilities, labels):
    return -np.take_along_axis(log_probabilities, labels[..., None], -1)[..., 0]


def binary(p, labels):
    return -np.mean(np.where(labels, np.log(p.astype(np.float64)), np.log1p(-p.astype(np.float64))))


def flags(rng, *shape):
    return rng.integers(2, size=shape).astype(np.float32)


@pytest.fixture
def check(onnxfit):
    def check(path, arrays, expected, implied=None, lr=1e-4, **options):
        """`implied` is what ONNX Runtime needs besides the arrays."""
        out = onnxfit.folder / "tuned.onnx"
        onnxfit.train(path, arrays, out=out, steps=4, batch_size=1024, lr=lr, **options)
        assert onnxfit.losses[0] == pytest.approx(expected, rel=1e-3)
        assert onnxfit.losses[-1] < onnxfit.losses[0]
        session = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"])
        if implied is not None:
            assert np.isfinite(
                session.run(None, {x.name: (implied | arrays)[x.name] for x in session.get_inputs()})[0]
            ).all()
        out.unlink()

    return check


@pytest.mark.parametrize("has_state", [False, True])
def test_silero(check, rng, has_state):
    path, state = SILERO / "silero_vad.onnx", {"state": floats(rng, 2, 6, 128) * has_state}
    arrays = {"input": floats(rng, 6, 576) / 10, "sr": np.array(16000), "labels": flags(rng, 6, 1)}
    expected = binary(outputs_of(path, arrays | state)[0], arrays["labels"])
    check(path, arrays | (state if has_state else {}), expected, state, loss="bce")


def test_silero_on_a_sequence(check, onnxfit, rng):
    path, state = SILERO / "silero_vad_16k_sequence.onnx", dict.fromkeys("hc", np.zeros((1, 1, 128), np.float32))
    arrays = {"input": floats(rng, 20, 576) / 10, "labels": flags(rng, 20)}
    expected = binary(outputs_of(path, arrays | state)[0], arrays["labels"])
    assert onnxfit.eval(path, arrays, loss="bce", batch_size=8)["loss"] == pytest.approx(expected, rel=1e-3)
    check(path, arrays, expected, state, loss="bce")


def test_magika(check, rng):
    path = WILD / "packages/magika/models/standard_v3_3/model.onnx"
    arrays = {"bytes": rng.integers(32, 127, (4, 2048), np.int32), "labels": rng.integers(214, size=4)}
    expected = of_labels(np.log(outputs_of(path, arrays)[0]), arrays["labels"]).mean()
    check(path, arrays, expected, {}, loss="cross-entropy")


def test_a_wake_word(check, rng):
    path, arrays = WAKE / "hey_jarvis_v0.1.onnx", {"x.1": floats(rng, 4, 16, 96), "labels": np.ones((4, 1), np.float32)}
    p = np.concatenate([outputs_of(path, {"x.1": x[None]})[0] for x in arrays["x.1"]])
    check(path, arrays, binary(p, arrays["labels"]), loss="bce")


def test_a_head_on_the_wake_words_embedding(check, onnxfit, rng):
    path, arrays = WAKE / "embedding_model.onnx", {"input_1": floats(rng, 4, 76, 32, 1), "labels": np.arange(4) % 3}
    untrained = onnxfit.train(path, arrays, head="classifier:3", steps=0)
    head = {x.name: np.frombuffer(x.raw_data, np.float32) for x in untrained.graph.initializer if "head." in x.name}
    logits = outputs_of(path, arrays)[0].reshape(4, 96) @ head["head.weight"].reshape(3, 96).T + head["head.bias"]
    check(path, arrays, of_labels(log_softmax(logits), arrays["labels"]).mean(), {}, head="classifier:3", lr=1e-5)


def test_a_spectrogram_trains_only_a_head(check, onnxfit, rng):
    path, arrays = WAKE / "melspectrogram.onnx", {"input": floats(rng, 4, 1280), "labels": np.arange(4) % 3}
    assert onnxfit.inspect(path)["trainable_parameters"] == 0
    onnxfit.train(path, arrays, head="classifier:3", steps=0, out=(start := onnxfit.folder / "start.onnx"))
    expected = of_labels(log_softmax(outputs_of(start, arrays)[0]), arrays["labels"]).mean()
    check(path, arrays, expected, {}, head="classifier:3")


def test_text_detection(check, onnxfit, rng):
    path, arrays = OCR / "ch_PP-OCRv4_det_infer.onnx", {"x": floats(rng, 2, 3, 64, 64)}
    p = outputs_of(path, arrays)[0]
    check(path, arrays | {"labels": np.full_like(p, 0.5)}, np.mean((p - 0.5) ** 2), {}, loss="mse")
    arrays["labels"] = rng.integers(3, size=(2, 64, 64))
    onnxfit.train(path, arrays, head="classifier:3", steps=0, out=(start := onnxfit.folder / "start.onnx"))
    expected = of_labels(log_softmax(np.moveaxis(outputs_of(start, arrays)[0], 1, -1)), arrays["labels"]).mean()
    check(path, arrays, expected, {}, head="classifier:3")


@pytest.mark.parametrize("name", ["ch_PP-OCRv4_rec_infer", "ch_ppocr_mobile_v2.0_cls_infer"])
def test_text_recognition_and_direction(check, rng, name):
    path, arrays = OCR / f"{name}.onnx", {"x": floats(rng, 2, 3, 48, 96)}
    p = outputs_of(path, arrays)[0]
    arrays["labels"] = np.argsort(p)[..., -2]
    check(path, arrays, of_labels(np.log(p), arrays["labels"]).mean(), {}, loss="cross-entropy", lr=1e-5)


def test_yolo(check, onnxfit, rng):
    path, arrays = WILD / "yolo/yolo11n.onnx", {"images": rng.random((1, 3, 64, 64), np.float32)}
    assert not any(x["trainable"] for x in onnxfit.inspect(path)["tensors"] if "dfl" in x["name"])
    y = outputs_of(path, arrays)[0]
    check(path, arrays | {"labels": 0.9 * y}, np.mean((0.1 * y) ** 2), {}, loss="mse", lr=1e-6)


@pytest.mark.parametrize("name", ["mlp_classifier", "binary_mlp", "logistic"])
def test_scikit_classifiers(check, name):
    path, wine = WILD / f"scikit/{name}.onnx", np.load(WILD / "scikit/wine.npz")
    arrays = {"X": wine["x"], "labels": (wine["classes"] - 1) % 2 if "binary" in name else wine["classes"]}
    rows = outputs_of(path, arrays)[1]
    expected = -np.mean([np.log(row[label]) for row, label in zip(rows, arrays["labels"], strict=True)])
    check(path, arrays, expected, {}, loss="cross-entropy", lr=0.01)


@pytest.mark.parametrize("name", ["mlp_regressor", "ridge"])
def test_scikit_regressors(check, name):
    path, wine = WILD / f"scikit/{name}.onnx", np.load(WILD / "scikit/wine.npz")
    arrays = {"X": wine["x"], "labels": wine["amounts"]}
    check(path, arrays, np.mean((outputs_of(path, arrays)[0] - arrays["labels"]) ** 2), {}, loss="mse", lr=1e-3)


def texts(rng, side="right"):
    mask = (np.arange(8) < np.array([[8], [5]])).astype(np.int64)
    mask = mask if side == "right" else mask[:, ::-1].copy()
    return {"input_ids": rng.integers(1000, 2000, mask.shape) * mask, "attention_mask": mask}


@pytest.mark.parametrize("name", ["reranker", "optimised"])
def test_a_reranker(check, rng, name):
    path, arrays = WILD / name / "model.onnx", texts(rng)
    arrays |= {"token_type_ids": 0 * arrays["input_ids"], "labels": np.ones((2, 1), np.float32)}
    expected = np.logaddexp(0, -outputs_of(path, arrays)[0]).mean()
    check(path, arrays, expected, {}, loss="bce", lr=1e-5)


def test_the_start_of_an_answer(check, rng):
    path, arrays = WILD / "squad/model.onnx", texts(rng) | {"labels": np.array([6, 2])}
    logits = np.where(arrays["attention_mask"], outputs_of(path, arrays)[0], -np.inf)
    check(path, arrays, of_labels(log_softmax(logits), arrays["labels"]).mean(), {}, loss="cross-entropy", lr=1e-5)


def next_token_loss(logits, arrays, mask):
    counts = (mask[:, 1:] & mask[:, :-1]).astype(bool)
    return of_labels(log_softmax(logits[:, :-1]), arrays["input_ids"][:, 1:])[counts].mean()


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_a_decoder_beside_its_encoder(check, rng, name):
    path, arrays = WILD / name / "decoder_model.onnx", {"input_ids": rng.integers(1000, 2000, (2, 8))}
    arrays["encoder_hidden_states"] = floats(rng, 2, *((8, 512) if name == "t5" else (1500, 384))) / 5
    if name == "t5":
        arrays["encoder_attention_mask"] = texts(rng)["attention_mask"]
    expected = next_token_loss(outputs_of(path, arrays)[0], arrays, np.ones((2, 8), int))
    check(path, arrays, expected, {}, loss="next-token", lr=1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["smol", "genai"])
def test_a_language_model(check, rng, name, side):
    path, arrays = WILD / name / "model.onnx", texts(rng, side)
    ports = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).get_inputs()
    losses = []
    for ids, mask in zip(*arrays.values(), strict=True):
        alone = {"input_ids": ids[mask == 1][None], "attention_mask": mask[mask == 1][None]}
        alone |= {port.name: np.zeros((1, 3, 0, 64), np.float32) for port in ports if len(port.shape) == 4}
        logits = outputs_of(path, alone | {"position_ids": np.arange(mask.sum())[None]})[0]
        losses += [next_token_loss(logits, alone, alone["attention_mask"])] * (mask.sum() - 1)
    check(path, arrays, np.mean(losses), loss="next-token", lora=4, lr=1e-3)
