"""Real exports on sharded replicas and in other layouts, against one replica, which the other tests compare to PyTorch."""

import numpy as np
import pytest
import torch
from exports import Subject, bert, gpt2, resnet
from replica_models import EXACT, assert_same_run, spreads
from test_model_zoo import EXPORTS, export, is_cache, pretrained


@pytest.mark.parametrize(("builder", "optimizer"), [(bert, "lamb"), (gpt2, "adamw"), (resnet, "adamw")])
def test_ten_steps_in_float64(onnxfit, tmp_path, builder, optimizer):
    subject = Subject.build(builder, torch.float64)
    path = subject.export(tmp_path / "exported.onnx", dynamo=False)
    common = EXACT | {"loss": subject.loss_name, "steps": 10, "batch_size": 7, "lr": 1e-3, "optimizer": optimizer}
    # Without decay, LAMB would scale the rounding noise that is all of the key bias's gradient up to a full step.
    common |= {"clip_norm": 0.3, "weight_decay": 0.1} | ({} if builder is resnet else {"dropout": 0.1})
    assert_same_run(onnxfit, path, subject.arrays(), common, spreads([2], ["none"]) + spreads([3], ["weights"]))


@pytest.mark.parametrize(("builder", "exporter"), EXPORTS)
def test_one_step_of_the_float32_kernels(onnxfit, tmp_path, builder, exporter):
    subject = pretrained(builder)
    path = export(subject, tmp_path / "exported.onnx", dynamo=exporter == "dynamo")
    arrays = {name: x for name, x in subject.arrays().items() if not is_cache(name) and name != "position_ids"}
    expected = onnxfit.gradients(path, arrays, loss=subject.loss_name, layouts="none")
    loss, largest = onnxfit.losses[0], np.nanmax([np.linalg.norm(value) for value in expected.values()])
    for spread in [*spreads([2], ["none"]), *spreads([3], ["weights"])]:
        gradients = onnxfit.gradients(path, arrays, loss=subject.loss_name, **spread)
        assert onnxfit.losses[0] == pytest.approx(loss, rel=1e-5)
        for name, gradient in expected.items():
            assert np.linalg.norm(np.nan_to_num(gradients[name] - gradient)) < 1e-4 * largest, name

    # The replicas share the work, and do not each fall back on the whole batch.
    alone, shared = (onnxfit.plan(path, arrays, loss=subject.loss_name, replicas=n) for n in (1, 2))
    gathered = sum(each["bytes"] for each in shared["collectives"] if each["kind"] == "all_gather")
    assert gathered < 0.1 * alone["memory"]["activations"], shared["collectives"]
