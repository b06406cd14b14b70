"""The folder that `train` writes, its report, and adapters in PEFT's format."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from harness import Refused, mpirun, weights_of
from models import classified, linear
from tasking import ANIMALS, COLOURS, encoder, save_chat_model, save_encoder, save_folder, save_rows

import onnxfit

ROWS = [{"text": f"{colour} {animal}", "label": animal} for colour in COLOURS for animal in ANIMALS]
CHATS = [{"prompt": colour, "completion": animal} for colour, animal in zip(COLOURS, ANIMALS, strict=True)]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(onnxfit.__path__[0]).parent)}
FIXTURE = Path(__file__).parents[1] / "fixtures/folder-1"


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def test_only_what_a_loader_reads_ships(command):
    save_encoder(secrets={"key": 1})
    for stale in ("model.safetensors", "train.csv", "README.md", "onnx/model_quantized.onnx", "LICENSE", "vocab.txt"):
        Path("base", stale).write_text("old")
    command.train(ROWS, log="tuned/log.jsonl")
    assert files_in("tuned") == [
        "LICENSE",
        "config.json",
        "log.jsonl",
        "onnx/model.onnx",
        "onnxfit.json",
        "tokenizer.json",
        "vocab.txt",
    ]
    assert sorted(os.listdir()) == ["base", "data.jsonl", "tuned"]
    assert not any(os.getcwd().encode() in Path("tuned", name).read_bytes() for name in files_in("tuned"))


@pytest.mark.parametrize("suffix", [".data", "_data"])
def test_external_data_keeps_its_name(command, suffix):
    save_encoder()
    onnx.save(encoder(), "base/onnx/model.onnx", save_as_external_data=True, location=f"model.onnx{suffix}")
    command.train(ROWS)
    assert (
        files_in("tuned/onnx") == ["model.onnx", f"model.onnx{suffix}"] and command.predict("cow")[0]["label"] == "cow"
    )


def test_a_folder_is_only_replaced_if_all_of_it_is_ours(command):
    save_encoder()
    Path("tuned").mkdir(0o700)
    command.train(ROWS, epochs=1)
    command.train(ROWS)
    written = Path("tuned/onnx/model.onnx").read_bytes()
    assert Path("tuned").stat().st_mode & 0o777 == 0o700
    with pytest.raises(Refused, match="it is empty"):
        command.train([*ROWS, {"text": "red"}])
    Path("tuned/notes.txt").write_text("mine")
    for out, message in [
        ("tuned/", 'did not write there: "notes.txt"'),
        ("base/", "would overwrite"),
        ("./", "would overwrite"),
        ("data.jsonl/", "is a file"),
    ]:
        with pytest.raises(Refused, match=message):
            command.train(ROWS, out=out)
    assert Path("tuned/onnx/model.onnx").read_bytes() == written and sorted(os.listdir()) == [
        "base",
        "data.jsonl",
        "tuned",
    ]


def test_ctrl_c_ends_quietly_and_the_run_resumes(command):
    save_encoder()
    line = [
        sys.executable,
        "-m",
        "onnxfit",
        "train",
        "base",
        f"--data={save_rows(ROWS)}",
        "--out=tuned/",
        "--threads=1",
    ]
    line += ["--steps=4000", "--checkpoint-minutes=1e-9"]
    with subprocess.Popen(line, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as process:
        next(text for text in process.stderr if text.startswith("step 1/"))
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
    assert process.returncode == 130 and "--resume" in said and "Traceback" not in said and not Path("tuned").exists()
    command(*line[3:-1], resume=True)
    command(*line[3:-1], out="whole/")
    assert Path("tuned/onnx/model.onnx").read_bytes() == Path("whole/onnx/model.onnx").read_bytes()
    assert files_in("tuned") == files_in("whole") and not Path("tuned.partial").exists()


def test_ranks_that_a_launcher_starts_write_one_folder(command):
    save_encoder()
    line = ["train", "base", f"--data={save_rows(ROWS)}", "--threads=1", "--lr=0.03"]
    subprocess.run([*mpirun(2), sys.executable, "-m", "onnxfit", *line, "--out=ranks/"], env=ENVIRONMENT, check=True)
    command(*line, out="tuned/")
    assert command.predict("cow", model="ranks") == [
        {"label": "cow", "score": pytest.approx(command.predict("cow")[0]["score"], abs=1e-3)}
    ]


def test_arrays_give_a_folder_with_their_labels_and_keep_their_defaults(command):
    save_encoder()
    command.prepare(ROWS)
    command("train", "base", data="data.npz", head="classifier:4", out="tuned/")
    assert "for 1 steps" in command.stderr and "Chosen" not in command.stderr
    assert list(json.loads(Path("tuned/config.json").read_text())["label2id"]) == sorted(ANIMALS)
    command("train", "base", data="data.npz", task="classification", out="tuned/")
    assert "--head classifier:4" in command.stderr and "for 20 steps" in command.stderr
    assert "signature" in onnxfit.inspect("tuned") and "memory" in onnxfit.plan("base", "data.jsonl")


def test_a_folder_of_version_1_answers_and_is_replaced(command):
    shutil.copytree(FIXTURE, "tuned")
    assert command("predict", "tuned", "red cow", "the hen") == "cow\nhen\n"
    save_encoder()
    command.train(ROWS, epochs=1)


def test_a_folder_of_several_models_asks_for_one(command):
    save_folder("base", {"a.onnx": encoder(), "b.onnx": encoder()})
    with pytest.raises(Refused, match=r'several models, "a.onnx", "b.onnx"'):
        command.train(ROWS)
    command("train", "base/b.onnx", data="data.jsonl", out="tuned/", lr=0.03)
    assert command.predict("cow")[0]["label"] == "cow"


def test_the_native_command_says_what_to_install(onnxfit, rng, tmp_path):
    model, table = onnxfit.model_file(linear(rng)), tmp_path / "data.csv"
    table.write_text("a,b\n1,2\n")
    data = onnxfit.data_file(classified(rng))
    for words in (
        ["train", model, "--data", table, "--out", "x.onnx"],
        ["train", model, "--data", data, "--out", "x/"],
        ["eval", tmp_path],
        ["predict"],
    ):
        with pytest.raises(Refused, match=r"pip install 'onnxfit\[all\]'"):
            onnxfit(*words)


def test_the_report_has_step_0_and_the_mistakes_as_text(command):
    save_encoder()
    held_out = save_rows([*ROWS, {"text": "cat <script>", "label": "dog"}], "test.jsonl")
    command.train(ROWS, eval_data=held_out, report="report.html")
    page = Path("report.html").read_text()
    curves = json.loads(page.split('id="history">')[1].split("</script>")[0])["curves"]
    assert curves["eval/accuracy"][0][:2] == [0, 0]
    assert f"<td>accuracy</td><td>{curves['eval/accuracy'][0][3]:.4f}</td><td>{16 / 17:.4f}</td>" in page
    assert "<td>dog</td><td>cat</td><td>1</td>" in page and "<td>17</td><td>cat &lt;script&gt;</td>" in page
    assert "<td>test.jsonl" in page and "onnxfit-" not in page


def test_ultralytics_names_follow_a_new_head(onnxfit, rng):
    model = linear(rng)
    onnx.helper.set_model_props(model, {"names": "{0: 'cat', 1: 'dog'}"})
    for names, expected in [({"label_names": ["a", "b'", "ç"]}, '{0: "a", 1: "b\'", 2: "ç"}'), ({}, None)]:
        tuned = onnxfit.train(model, classified(rng) | names, head="classifier:3")
        assert {entry.key: entry.value for entry in tuned.metadata_props}.get("names") == expected


def test_an_adapter_in_pefts_format(command):
    save_chat_model()
    command.train(CHATS, lora=2, lora_alpha=6, adapter_out="adapter/")
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["target_modules"]) == (
        2,
        6,
        [f"layers.0.{name}" for name in ("key", "query", "value")],
    )
    factors = safetensors.numpy.load_file("adapter/adapter_model.safetensors")
    down, up = (factors[f"base_model.model.layers.0.key.lora_{side}.weight"] for side in "AB")
    before, after = (weights_of(onnx.load(f"{name}/model.onnx"))["key"] for name in ("base", "tuned"))
    np.testing.assert_allclose(after - before, 3 * (up @ down).T, atol=1e-5)
    assert command.eval(model="base", adapter="adapter")["loss"] == pytest.approx(command.eval()["loss"], rel=1e-5)

    Path("adapter/adapter_config.json").write_text(json.dumps(config | {"use_rslora": True}))
    command("merge", "base", adapter="adapter", out="merged/")
    np.testing.assert_allclose(
        weights_of(onnx.load("merged/model.onnx"))["key"] - before, 6 / 2**0.5 * (up @ down).T, atol=1e-5
    )
    Path("adapter/adapter_config.json").write_text(json.dumps(config | {"use_dora": True}))
    with pytest.raises(Refused, match='it sets "use_dora"'):
        command.eval(model="base", adapter="adapter")
    with pytest.raises(Refused, match='PEFT\'s format cannot hold "table"'):
        command.train(CHATS, lora=2, train="table", adapter_out="other/")


def test_an_adapter_with_a_head_answers_with_its_labels(command):
    save_encoder()
    command("train", "base", data=save_rows(ROWS), lora=4, lr=0.05, epochs=60, adapter_out="intents.safetensors")
    assert command.predict("red cow", model="base", adapter="intents.safetensors")[0]["label"] == "cow"
