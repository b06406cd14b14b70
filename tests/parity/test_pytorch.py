"""Training on exports of BERT, GPT-2 and ResNet, against PyTorch on their source.

Long trajectories are compared in float64 on the oracle, where rounding cannot pile up. The float32 kernels are compared
one step at a time from identical weights, and over a few steps of SGD.
"""

import functools

import numpy as np
import onnx
import pytest
import torch
from exports import EXAMPLES, Subject, bert, gpt2, in_torch_order, resnet
from harness import run_onnxruntime, weights_of

BATCH = 6
MODELS = [bert, gpt2, resnet]


class Lamb(torch.optim.Optimizer):
    def __init__(self, parameters, lr, weight_decay):
        super().__init__(parameters, {"lr": lr, "decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for w in group["params"]:
                state = self.state[w]
                t = state["t"] = state.get("t", 0) + 1
                m = state["m"] = 0.9 * state.get("m", 0) + (1 - 0.9) * w.grad
                v = state["v"] = 0.999 * state.get("v", 0) + (1 - 0.999) * w.grad**2
                u = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + group["decay"] * w
                w -= group["lr"] * (w.norm() / u.norm() if w.norm() > 0 and u.norm() > 0 else 1) * u


OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.05, "weight_decay": 0.01}),
    "momentum": (torch.optim.SGD, {"lr": 0.02, "momentum": 0.9}),
    "nesterov": (torch.optim.SGD, {"lr": 0.02, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    "adamw": (torch.optim.AdamW, {"lr": 1e-3, "weight_decay": 0.1}),
    "lamb": (Lamb, {"lr": 1e-2, "weight_decay": 0.1}),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(builder, dtype, dynamo=False):
        subject = Subject.build(builder, dtype)
        path = subject.export(tmp_path_factory.mktemp("export") / "model.onnx", dynamo)
        return subject, path, subject.locate(path)

    return export


def rows_of(step):
    first = step % -(-EXAMPLES // BATCH) * BATCH
    return slice(first, first + BATCH)


def train_in_torch(subject, optimizer_name, steps, clip_norm=None):
    kind, options = OPTIMIZERS[optimizer_name]
    optimizer, losses = kind(subject.model.parameters(), **options), []
    for step in range(steps):
        optimizer.zero_grad()
        loss = subject.loss(rows_of(step))
        loss.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(subject.model.parameters(), clip_norm)
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_same_run(onnxfit, subject, path, places, name, steps, tolerance, **options):
    subject = subject.copy()
    losses = train_in_torch(subject, name, steps, options.get("clip_norm"))
    options |= OPTIMIZERS[name][1] | {"optimizer": name if name in ("adamw", "lamb") else "sgd"}
    tuned = onnxfit.train(
        path, subject.arrays(), loss=subject.loss_name, batch_size=BATCH, steps=steps, no_shuffle=True, **options
    )
    np.testing.assert_allclose(onnxfit.losses, losses, rtol=tolerance)
    ours, theirs = in_torch_order(weights_of(tuned), places), subject.model.state_dict()
    for key in places:
        np.testing.assert_allclose(ours[key], theirs[key], rtol=tolerance, atol=tolerance, err_msg=key)
    return subject, tuned


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("builder", MODELS)
def test_twenty_steps_in_float64(onnxfit, exported, builder, optimizer):
    assert_same_run(onnxfit, *exported(builder, torch.float64), optimizer, 20, 1e-9, device="reference")


@pytest.mark.parametrize("builder", [bert, gpt2])
def test_clipping_and_accumulation_in_float64(onnxfit, exported, builder):
    options = {"device": "reference", "clip_norm": 0.3, "accumulate": 4}
    assert_same_run(onnxfit, *exported(builder, torch.float64), "adamw", 20, 1e-9, **options)


@pytest.mark.parametrize(("builder", "dynamo"), [*((builder, False) for builder in MODELS), (bert, True), (gpt2, True)])
def test_one_step_of_the_float32_kernels(onnxfit, exported, builder, dynamo):
    subject, path, places = exported(builder, torch.float32, dynamo)
    subject = subject.copy()
    loss = subject.loss(slice(None))
    loss.backward()
    ours = in_torch_order(onnxfit.gradients(path, subject.arrays(), loss=subject.loss_name, profile=True), places)
    assert onnxfit.losses[0] == pytest.approx(loss.item(), rel=1e-5)
    assert onnxfit.oracle_calls() == 0
    largest = max(parameter.grad.norm().item() for parameter in subject.model.parameters())
    for name, parameter in subject.model.named_parameters():
        assert np.linalg.norm(ours[name] - parameter.grad.numpy()) < 1e-4 * largest, name


@pytest.mark.parametrize("builder", MODELS)
def test_a_few_sgd_steps_of_the_float32_kernels_and_the_written_file(onnxfit, exported, builder):
    subject, tuned = assert_same_run(onnxfit, *exported(builder, torch.float32), "nesterov", 5, 1e-4)
    expected = subject.model.eval()(*subject.inputs(slice(None)).values()).detach()
    np.testing.assert_allclose(next(iter(run_onnxruntime(tuned, subject.arrays()).values())), expected, atol=1e-4)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_fresh_models_merged_parameters_train_apart(onnxfit, tmp_path, dynamo):
    subject = Subject.build(bert, torch.float32, fresh=True)
    path = subject.export(tmp_path / "fresh.onnx", dynamo)
    if dynamo:
        # This exporter drops a Gemm's bias if it is all zeros, so the file has no such parameter.
        assert all(len(node.input) == 2 for node in onnx.load(path).graph.node if node.op_type == "Gemm")
        subject.model.model.bert.pooler.dense.bias = subject.model.model.classifier.bias = None
    assert onnxfit.inspect(path)["trainable_parameters"] == sum(p.numel() for p in subject.model.parameters())
    assert_same_run(onnxfit, subject, path, {}, "momentum", 5, 1e-5)
