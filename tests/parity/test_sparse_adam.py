"""`--sparse-updates` against PyTorch's sparse embeddings with SparseAdam."""

import warnings

import numpy as np
import pytest
import torch
from harness import weights_of
from torch import nn

ROWS, BATCH, STEPS = 200, 8, 20


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(ROWS, 4, sparse=True)
        self.items = nn.Embedding(ROWS, 4, sparse=True, padding_idx=0)
        self.kinds = nn.Embedding(5, 4, sparse=True)
        self.head = nn.Linear(12, 1)

    def forward(self, user, history):
        rows = [self.users(user), self.items(history).mean(1), self.kinds(user % 5)]
        return self.head(torch.cat(rows, 1).tanh())


@pytest.mark.parametrize(
    ("dtype", "device", "tolerance"), [(torch.float64, "reference", 1e-9), (torch.float32, "cpu", 1e-4)]
)
def test_twenty_steps(onnxfit, tmp_path, dtype, device, tolerance):
    torch.manual_seed(0)
    model, count = Recommender().to(dtype), BATCH * STEPS
    skewed = (torch.rand(count, 4) ** 4 * ROWS).long()
    data = {"user": skewed[:, 0], "history": skewed[:, 1:], "labels": torch.randn(count, 1, dtype=dtype)}
    inputs, path = ["user", "history"], tmp_path / "recommender.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        axes = {name: {0: "batch"} for name in inputs}
        torch.onnx.export(
            model, (data["user"], data["history"]), path, input_names=inputs, dynamic_axes=axes, dynamo=False
        )

    # An epsilon that is large enough to show on which side of the bias correction it stands.
    settings = {"lr": 0.02, "eps": 1e-3}
    tables = [table.weight for table in (model.users, model.items, model.kinds)]
    optimizers = [torch.optim.SparseAdam(tables, **settings), torch.optim.Adam(model.head.parameters(), **settings)]
    for user, history, labels in zip(*(array.split(BATCH) for array in data.values()), strict=True):
        nn.functional.mse_loss(model(user, history), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    options = {"loss": "mse", "batch_size": BATCH, "no_shuffle": True, "padding_row": "items.weight:0", **settings}
    arrays = {name: array.numpy() for name, array in data.items()}
    tuned = weights_of(onnxfit.train(path, arrays, sparse_updates=True, weight_decay=0, device=device, **options))
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(tuned[name], parameter.detach(), atol=tolerance, rtol=0, err_msg=name)
