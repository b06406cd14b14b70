"""Classifying and transcribing files of sound, and reading text from images."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
import transformers
from harness import Refused, run_onnxruntime
from PIL import Image
from sketches import sketch
from tasking import WIDTH, WORDS, save_folder, save_rows, second_half, weights

from onnxfit.tasks._scores import edit_distance

RATE, FRAME = 4000, 80
PITCHES = {"A": 300, "B": 700, "C": 1200, " ": 1700}
TEXTS = ["AB", "BCA", "CC A", "A", "BAC", "CB", "AAB", "C BA"]
FRAMES = f"u = Unsqueeze(samples, one) c = Conv<strides=[{FRAME}]>(u, k) r = Abs(c)"


def tones(text, rate=RATE):
    """Each symbol sounds for three frames, and is followed by one of silence."""
    time = np.arange(4 * FRAME * rate // RATE) / rate
    return np.concatenate([0.5 * np.sin(2 * np.pi * PITCHES[x] * time) * (time < 3 * FRAME / RATE) for x in text])


def save_model(text, files=None, **stored):
    Path("base").mkdir(exist_ok=True)
    onnx.save(sketch(text, one=np.array([1]), **weights(0, **stored)), "base/model.onnx")
    for name, content in (files or {}).items():
        Path("base", name).write_text(json.dumps(content))


def save_speller(classes, files=None):
    end = "t = Transpose<perm=[0,2,1]>(r) m = MatMul(t, w) y = Add(m, b)"
    text = f"(float[n,l] samples) => (float[n,f,{classes}] y) {{ {FRAMES} {end} }}"
    save_model(text, files, k=(16, 1, FRAME), w=(16, classes))
    # Silence starts as the blank, or it might end up writing the symbols.
    model = onnx.load("base/model.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.linspace(0, 1, classes, dtype="f") ** 9 * 5, "b"))
    onnx.save(model, "base/model.onnx")


def save_classifier(files=None):
    end = "p = GlobalAveragePool(r) f = Flatten(p) y = Gemm(f, w, b)"
    save_model(f"(float[n,l] samples) => (float[n,2] y) {{ {FRAMES} {end} }}", files, k=(8, 1, FRAME), w=(8, 2), b=2)


def save_speech(texts=TEXTS):
    Path("speech").mkdir(exist_ok=True)
    for i, text in enumerate(texts):
        soundfile.write(f"speech/{i}.wav", tones(text), RATE)
    save_rows(
        [{"file_name": f"{i}.wav", "text": x.lower() + "."} for i, x in enumerate(texts)], "speech/metadata.jsonl"
    )


def test_any_rate_and_format_gives_the_same_samples(command):
    save_classifier()
    for name, rate, channels in (("a/1.wav", RATE, 1), ("a/2.flac", 44100, 2), ("b/3.WAV", 8000, 1)):
        Path("clips", name).parent.mkdir(parents=True, exist_ok=True)
        samples = np.sin(2 * np.pi * 300 * np.arange(rate // 2) / rate) / 2
        soundfile.write(Path("clips", name), np.stack([samples] * channels, 1), rate)
    for row in command.prepare("clips", sample_rate=RATE)["samples"]:
        np.testing.assert_allclose(row[99:-99], np.sin(2 * np.pi * 300 * np.arange(2000) / RATE)[99:-99] / 2, atol=2e-3)
    Path("clips/b/4.wav").write_text("RIFF")
    with pytest.raises(Refused, match=r"clips/b/4\.wav: cannot read the sound"):
        command.prepare("clips")


def test_recordings_of_any_length_are_classified(command, rng):
    save_classifier()
    for i in range(24):
        Path("clips", "AB"[i % 2]).mkdir(parents=True, exist_ok=True)
        soundfile.write(f"clips/{'AB'[i % 2]}/{i}.wav", tones("AB"[i % 2] * rng.integers(2, 9)), RATE)
    assert command.train("clips", batch_size=4)["accuracy"][1] == 1
    samples = {"samples": np.float32([tones("BBB")])}
    assert run_onnxruntime(onnx.load("tuned/model.onnx"), samples)["logits"].argmax() == 1
    assert command.predict("clips/B/1.wav")[0]["label"] == "B"


@pytest.mark.parametrize("family", ["Wav2Vec2", "Whisper", "SeamlessM4T"])
def test_features_are_those_of_transformers(command, rng, family):
    extractor = getattr(transformers, f"{family}FeatureExtractor")()
    samples = np.float32(rng.normal(0, 0.1, 8000))
    expected = extractor(samples, sampling_rate=16000, return_tensors="np")[extractor.model_input_names[0]]
    axes = ",".join(["n", *map(str, expected.shape[1:])])
    text = f"(float[{axes}] x) => (float[n,2] y) {{ f = Flatten(x) m = ReduceMean<axes=[1]>(f) y = MatMul(m, w) }}"
    save_model(text, {"preprocessor_config.json": extractor.to_dict()}, w=(1, 2))
    for name in "ab":
        Path("clips", name).mkdir(parents=True)
        soundfile.write(f"clips/{name}/1.wav", samples, 16000, "FLOAT")
    np.testing.assert_array_equal(command.prepare("clips")["x"][:1], expected)


VOCABULARY = {"C": 0, "<s>": 1, "|": 2, "A": 3, "B": 4, "<pad>": 5}


def test_ctc_learns_the_models_own_symbols(command):
    save_speller(6, {"vocab.json": VOCABULARY})
    save_speech()
    assert command.prepare("speech")["labels"][2].tolist() == [0, 0, 2, 3]
    before, after = command.train("speech", epochs=150)["wer"]
    assert before > 0.5 and after == 0
    best = run_onnxruntime(onnx.load("tuned/model.onnx"), {"samples": np.float32([tones("BAC")])})["y"][0].argmax(-1)
    assert [number for i, number in enumerate(best) if number != 5 and (i == 0 or number != best[i - 1])] == [4, 3, 0]
    assert command.predict("speech/2.wav") == [{"text": "CC A"}]
    assert command.eval("speech")["cer"] == 0


def test_texts_that_ctc_cannot_write_are_named(command):
    save_speller(6, {"vocab.json": VOCABULARY})
    save_speech()
    for text, message in (
        ("a 7", r'line 1, column "text": the model has no symbol for "7"'),
        ("ab" * 9, "more symbols"),
    ):
        save_rows([{"file_name": "0.wav", "text": text}], "speech/metadata.jsonl")
        with pytest.raises(Refused, match=message):
            command.train("speech")
    with pytest.raises(Refused, match="would hear only a part"):
        command.train("speech", max_seconds=0.11)


def test_a_line_of_text_is_read_from_an_image_with_a_new_alphabet(command):
    end = "s = Squeeze(r, two) t = Transpose<perm=[2,0,1]>(s) m = MatMul(t, w) y = Add(m, b)"
    text = f"(float[n,1,8,48] x) => (float[12,n,9] y) {{ c = Conv<strides=[1,4]>(x, k, o) r = Relu(c) {end} }}"
    Path("base").mkdir()
    onnx.save(sketch(text, two=np.array([2]), **weights(0, k=(16, 1, 8, 4), o=16, w=(16, 9), b=9)), "base/model.onnx")
    Path("lines").mkdir()
    for i, written in enumerate(TEXTS):
        pixels = np.zeros((8, 48), np.uint8)
        for place, symbol in enumerate(written):
            pixels[2 * list(PITCHES).index(symbol), 12 * place : 12 * place + 8] = 255
        Image.fromarray(pixels).save(f"lines/{i}.png")
        Path(f"lines/{i}.gt.txt").write_text(written + "\n")
    assert command.train("lines", epochs=150)["cer"][1] == 0
    assert command.predict("lines/7.png") == [{"text": "C BA"}]


def test_an_encoder_with_a_decoder_writes_what_it_hears(command):
    end = "t = Transpose<perm=[0,2,1]>(r) last_hidden_state = Tanh(t)"
    text = f"(float[n,640] samples) => (float[n,8,{WIDTH}] last_hidden_state) {{ {FRAMES} {end} }}"
    encoder, decoder = sketch(text, one=np.array([1]), **weights(3, k=(WIDTH, 1, FRAME))), second_half()
    # It sees all that the encoder gives.
    del decoder.graph.input[0]
    decoder.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, 1), int), "encoder_attention_mask"))
    files = {"encoder_model.onnx": encoder, "decoder_model.onnx": decoder}
    save_folder("base", files, marks=False, config={"decoder_start_token_id": WORDS.index("[CLS]")})
    spoken = {"A": "red cat", "B": "green dog", "C": "blue"}
    for symbol in spoken:
        soundfile.write(f"{symbol}.flac", tones(symbol * 2), RATE)
    rows = [{"audio": f"{symbol}.flac", "sentence": words} for symbol, words in spoken.items()]
    assert command.train(rows, epochs=80)["wer"][1] == 0
    soundfile.write("long.wav", tones("BBCC"), RATE)
    assert command.predict("A.flac", "long.wav") == [{"text": "red cat"}, {"text": "green dog blue"}]


@pytest.mark.parametrize(
    ("a", "b", "edits"), [("kitten", "sitting", 3), ("", "ab", 2), ("ab", "", 2), ("flaw", "lawn", 2)]
)
def test_edits_are_counted(a, b, edits):
    assert edit_distance(a, b) == edits
