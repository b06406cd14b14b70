"""From raw data to generated text."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import Refused, run_onnxruntime, weights_of
from models import log_softmax
from tasking import (
    ANIMALS,
    COLOURS,
    TEMPLATE,
    WIDTH,
    WORDS,
    encoder,
    ids_of,
    save_chat_model,
    save_folder,
    save_rows,
    second_half,
)

ANSWERS = dict(zip(COLOURS, ["cat", "the dog", "cow is red", "hen"], strict=True))
TURNS = [("user", "red"), ("assistant", "cat"), ("user", "blue"), ("assistant", "the cow")]


def logits_on(ids, path="tuned/model.onnx"):
    ids, past = np.array([ids]), np.zeros((1, 0, WIDTH), np.float32)
    arrays = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    return run_onnxruntime(onnx.load(path), arrays | {"past_key": past, "past_value": past})["logits"][0]


def log_probability(prompt, answer, path):
    ids = ids_of(f"<user> {prompt} </s> <assistant> {answer} </s>")
    logs = log_softmax(logits_on(ids, path))
    return sum(logs[place - 1, ids[place]] for place in range(len(ids) - len(answer.split()) - 1, len(ids)))


def shown(arrays, name="labels"):
    return " ".join("_" if token < 0 else WORDS[token] for token in arrays[name][0])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": role, "content": text} for role, text in TURNS]},
        {"conversations": [{"from": {"user": "human"}.get(role, "gpt"), "value": text} for role, text in TURNS]},
        {"messages": json.dumps([{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS])},
    ],
)
def test_labels_are_on_the_assistants_turns_alone(command, row):
    save_chat_model()
    arrays = command.prepare([row])
    assert (
        shown(arrays, "input_ids") == "<user> red </s> <assistant> cat </s> <user> blue </s> <assistant> the cow </s>"
    )
    assert shown(arrays) == "_ _ _ _ cat </s> _ _ _ _ the cow </s>"


@pytest.mark.parametrize(
    ("row", "options", "prompt"),
    [
        ({"prompt": "what red", "completion": "cat"}, {}, "<user> what red </s>"),
        ({"instruction": "what", "input": "red", "output": "cat"}, {}, "<user> what red </s>"),
        ({"instruction": "what", "input": "", "output": "cat"}, {"system": "is"}, "<system> is </s> <user> what </s>"),
        ({"text": "red", "category": "cat"}, {"task": "chat"}, "<user> red </s>"),
        (
            {
                "prompt": [{"role": role, "content": text} for role, text in TURNS[:3]],
                "completion": [{"role": "assistant", "content": "cat"}],
            },
            {},
            "<user> red </s> <assistant> cat </s> <user> blue </s>",
        ),
    ],
)
def test_a_prompt_and_its_completion(command, row, options, prompt):
    save_chat_model()
    arrays = command.prepare([row], **options)
    assert shown(arrays, "input_ids") == f"{prompt} <assistant> cat </s>"
    assert shown(arrays).lstrip("_ ") == "cat </s>"


def test_a_template_that_marks_the_last_turn_alone(command):
    save_chat_model(
        template=TEMPLATE.replace(
            "{{ m.content }}", "{{ 'is ' if loop.last and m.role == 'assistant' }}{{ m.content }}"
        ).replace(" </s>", "</s>")
    )
    arrays = command.prepare([{"messages": [{"role": role, "content": text} for role, text in TURNS]}])
    assert shown(arrays) == "_ _ _ _ cat </s> _ _ _ _ is the cow </s>"


def test_conversations_that_teach_nothing_are_refused(command):
    save_chat_model()
    with pytest.raises(Refused, match=r"line 2, .*no answer of the assistant's"):
        command.prepare(
            [{"messages": [{"role": role, "content": text} for role, text in TURNS[:end]]} for end in (2, 1)]
        )
    with pytest.raises(Refused, match=r"line 1, .*starts after 4 tokens. Raise --max-length"):
        command.prepare([{"prompt": "the red", "completion": "cat"}], max_length=4)
    with pytest.raises(Refused, match="fits the tasks chat and classification"):
        command.prepare([{"text": "red", "label": label} for label in ANIMALS * 2])


@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_chat(command, template):
    save_chat_model(template=template)
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in ANSWERS.items()]
    # Left to itself, the one head of attention would soon look only at the template.
    scores = command.train(rows, epochs=600, lr=0.01, train=["value", "out"])
    assert scores["exact_match"] == (0, 1)
    assert command("predict", "tuned", *ANSWERS).splitlines() == list(ANSWERS.values())
    assert [answer["text"] for answer in command.predict(data="data.jsonl")] == list(ANSWERS.values())
    if template:
        total = sum(log_probability(*pair, "base/model.onnx") for pair in ANSWERS.items())
        assert command.eval(model="base")["perplexity"] == pytest.approx(np.exp(-total / 11), rel=1e-4)


@pytest.mark.parametrize("has_cache", [True, False])
def test_generation_is_greedy_and_compiles_a_few_times(command, tmp_path, monkeypatch, has_cache):
    save_chat_model(has_cache, template=None)
    Path("base/tokenizer_config.json").write_text('{"eos_token": "[UNK]"}')
    (tmp_path / "dumps").mkdir()
    monkeypatch.setenv("ONNXFIT_DUMP", str(tmp_path / "dumps"))
    prompts = ["red", "the cow is pink", "what is the hen"]
    answers = command.predict(*prompts, model="base", max_new_tokens=24)
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = ids_of(prompt)
        while len(ids) < len(prompt.split()) + 24 and ids[-1] != WORDS.index("[UNK]"):
            ids.append(logits_on(ids, "base/model.onnx")[-1].argmax())
        assert answer["text"].split() == [WORDS[token] for token in ids[len(prompt.split()) :] if token > 7]
    assert max(len(answer["text"].split()) for answer in answers) > 8
    assert len(list(tmp_path.glob("dumps/*-fuse.ir"))) <= (6 if has_cache else 14)  # With those of the masks.


def test_a_language_model_learns_plain_text(command):
    save_chat_model()
    Path("book.txt").write_text("the red cat is the pink hen\n" * 150)
    before, after = command.train("book.txt", max_length=14, holdout=0.1)["perplexity"]
    assert before > 10 and after < 1.1
    assert command.predict("the red", max_new_tokens=4) == [{"text": "cat is the pink"}]


PREFERENCES = [{"prompt": prompt, "chosen": answer, "rejected": "which is"} for prompt, answer in ANSWERS.items()]


def test_preference(command, onnxfit):
    save_chat_model()
    arrays = command.prepare(PREFERENCES)
    before, after = (
        lambda path=path: np.array(
            [
                [log_probability(row["prompt"], row[side], path) for side in ("chosen", "rejected")]
                for row in PREFERENCES
            ]
        )
        for path in ("base/model.onnx", "tuned/model.onnx")
    )
    np.testing.assert_allclose(arrays["reference"], before(), rtol=1e-5)
    assert command.train(PREFERENCES, log="log.jsonl")["accuracy"][1] == 1
    assert json.loads(Path("log.jsonl").read_text().splitlines()[0])["loss"] == pytest.approx(np.log(2), rel=1e-5)
    margins = 0.3 * (after() - before()) @ [1, -1]
    for options in ({}, {"replicas": 2}):
        result = onnxfit.eval(Path("tuned/model.onnx"), Path("data.npz"), loss="dpo", dpo_beta=0.3, **options)
        assert result["loss"] == pytest.approx(np.logaddexp(0, -margins).mean(), rel=1e-3)


def save_halves():
    files = {
        "encoder_model.onnx": encoder(),
        "decoder_model.onnx": second_half(),
        "decoder_with_past_model.onnx": second_half(("val_1", "val_7", "val_8", "val_9"), transposed=True),
        "decoder_model_quantized.onnx": second_half(),
    }
    return save_folder("base", files, marks=False, config={"decoder_start_token_id": 0})


@pytest.mark.parametrize("options", [{}, {"lora": 8, "train": "out", "lr": 0.05}], ids=str)
def test_an_encoder_and_its_decoders_train_as_one(command, options):
    save_halves()
    rows = [{"source": f"the {colour}", "target": animal} for colour, animal in zip(COLOURS, ANIMALS, strict=True)]
    assert command.train(rows, epochs=150, dropout=0, **options)["exact_match"] == (0, 1)
    assert command("predict", "tuned", "the red", "the pink").split() == ["cat", "hen"]
    assert sorted(path.name for path in Path("tuned").glob("*.onnx")) == [
        f"{name}_model.onnx" for name in ("decoder", "decoder_with_past", "encoder")
    ]
    first, second = (onnx.load(f"tuned/{name}_model.onnx") for name in ("encoder", "decoder"))
    assert np.array_equal(weights_of(first)["table"], weights_of(second)["shared"])
    mask = np.ones((1, 2), np.int64)
    hidden = run_onnxruntime(first, {"input_ids": np.array([ids_of("the blue")]), "attention_mask": mask})[
        "last_hidden_state"
    ]
    arrays = {
        "input_ids": np.array([ids_of("[PAD] cow")]),
        "encoder_attention_mask": mask,
        "encoder_hidden_states": hidden,
    }
    for decoder in (second, onnx.load("tuned/decoder_with_past_model.onnx")):
        assert run_onnxruntime(decoder, arrays)["logits"][0].argmax(1).tolist() == ids_of("cow </s>")


def test_a_file_that_would_keep_old_weights_is_refused_before_training(command):
    save_halves()
    other = onnx.load("base/decoder_with_past_model.onnx")
    other.graph.initializer[2].CopyFrom(onnx.numpy_helper.from_array(weights_of(other)["val_9"] * 2, "val_9"))
    onnx.save(other, "base/decoder_with_past_model.onnx")
    with pytest.raises(Refused, match=r"decoder_with_past_model.onnx: its weight .* has no one equal"):
        command.train([{"source": "red", "target": "cat"}])
    assert "step" not in command.stderr and not list(Path().glob("tuned*"))
    with pytest.raises(Refused, match="Give --out a folder"):
        command("train", "base", data=save_rows([{"source": "red", "target": "cat"}]), out="tuned.onnx")
