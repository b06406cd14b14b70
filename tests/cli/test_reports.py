"""--tensorboard, as TensorBoard's own reader sees it, and --report."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from harness import Refused
from models import classified, linear
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

OPTIONS = {"loss": "cross-entropy", "lr": 0.05, "batch_size": 5, "threads": 1}


def scalars(folder):
    reader = EventAccumulator(str(folder)).Reload()
    return {tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def logged(log, key):
    return [(entry["step"], np.float32(entry[key])) for entry in log if key in entry]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.texts = path.read_text(), [], []
        self.feed(self.source)
        self.curves = json.loads(next(text for text in self.texts if text.startswith("{")))["curves"]

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.texts.append(data)

    def heights(self, title):
        """Of the first line in that chart, from the top."""
        start = self.source.index("<svg", self.source.index(f"<h2>{title}"))
        chart = ElementTree.fromstring(self.source[start : self.source.index("</svg>", start) + 6])
        return [float(point.split(",")[1]) for point in chart.find("g/polyline").get("points").split()]

    def after(self, text):
        return self.texts[self.texts.index(text) + 1]


def test_both_show_the_log_also_after_resuming_from_an_earlier_step(onnxfit, rng, tmp_path):
    model, data = linear(rng), onnxfit.data_file(classified(rng))
    outputs = {"tensorboard": tmp_path / "runs/first", "report": tmp_path / "report.html"}
    options = OPTIONS | outputs | {"eval_data": data, "clip_norm": 9, "replicas": 2}
    onnxfit.train(model, data, **options, steps=4, checkpoint=tmp_path / "run")
    onnxfit.train(model, data, **options, steps=7)  # As if it had gone on, and been killed.
    onnxfit.train(model, data, **options | {"lr": 0.5}, steps=6, checkpoint=tmp_path / "run", resume=True)

    found = scalars(outputs["tensorboard"])
    assert len(list(outputs["tensorboard"].iterdir())) == 3
    assert len(onnxfit.log) == 6
    for tag, key in {"train/loss": "loss", "train/lr": "lr", "train/gradient_norm": "gradient_norm"}.items():
        assert found[tag] == logged(onnxfit.log, key)
    assert found["eval/accuracy"] == logged(onnxfit.log, "eval_accuracy")

    page = Page(outputs["report"])
    assert [point[3] for point in page.curves["train/loss"]] == onnxfit.losses
    assert page.after("Held-out accuracy") == f"{onnxfit.log[-1]['eval_accuracy']:.2%}"
    assert page.after("--lr") == "0.5" and "Finished at step 6 of 6" in page.texts
    assert np.corrcoef(page.heights("Loss"), onnxfit.losses)[0, 1] < -0.9999


def test_a_long_run_has_a_small_page(onnxfit, rng, tmp_path):
    data = onnxfit.data_file(classified(rng))
    onnxfit.train(linear(rng), data, **OPTIONS, steps=5001, eval_data=data, report=tmp_path / "report.html")
    page, losses = Page(tmp_path / "report.html"), np.array(onnxfit.losses)
    assert len(page.source) < 250_000
    points = page.curves["train/loss"]
    assert 100 <= len(points) <= 200 and sum(point[2] for point in points) == 5001
    # Throughput is examples over seconds, which a mean of the steps' rates is not.
    seconds = np.array([entry["seconds"] for entry in onnxfit.log])
    rates = [count / seconds[first - 1 : last].sum() for first, last, count, *_ in points]
    assert np.corrcoef(page.heights("Throughput"), rates)[0, 1] < -0.999
    for first, last, _, mean, lowest, highest, _ in points:
        own = losses[first - 1 : last]
        assert (mean, lowest, highest) == (pytest.approx(own.mean()), own.min(), own.max())


def test_names_stay_text(onnxfit, rng, tmp_path):
    name = "<b id='x'>&amp;<script>.npz"
    data, report = onnxfit.data_file(classified(rng), name), tmp_path / "report.html"
    onnxfit.train(linear(rng), data, **OPTIONS, report=report, out=tmp_path / "<i>.onnx", train="[w<u>]")
    page = Page(report)
    assert page.after("Data") == f"{data} (10 examples)" and page.after("--train") == "[w<u>]"
    assert page.tags.count("script") == 1 and not {"i", "u"} & set(page.tags)


def test_a_run_that_fails_leaves_its_page(onnxfit, rng, tmp_path):
    data = {"x": np.full((5, 4), 100), "labels": np.zeros((5, 3))}
    with pytest.raises(Refused, match="not finite"):
        onnxfit.train(linear(rng), data, loss="mse", optimizer="sgd", lr=1, steps=99, report=tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert f"Stopped at step {len(page.curves['train/loss'])} of 99" in page.texts


def test_a_page_of_format_1_is_continued(onnxfit, rng, tmp_path):
    model, data, report = linear(rng), classified(rng), tmp_path / "report.html"
    onnxfit.train(model, data, **OPTIONS, steps=2, checkpoint=tmp_path / "run")
    shutil.copy(Path(__file__).parents[1] / "fixtures/report-1/report.html", report)
    onnxfit.train(model, data, **OPTIONS, steps=3, checkpoint=tmp_path / "run", resume=True, report=report)
    assert [point[3] for point in Page(report).curves["train/loss"]] == [8, 4, onnxfit.losses[2]]


@pytest.mark.parametrize("flag", ["report", "tensorboard"])
@pytest.mark.parametrize("name", ["model.onnx", "data.npz", "tuned.onnx", "log.jsonl", "data.npz/inside"])
def test_no_other_file_is_overwritten(onnxfit, rng, tmp_path, flag, name):
    with pytest.raises(Refused, match=r"would overwrite|cannot write"):
        onnxfit.train(linear(rng), classified(rng), **OPTIONS, **{flag: tmp_path / name})
