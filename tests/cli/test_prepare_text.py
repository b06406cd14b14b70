"""`prepare` on text: tables as people save them, pairs, and language models."""

import gzip
import io
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from harness import Refused
from models import floats
from preparing import BLUE, CAFE, CLS, COMMA, END, GREEN, PAD, QUOTE, RED, SEP, WORDS, save_tokenizer, text_model
from tokenizers import Tokenizer, processors

CLEAN = 'text,category\nred,warm\n"green, blue",cool\n"café ""red""",warm\n"blue\ngreen",cool\n'
IDS = [
    [CLS, RED, SEP, PAD, PAD, PAD],
    [CLS, GREEN, COMMA, BLUE, SEP, PAD],
    [CLS, CAFE, QUOTE, RED, QUOTE, SEP],
    [CLS, BLUE, GREEN, SEP, PAD, PAD],
]
RECORDS = [
    {"text": text, "category": label}
    for text, label in zip(["red", "green, blue", 'café "red"', "blue\ngreen"], ["warm", "cool"] * 2, strict=True)
]
COLUMNS = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}
ROWS = [list(record.values()) for record in RECORDS]
BODY = CLEAN.removeprefix("text,category\n")


def with_delimiter(delimiter):
    return CLEAN.replace(",c", delimiter + "c").replace(",w", delimiter + "w")


def parquet(records):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), sink)
    return sink.getvalue().to_pybytes()


def workbook(*sheets):
    book, file = openpyxl.Workbook(write_only=True), io.BytesIO()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"part {number}")
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


SAME_CONTENT = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": with_delimiter(";"),
    "tabs": with_delimiter("\t"),
    "tabs without quoting": 'text\tcategory\nred\twarm\ngreen, blue\tcool\ncafé "red"\twarm\nblue green\tcool\n',
    "spaces": with_delimiter(", ").replace("cool\n", "cool  \n"),
    "excel's sep line": "sep=;\n" + with_delimiter(";"),
    "blank rows": "\n" + CLEAN.replace("warm\n", "warm\n\n,\n  \n"),
    "a title": "Colours\n\n" + CLEAN,
    "a padded title": "Colours,\nExported on,Monday\n,\n" + CLEAN,
    "letter case": "TEXT , Category\n" + BODY,
    "unknown names": "Satz,Farbe\n" + BODY,
    "trailing delimiters": CLEAN.replace("warm\n", "warm,\n").replace("cool\n", "cool,\n"),
    "joined files": CLEAN.replace("cool\n", "cool\ntext,category\n", 1),
    "row numbers": ',category,text\n0,warm,red\n1,cool,"green, blue"\n2,warm,café "red"\n3,cool,blue green\n',
    "json lines": "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "a json list": json.dumps(RECORDS, indent=2),
    "parquet": parquet(RECORDS),
    "a space after a quote": CLEAN.replace('",', '" ,'),
    "a json list on one line": json.dumps(RECORDS),
    "pandas' columns": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "pandas' index": json.dumps(dict(enumerate(RECORDS))),
    "pandas' split": json.dumps({"columns": list(COLUMNS), "index": [0, 1, 2, 3], "data": ROWS}),
    "pandas' table": json.dumps({"schema": {"fields": []}, "data": [{"index": 0} | row for row in RECORDS]}),
    "a dict of lists": json.dumps(COLUMNS),
    "xlsx": workbook([["Colours"], [], list(COLUMNS), *ROWS], []),
}
FAULTS = {
    "line 4: this is not UTF-8 text.*--encoding": CLEAN.encode("cp1252"),
    "line 2: it has a NUL": CLEAN.replace("red,", "red\0,"),
    "line 7: a quote that opens a cell": CLEAN + '"red,warm\nblue,cool\n',
    "line 7: it has 3 cells": CLEAN + "red, blue,warm\n",
    'line 7, column "category": it is empty': CLEAN + "Total\n",
    "line 1: this looks like an example.*--no-header": BODY,
    "no examples": "text,category\n",
    "there are no examples": "",
    'every label is "warm"': "text,category\nred,warm\nblue,warm\n",
    "which column has the labels.*--labels": "text,a,b\nred,x,y\nblue,z,w\n",
    '2 columns are called "text"': "text,text,label\nred,red,a\nblue,blue,b\n",
    "a workbook": b"PK\3\4 and so on",
    "line 2: this is not valid JSON": '{"text": "red", "label": 1}\n{"text": "red",\n',
    'line 2, column "text": it is empty': '{"text": "red", "label": 1}\n{"label": 0}\n',
    '"part 0", "part 1". Choose one with --sheet': workbook([list(COLUMNS), *ROWS], [["notes"]]),
    "the list does not end": json.dumps(RECORDS)[:-1],
    "columns differ in length": json.dumps(COLUMNS | {"category": ["warm"]}),
    'line 7, column "category": "N/A" stands for a missing label': CLEAN + "red,N/A\n",
    'line 5, column "label": "-1" stands for a missing': "text,label\nred,0\nred,1\nred,2\nred,-1\n",
    'line 2, column "title": this task would not read it': "title,text,label\nred green,red,a\nblue green,blue,b\n",
    'its own "url"': "text,url\n" + "".join(f"red,page/{i}\n" for i in range(99)),
    "Parquet file is cut short": parquet(RECORDS)[:-20],
}


@pytest.fixture(autouse=True)
def encoder(prepare, rng):
    prepare.use(text_model(rng))


@pytest.mark.parametrize("form", SAME_CONTENT)
def test_every_way_to_save_a_table_gives_the_same_arrays(prepare, form):
    arrays = prepare(SAME_CONTENT[form])
    assert set(arrays) == {"input_ids", "attention_mask", "labels", "label_names", "preparation"}
    assert arrays["input_ids"].tolist() == IDS
    assert np.array_equal(arrays["attention_mask"], np.array(IDS) != PAD)
    assert arrays["labels"].tolist() == [1, 0, 1, 0]
    assert arrays["label_names"].tolist() == ["cool", "warm"]


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_and_nothing_is_written(prepare, message):
    with pytest.raises(Refused, match=message):
        prepare(FAULTS[message])
    assert not list(Path().glob("train*"))


def test_the_cures_work(prepare):
    assert prepare(CLEAN.encode("cp1252"), encoding="cp1252")["input_ids"].tolist() == IDS
    assert prepare(BODY, no_header=True, text=1, labels=2)["input_ids"].tolist() == IDS
    assert prepare(workbook([["notes"]], [list(COLUMNS), *ROWS]), sheet="part 1")["input_ids"].tolist() == IDS
    assert prepare(gzip.compress(CLEAN.encode()), name="data.csv.gz")["input_ids"].tolist() == IDS
    assert prepare(CLEAN + "red,NA\n", na_is_class=True)["label_names"].tolist() == ["NA", "cool", "warm"]
    assert prepare("text,label\nred,0\nred,1\nred,-1\n")["labels"].tolist() == [1, 2, 0]


def test_a_quote_in_a_tsv_without_quoting_swallows_no_rows(prepare):
    arrays = prepare('text\tlabel\n"red\ta\ngreen\tb\nblue"\ta\n')
    assert arrays["input_ids"][:, 1:3].tolist() == [[QUOTE, RED], [GREEN, SEP], [BLUE, QUOTE]]


@pytest.mark.parametrize("form", ["csv", "jsonl", "json"])
def test_a_table_of_many_parts(prepare, form):
    texts = [" ".join(["red"] * (1 + i % 50)) for i in range(3000)]
    records = [json.dumps({"text": text, "label": i % 3}) for i, text in enumerate(texts)]
    content = {
        "csv": "text,label\n" + "".join(f"{text},{i % 3}\n" for i, text in enumerate(texts)),
        "jsonl": "\n".join(records),
        "json": f"[{','.join(records)}]",
    }
    arrays = prepare(content[form])
    assert arrays["attention_mask"].sum(1).tolist() == [3 + i % 50 for i in range(3000)]
    assert arrays["labels"].tolist() == [0, 1, 2] * 1000


def test_a_model_without_a_mask_gets_the_length_that_it_is_served_with(prepare, rng):
    prepare.use(text_model(rng, ("input_ids",)))
    assert prepare(CLEAN)["input_ids"].shape == (4, 50)


def test_two_commands_give_a_classifier_that_knows_its_labels(prepare, onnxfit):
    prepare("text,label\n" + "red,wärm\nblue green,冷\n" * 20, holdout=0.25)
    assert prepare.load("train.eval.npz")["labels"].tolist().count(0) == 5
    onnxfit(*prepare.command, lr=0.1, batch_size=8)
    assert "accuracy 1.0000 on 10 examples" in onnxfit.stdout
    metadata = {entry.key: entry.value for entry in onnx.load("tuned.onnx").metadata_props}
    assert json.loads(metadata["label_names"]) == ["wärm", "冷"]


def test_a_test_file_gets_the_training_files_numbers(prepare):
    prepare(CLEAN, eval_data=write("test.tsv", "CATEGORY\tText\nWarm\tblue\n"))
    assert prepare.load("train.eval.npz")["labels"].tolist() == [1]
    assert prepare("tag,text\nwarm,blue\n", like="train.npz", labels="tag", out="test.npz")["labels"].tolist() == [1]
    assert prepare.command[:2] == ["eval", "tuned.onnx"]
    assert "labels" not in prepare("text\nblue\nred\n", like="train.npz", out="test.npz")
    with pytest.raises(Refused, match=r'line 2, column "category": "hot" is not among'):
        prepare("text,category\nred,hot\n", like="train.npz", out="test.npz")
    save_tokenizer("other.json", words=WORDS[::-1])
    with pytest.raises(Refused, match="another tokenizer"):
        prepare(CLEAN, like="train.npz", out="test.npz", tokenizer="other.json")


def write(name, text):
    Path(name).write_text(text)
    return name


@pytest.mark.parametrize("other", ["Warm", "warm.", "\uff57arm"])
def test_labels_that_look_alike_get_a_notice(prepare, other):
    prepare(f"{CLEAN}red,{other}\n")
    assert "these labels look alike" in prepare.stderr


def test_a_pair_is_one_sequence_for_a_cross_encoder(prepare, rng):
    prepare.use(text_model(rng, ("input_ids", "token_type_ids", "attention_mask"), tokens=7, dtype=np.int32))
    arrays = prepare("Premise,Hypothesis,score\nred,blue green,0.5\n")
    assert arrays["input_ids"].tolist() == [[CLS, RED, SEP, BLUE, GREEN, SEP, PAD]]
    assert arrays["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1, 0]]
    assert arrays["input_ids"].dtype == np.int32
    assert arrays["labels"].tolist() == [[0.5]]
    assert "--head regressor:1 --loss mse" in " ".join(prepare.command)


@pytest.mark.parametrize(("header", "options"), [("anchor,positive", {}), ("q,a", {"loss": "contrastive"})])
def test_a_pair_is_two_sequences_for_the_contrastive_loss(prepare, header, options):
    arrays = prepare(f"{header}\nred,blue green\n", **options)
    assert arrays["input_ids"].tolist() == [[CLS, RED, SEP, PAD]]
    assert arrays["input_ids_pair"].tolist() == [[CLS, BLUE, GREEN, SEP]]
    assert (arrays["attention_mask"].sum(), arrays["attention_mask_pair"].sum()) == (3, 4)
    assert "labels" not in arrays and "contrastive" in prepare.command


def test_texts_are_cut_to_the_models_positions(prepare, rng):
    prepare.use(text_model(rng, **{"embeddings.position_embeddings.weight": floats(rng, 8, 5)}))
    assert prepare(f"{CLEAN}{'red ' * 20},warm\n")["input_ids"][-1].tolist() == [CLS, *[RED] * 6, SEP]
    assert "1 of its texts are cut to 8 tokens" in prepare.stderr
    prepare(CLEAN + "".join(f"{'red ' * length},warm\n" for length in range(20, 40)), holdout=0.5)
    assert "20 of its texts are cut to 8 tokens" in prepare.stderr
    with pytest.raises(Refused, match="takes at most 8 tokens"):
        prepare(CLEAN, max_length=9)


def test_plain_text_becomes_windows(prepare, onnxfit, rng):
    prepare.use(text_model(rng, width=len(WORDS)), marks=False)
    Path("books").mkdir()
    write("books/a.txt", "red green\nblue " * 5000)  # Long enough to be tokenised in pieces.
    write("books/b.txt", "red red")
    arrays = prepare(Path("books"), max_length=100, holdout=0.01)
    held_out = prepare.load("train.eval.npz")
    labels = np.concatenate([arrays["labels"], held_out["labels"]]).ravel().tolist()
    assert labels == [RED, GREEN, BLUE] * 5000 + [END, RED, RED] + [-100] * 97
    assert np.array_equal(held_out["attention_mask"], held_out["labels"] != -100)
    onnxfit(*prepare.command, lr=1)
    assert float(onnxfit.stdout.split()[1].rstrip(",")) < 0.2


def test_each_record_is_a_language_models_example(prepare, rng):
    prepare.use(text_model(rng, width=len(WORDS)), marks=False)
    assert prepare('{"text": "red"}\n{"text": "red blue"}')["labels"].tolist() == [[RED, END, -100], [RED, BLUE, END]]


def test_the_marks_of_a_language_models_text(prepare, rng):
    """One start mark, and an end mark only where the text really ends."""
    prepare.use(text_model(rng, width=len(WORDS)))
    tokenizer = Tokenizer.from_file("hub/tokenizer.json")
    tokenizer.add_special_tokens(["[CLS]", "</s>"])
    tokenizer.post_processor = processors.BertProcessing(("</s>", END), ("[CLS]", CLS))
    tokenizer.save("hub/tokenizer.json")
    labels = prepare("text\n[CLS] red </s>\nblue\nred red red red red\n", max_length=4)["labels"]
    assert labels.tolist() == [[CLS, RED, END, -100], [CLS, BLUE, END, -100], [CLS, RED, RED, RED]]


def test_what_is_missing_is_named(prepare, monkeypatch):
    with pytest.raises(Refused, match=r"would overwrite data\.csv"):
        prepare(CLEAN, out="data.csv")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Refused, match=r"pip install 'onnxfit\[text\]'"):
        prepare(CLEAN)
    Path("hub/tokenizer.json").unlink()
    with pytest.raises(Refused, match=r"no tokenizer\.json.*--tokenizer"):
        prepare(CLEAN)
    prepare.model.unlink()
    with pytest.raises(Refused, match=r"model\.onnx: cannot open it"):
        prepare(CLEAN)
