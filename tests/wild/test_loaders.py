"""Tuned folders load unedited in other people's libraries, and answer there as they do here."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import onnxfit
import onnxfit.prepare

BUILD = Path(__file__).resolve().parents[2] / "build"
WILD = BUILD / "wild"
MINILM = "hf://Xenova/all-MiniLM-L6-v2"
INTENTS = {"Where is my card?": "card_arrival", "I forgot my PIN": "lost_pin", "Why was I charged?": "extra_fee"}
CHAT = [{"prompt": text, "completion": intent} for text, intent in INTENTS.items()]


def answer_of(environment, code, *arguments):
    """What the code prints last, as JSON. It finds `arguments` as `given`."""
    library = BUILD / "peer/lib/libstdc++.so.6"
    done = subprocess.run(
        [BUILD / environment / "bin/python", "-c", f"import json\ngiven = {[*map(str, arguments)]}\n{code}"],
        env=os.environ | ({"LD_PRELOAD": str(library)} if library.exists() else {}),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture
def tune(tmp_path):
    def tune(model, rows, **options):
        (data := tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        onnxfit.train(model, data, f"{tmp_path}/tuned/", **options)
        return tmp_path / "tuned"

    yield tune
    for path in tmp_path.rglob("*.onnx*"):  # pytest would keep these gigabytes for several runs.
        path.unlink()


def test_a_pipeline_gives_the_new_labels(tune):
    folder = tune(WILD / "reranker", [{"text": text, "label": intent} for text, intent in INTENTS.items()])
    code = """
from optimum.onnxruntime import ORTModelForSequenceClassification as Loader
from transformers import pipeline
print(json.dumps(pipeline("text-classification", Loader.from_pretrained(given[0]), tokenizer=given[0])(given[1:])))"""
    theirs, ours = answer_of("wild_optimum", code, folder, *INTENTS), onnxfit.predict(folder, INTENTS.keys())
    assert [answer["label"] for answer in theirs] == list(INTENTS.values())
    assert [answer["score"] for answer in ours] == pytest.approx([answer["score"] for answer in theirs], abs=1e-4)


@pytest.mark.parametrize("is_merged", [True, False])
def test_optimum_generates_with_the_tuned_cached_decoder(tune, is_merged):
    targets = ["card arrival", "the PIN is lost", "an extra fee"]
    rows = [{"source": text, "target": target} for text, target in zip(INTENTS, targets, strict=True)]
    folder = tune(WILD / "t5_cached", rows, epochs=25, dropout=0)
    code = f"""
from optimum.onnxruntime import ORTModelForSeq2SeqLM
from transformers import AutoTokenizer
model = ORTModelForSeq2SeqLM.from_pretrained(given[0], use_cache=True, use_merged={is_merged})
tokenizer = AutoTokenizer.from_pretrained(given[0])
ids = model.generate(**tokenizer(given[1:], padding=True, return_tensors="pt"))
print(json.dumps(tokenizer.batch_decode(ids, skip_special_tokens=True)))"""
    assert answer_of("wild_optimum", code, folder, *INTENTS) == targets
    assert [answer["text"] for answer in onnxfit.predict(folder, INTENTS.keys())] == targets


@pytest.mark.parametrize("name", ["genai", "genai_int4"])
def test_genai_chats(tune, name):
    folder = tune(WILD / name, CHAT, epochs=25)
    code = """
import onnxruntime_genai as genai
model = genai.Model(given[0])
tokenizer, answers = genai.Tokenizer(model), []
for text in given[1:]:
    ids = tokenizer.encode(tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": text}])))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(ids) + 10)
    generator = genai.Generator(model, settings)
    generator.append_tokens(ids)
    while not generator.is_done():
        generator.generate_next_token()
    answers.append(tokenizer.decode(generator.get_sequence(0)[len(ids):]))
print(json.dumps(answers))"""
    assert answer_of("wild_exporters", code, folder, *INTENTS) == list(INTENTS.values())
    assert [answer["text"] for answer in onnxfit.predict(folder, INTENTS.keys())] == list(INTENTS.values())


def test_fastembed_gives_our_vectors(tune):
    folder = tune(MINILM, [{"anchor": text, "positive": intent} for text, intent in INTENTS.items()], lr=1e-4)
    code = """
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
TextEmbedding.add_custom_model("tuned", PoolingType.MEAN, True, ModelSource(hf="tuned"), 384)
print(json.dumps([x.tolist() for x in TextEmbedding("tuned", specific_model_path=given[0]).embed(given[1:])]))"""
    theirs = answer_of("wild_exporters", code, folder, *INTENTS)
    tuned, before = ([x["embedding"] for x in onnxfit.predict(model, INTENTS.keys())] for model in (folder, MINILM))
    np.testing.assert_allclose(tuned, theirs, atol=1e-5)
    assert np.abs(np.subtract(before, theirs)).max() > 1e-3


@pytest.mark.parametrize("name", ["smol", "genai"])
def test_peft_gets_our_loss_and_we_get_pefts(tune, tmp_path, name):
    folder = tune(WILD / name, CHAT[:1], epochs=3, adapter_out=f"{tmp_path}/adapter/")
    onnxfit.prepare.prepare(WILD / name, tmp_path / "data.jsonl", data := tmp_path / "data.npz")
    code = """
import numpy, peft, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
model = peft.PeftModel.from_pretrained(model, given[0])
model.save_pretrained(given[2])
arrays = {name: torch.tensor(numpy.load(given[1])[name]).long() for name in ("input_ids", "labels")}
print(model(**arrays).loss.item())"""
    theirs = answer_of("wild_exporters", code, tmp_path / "adapter", data, tmp_path / "pefts")
    assert onnxfit.evaluate(folder, data, loss="next-token").loss == pytest.approx(theirs, rel=1e-3)
    again = onnxfit.evaluate(WILD / name, data, loss="next-token", adapter=tmp_path / "pefts")
    assert again.loss == pytest.approx(theirs, rel=1e-3)
    assert onnxfit.evaluate(WILD / name, data, loss="next-token").loss > 1.2 * theirs
