"""From raw data to answers, for the tasks whose model reads a text."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import Refused, run_onnxruntime
from models import log_softmax
from tasking import ANIMALS, COLOURS, WIDTH, encoder, ids_of, save_encoder, save_folder, save_rows

import onnxfit
from onnxfit.tasks._scores import spearman
from onnxfit.tasks.tagging import entities_in

PAIRS = list(product(COLOURS, ANIMALS))
TOPICS = [{"text": f"the {animal} is {colour}", "label": animal} for colour, animal in PAIRS]


def outputs_on(text, path="tuned/onnx/model.onnx"):
    ids = np.array([ids_of(text)])
    return run_onnxruntime(onnx.load(path), {"input_ids": ids, "attention_mask": np.ones_like(ids)})


def config():
    return json.loads(Path("tuned/config.json").read_text())


def test_classification(command):
    save_encoder()
    assert command.train(TOPICS)["accuracy"][1] == 1
    assert "Chosen: --head classifier:4 --loss cross-entropy" in command.stderr and "--lr 0" not in command.stderr
    shares = np.exp(log_softmax(outputs_on("[CLS] the dog [SEP]")["logits"][0]))
    assert command.predict("the dog") == [{"label": "dog", "score": pytest.approx(shares.max())}]
    assert config()["id2label"][str(shares.argmax())] == "dog" and config()["label2id"]["dog"] == shares.argmax()
    assert config()["architectures"] == ["TinyForSequenceClassification"]
    assert command("predict", "tuned", "the cow", "pink hen") == "cow\nhen\n"
    assert [answer["label"] for answer in onnxfit.predict("tuned", data="data.jsonl")] == [
        row["label"] for row in TOPICS
    ]

    Path("test.csv").write_text("sentence,topic\nthe cat,cat\nthe cat,cat\nthe cat,dog\nthe dog,dog\n")
    result = command.eval("test.csv")
    assert (result["accuracy"], result["macro_f1"], result["examples"]) == (0.75, pytest.approx((4 / 5 + 2 / 3) / 2), 4)
    logs = [log_softmax(outputs_on(f"[CLS] the {animal} [SEP]")["logits"][0]) for animal in ("cat", "dog")]
    assert result["loss"] == pytest.approx(-(2 * logs[0][0] + logs[0][2] + logs[1][2]) / 4, rel=1e-4)


def test_a_tuned_model_keeps_its_head_for_a_few_of_its_classes(command):
    save_encoder()
    command.train(TOPICS)
    command("train", "tuned", data=save_rows([row for row in TOPICS if row["label"] in ("dog", "hen")]), out="again/")
    assert "--head" not in command.stderr and command.predict("the cow", model="again")[0]["label"] == "cow"


def test_defaults_go_with_the_users_options(command):
    save_encoder()
    result = onnxfit.train("base", save_rows(TOPICS * 70), "tuned/", steps=30, lr=0.03, threads=1)
    assert result.evaluation.examples == 112 and result.after["accuracy"] == result.evaluation.accuracy
    assert [step.lr for step in result.steps[:4]] == pytest.approx([0.01, 0.02, 0.03, 0.03], rel=0.05)
    assert onnxfit.train("base", "data.jsonl", "tuned/", holdout=0, steps=1).evaluation is None


@pytest.mark.parametrize("form", [list, str, "|".join, None], ids=["list", "as pandas writes it", "joined", "columns"])
def test_multi_label(command, form):
    save_encoder()
    sets = [*PAIRS, *([word] for word in COLOURS + ANIMALS)]
    rows = [
        {"text": " ".join(words)}
        | ({"labels": form(list(words))} if form else {word: int(word in words) for word in COLOURS + ANIMALS})
        for words in sets
    ]
    if form == "|".join:
        with pytest.raises(Refused, match="fits the tasks classification and multi-label"):
            command.train(rows)
    assert (
        command.train(rows, epochs=300, dropout=0, **({"task": "multi-label"} if form == "|".join else {}))["micro_f1"][
            1
        ]
        == 1
    )
    assert sorted(command.predict("blue cow")[0]["labels"]) == ["blue", "cow"]
    assert config()["problem_type"] == "multi_label_classification" and sorted(config()["label2id"]) == sorted(
        COLOURS + ANIMALS
    )


def test_regression(command):
    save_encoder()
    rows = [{"text": f"{colour} {animal}", "score": COLOURS.index(colour) + 0.5} for colour, animal in PAIRS]
    command.train(rows, epochs=100)
    found = np.array([outputs_on(f"[CLS] {row['text']} [SEP]")["logits"].item() for row in rows])
    expected, result = np.array([row["score"] for row in rows]), command.eval()
    assert result["mae"] == pytest.approx(np.abs(found - expected).mean(), abs=1e-5) and result["mae"] < 0.2
    assert result["pearson"] == pytest.approx(np.corrcoef(found, expected)[0, 1])
    assert command.predict(rows[5]["text"]) == [{"score": pytest.approx(found[5], abs=1e-5)}]


def test_spearman_gives_ties_their_mean_rank():
    assert spearman([1, 1, 2, 9], [0, 1, 2, 3]) == pytest.approx(np.corrcoef([1.5, 1.5, 3, 4], [1, 2, 3, 4])[0, 1])


def test_tagging(command):
    save_encoder()
    Path("data.txt").write_text(
        "-DOCSTART- O\n\n" + "".join(f"the DT O\n{a} JJ B-pet\n{b} NN I-pet\nis VB O\n\n" for a, b in PAIRS)
    )
    assert command.prepare("data.txt")["labels"][0].tolist() == [-100, 2, 0, 1, 2, -100]
    assert command.train("data.txt")["entity_f1"][1] == 1
    (entity,) = command.predict("the  red cow is")[0]["entities"]
    assert [entity[key] for key in ("text", "label", "start", "end")] == ["red cow", "pet", 5, 12]
    assert config()["architectures"] == ["TinyForTokenClassification"]
    rows = [{"tokens": ["the", "red", "cat", "is", "pink", "hen"], "ner_tags": ["O", "B-pet", "I-pet", "O", "O", "O"]}]
    assert command.eval(save_rows(rows))["entity_f1"] == pytest.approx(2 / 3)


def test_a_long_sentence_loses_no_tag(command):
    save_encoder()
    labels = command.prepare([{"tokens": ["red", "cat the"] * 5, "tags": ["B-a", "O"] * 5}], max_length=6)["labels"]
    assert labels[labels >= 0].tolist() == [0, 1] * 5 and labels.shape == (4, 6)
    with pytest.raises(Refused, match='line 1, column "tags": it has 1 tags for 2 words'):
        command.prepare([{"tokens": ["red", "cat"], "tags": ["O"]}])


def test_entities_as_conll_scores_them():
    tags = ["I-a", "I-a", "B-a", "I-b", "O", "S-a", "B-b", "E-b", "I-b"]
    assert entities_in(tags) == [("a", 0, 2), ("a", 2, 3), ("b", 3, 4), ("a", 5, 6), ("b", 6, 8), ("b", 8, 9)]


def save_squad(contexts):
    def paragraph(context):
        animal = next(word for word in context.split() if word in ANIMALS)
        answers = [{"text": animal, "answer_start": context.index(animal)}]
        return {"context": context, "qas": [{"id": "1", "question": "which is", "answers": answers}]}

    Path("squad.json").write_text(
        json.dumps({"version": "1.1", "data": [{"paragraphs": list(map(paragraph, contexts))}]})
    )
    return "squad.json"


def test_question_answering(command):
    save_encoder()
    data = save_squad([f" {'the ' * i}{animal} is {colour}" for i, (colour, animal) in enumerate(PAIRS)])
    with pytest.raises(Refused, match="fits the tasks embedding and question-answering"):
        command.train(data)
    assert command.train(data, task="question-answering")["exact_match"][1] == 1
    context = "the " * 600 + "hen is red"
    (answer,) = command.predict("which is", context)
    assert (answer["text"], answer["start"], answer["end"]) == ("hen", 2400, 2403)
    outputs = outputs_on("[CLS] which is [SEP] red cow is [SEP]")
    assert outputs["start_logits"].argmax() == outputs["end_logits"].argmax() == 5
    rows = [
        {"question": "which is", "context": "red cow is", "answers": {"text": ["The red cow"[4:]], "answer_start": [0]}}
    ]
    result = command.eval(save_rows(rows))
    assert (result["exact_match"], result["f1"]) == (0, pytest.approx(2 / 3))
    assert result["loss"] == pytest.approx(
        -(log_softmax(outputs["start_logits"])[0, 4] + log_softmax(outputs["end_logits"])[0, 5]) / 2, rel=1e-4
    )


def test_only_a_window_with_the_answer_points_at_it(command):
    save_encoder()
    arrays = command.prepare(save_squad(["the " * 20 + "cow is red"]), task="question-answering", max_length=13)
    pointed = np.take_along_axis(arrays["input_ids"], arrays["labels"], 1)
    has_answer = (arrays["input_ids"] == ids_of("cow")[0]).any(1)
    assert (
        0 < has_answer.sum() < len(pointed) and (pointed == np.where(has_answer, *ids_of("cow [CLS]"))[:, None]).all()
    )
    with pytest.raises(Refused, match='line 1, column "answer": "dog" is not in the context'):
        command.prepare([{"question": "which", "context": "the cow", "answer": "dog"}], task="question-answering")


MATCHES = [{"anchor": colour, "positive": animal} for colour, animal in zip(COLOURS, ANIMALS, strict=True)]
DECLARED = {
    "1_Pooling/config": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
    "modules": [{"type": "models.Transformer"}, {"type": "models.Pooling"}],
    "config_sentence_transformers": {"prompts": {"query": "what ", "document": "the "}},
}


def test_embedding_follows_what_the_folder_declares(command):
    save_encoder(**DECLARED)
    arrays = command.prepare([row | {"negative": ["is", "which"]} for row in MATCHES])
    texts = {"": "what red", "_pair": "the cat", "_negative": "the is", "_negative2": "the which"}
    assert all(arrays["input_ids" + suffix][0, 1:3].tolist() == ids_of(text) for suffix, text in texts.items())
    assert "--pool first" in command.stdout
    assert command.train(MATCHES, epochs=100)["recall_at_1"][1] == 1
    expected = outputs_on("[CLS] what red [SEP]")["last_hidden_state"][0, 0]
    assert command.predict("red") == [{"embedding": pytest.approx(expected, abs=1e-5)}]
    assert Path("tuned/1_Pooling/config.json").is_file()
    # A classifier pools as the folder says, and is then no sentence encoder any more.
    command.train(TOPICS)
    assert "--pool first" in command.stderr and not Path("tuned/modules.json").exists()


def test_retrieval_is_scored_over_the_whole_file(command):
    save_encoder()

    def direction(text):
        vector = outputs_on(f"[CLS] {text} [SEP]", "base/onnx/model.onnx")["last_hidden_state"][0].mean(0)
        return vector / np.linalg.norm(vector)

    cosines = np.stack(list(map(direction, COLOURS))) @ np.stack(list(map(direction, ANIMALS))).T
    ranks = (cosines >= np.diag(cosines)[:, None]).sum(1)
    result = command.eval(save_rows(MATCHES), model="base")
    assert (result["mrr"], result["recall_at_1"]) == (pytest.approx(np.mean(1 / ranks)), np.mean(ranks == 1))


def test_scored_pairs(command):
    save_encoder()
    rows = [{"sentence1": a, "sentence2": b, "score": 4.5 * (COLOURS.index(a) == ANIMALS.index(b))} for a, b in PAIRS]
    with pytest.raises(Refused, match="fits the tasks embedding and regression"):
        command.prepare(rows)
    with pytest.raises(Refused, match=r'line 2, column "score": the contrastive loss would take every pair as a match'):
        command.prepare(rows, loss="contrastive")
    assert command.prepare(rows, task="embedding")["labels"][:2].tolist() == pytest.approx([0.9, 0])
    assert command.train(rows, task="embedding", epochs=100)["pearson"][1] > 0.9


def test_reranking(command):
    end = "h = Tanh(r) f = Gather<axis=1>(h, first) logits = MatMul(f, out)"
    model = encoder("float[n,1] logits", end, out=(WIDTH, 1))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64(0), "first"))
    save_folder("base", {"model.onnx": model})
    rows = [{"query": colour, "positive": "cat", "negative": ANIMALS[1:]} for colour in COLOURS]
    assert command.prepare(rows)["labels"].ravel().tolist() == [1, 0, 0, 0] * 4
    assert command.train(rows, epochs=40)["mrr"][1] == 1 and "--head" not in command.stderr
    logit = outputs_on("[CLS] red [SEP] cat [SEP]", "tuned/model.onnx")["logits"].item()
    assert command.predict("red", "cat") == [{"score": pytest.approx(1 / (1 + np.exp(-logit)))}]
    with pytest.raises(Refused, match="takes 2 values for each"):
        command.predict("red")


def test_a_teacher_needs_no_labels(command):
    save_encoder()
    command.train(TOPICS)
    Path("tuned").rename("teacher")
    command("train", "base", data=save_rows(TOPICS), out="student/", lr=0)
    texts = save_rows([{"text": row["text"]} for row in TOPICS], "texts.jsonl")
    command("train", "student", data=texts, teacher="teacher", out="tuned/", lr=0.03, steps=100, threads=1)
    assert "agreement" in command.stderr
    assert command.eval(save_rows(TOPICS))["accuracy"] == 1
