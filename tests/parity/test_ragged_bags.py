"""Embedding bags that take flat values and offsets, from both of PyTorch's exporters."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from harness import Refused, weights_of
from torch import nn

EXAMPLES, ROWS, BATCH = 40, 13, 6


class Bags(nn.Module):
    def __init__(self, padding):
        super().__init__()
        self.weighted = nn.EmbeddingBag(ROWS, 4, mode="sum", include_last_offset=True, padding_idx=padding)
        self.mean, self.max = (nn.EmbeddingBag(ROWS, 4, mode=mode, padding_idx=padding) for mode in ("mean", "max"))

    def forward(self, items, item_offsets, item_weights, tags, tag_offsets):
        pooled_tags = self.mean(tags, tag_offsets) + self.max(tags, tag_offsets)
        return self.weighted(items, item_offsets, item_weights) + pooled_tags


def examples():
    """Some bags are empty, and some hold a row twice."""
    rng = np.random.default_rng(0)
    return [
        {
            "items": rng.integers(ROWS, size=items),
            "item_weights": rng.normal(size=items).astype(np.float32),
            "tags": rng.integers(ROWS, size=tags),
            "labels": rng.normal(size=(1, 4)).astype(np.float32),
        }
        for items, tags in rng.integers(7, size=(EXAMPLES, 2))
    ]


def flattened(examples):
    arrays = {name: np.concatenate([example[name] for example in examples]) for name in examples[0]}
    items, tags = (np.cumsum([0] + [len(example[name]) for example in examples]) for name in ("items", "tags"))
    return arrays | {"item_offsets": items, "tag_offsets": tags[:-1]}


def inputs_of(arrays):
    names = ["items", "item_offsets", "item_weights", "tags", "tag_offsets"]
    return {name: torch.from_numpy(arrays[name]) for name in names}


def bags(path):
    torch.manual_seed(0)
    return Bags(2 if path.stem == "padded" else None).eval()


def loss_in_torch(model, arrays):
    return nn.functional.mse_loss(model(**inputs_of(arrays)), torch.from_numpy(arrays["labels"]))


@pytest.fixture(scope="module", params=["torchscript", "dynamo", "padded"])
def path(request, tmp_path_factory):
    """Only the newer exporter can write a padding index."""
    path, inputs = tmp_path_factory.mktemp("export") / f"{request.param}.onnx", inputs_of(flattened(examples()[:3]))
    dynamo = request.param != "torchscript"
    options = {"dynamic_axes": {name: {0: name + "_length"} for name in inputs}}
    if dynamo:
        options = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}] * len(inputs)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(bags(path), (*inputs.values(),), path, input_names=[*inputs], dynamo=dynamo, **options)
    return path


@pytest.mark.parametrize("options", [{}, {"batch_size": BATCH}])
def test_run(onnxfit, path, options):
    arrays = flattened(examples())
    (output,) = onnxfit.run(path, arrays, **options).values()
    np.testing.assert_allclose(output, bags(path)(**inputs_of(arrays)).detach(), atol=1e-5)


def test_shuffling_keeps_each_bag_with_its_label(onnxfit, path):
    arrays = flattened(examples())
    onnxfit.train(path, arrays, loss="mse", batch_size=EXAMPLES)
    assert onnxfit.losses[0] == pytest.approx(loss_in_torch(bags(path), arrays).item(), rel=1e-5)


def test_an_epoch_matches_pytorch_with_a_compile_for_each_batch_size(onnxfit, path, tmp_path, monkeypatch):
    model, losses = bags(path), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for first in range(0, EXAMPLES, BATCH):
        optimizer.zero_grad()
        loss = loss_in_torch(model, flattened(examples()[first : first + BATCH]))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    monkeypatch.setenv("ONNXFIT_DUMP", str(tmp_path))
    options = {"optimizer": "sgd", "lr": 0.5, "batch_size": BATCH, "no_shuffle": True, "profile": True}
    tuned = weights_of(onnxfit.train(path, flattened(examples()), loss="mse", **options))
    np.testing.assert_allclose(onnxfit.losses, losses, rtol=1e-5)
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(tuned[name], parameter.detach(), atol=1e-5)
    assert onnxfit.oracle_calls() == 0
    assert len(list(tmp_path.glob("*-fuse.ir"))) == 2


def test_sparse_updates_pass_over_what_only_fills_a_batch_up(onnxfit, path):
    arrays = flattened(examples())
    arrays |= {name: np.maximum(arrays[name], 1) for name in ("items", "tags")}
    tuned = weights_of(onnxfit.train(path, arrays, loss="mse", lr=0.1, weight_decay=0.5, sparse_updates=True))
    for name, parameter in bags(path).named_parameters():
        np.testing.assert_array_equal(tuned[name][0], parameter.detach()[0])
        assert not np.allclose(tuned[name][1], parameter.detach()[1])


def test_the_carried_values_may_come_in_either_order(onnxfit, path):
    model, arrays = onnx.load(path), flattened(examples())
    loops = [node for node in model.graph.node if node.op_type == "Loop" and len(node.output) == 2]
    for loop in loops + [node for outer in loops for node in outer.attribute[0].g.node if node.op_type == "Loop"]:
        body = loop.attribute[0].g
        for items in (loop.input, loop.output, body.input, body.output):
            items.append(items.pop(-2))
    loss = onnxfit.eval(model, arrays, loss="mse", batch_size=BATCH)["loss"]
    assert loss == pytest.approx(loss_in_torch(bags(path), arrays).item(), rel=1e-5)


def test_offsets_must_rise(onnxfit, path):
    arrays = flattened(examples())
    arrays["tag_offsets"][9] = 0
    with pytest.raises(Refused, match='"tag_offsets", example 9'):
        onnxfit.train(path, arrays, loss="mse")
    with pytest.raises(Refused, match="bag size"):
        onnxfit.run(path, arrays)
