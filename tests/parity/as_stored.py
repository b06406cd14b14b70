"""A PyTorch model's parameters in the forms in which its export stores them."""

from itertools import pairwise

import numpy as np
import torch
from torch import nn


def fold_batch_norms(model):
    """Folds each batch norm into the convolution before it, as both exporters do."""
    for parent in list(model.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm).requires_grad_())
                setattr(parent, norm_name, nn.Identity())


def packed_lstm(lstm, read):
    """The operands of ONNX's LSTM, which stacks the directions and has the gates in another order."""

    def pack(name):
        directions = [read(getattr(lstm, f"{name}_l0{suffix}")) for suffix in ("", "_reverse")]
        return torch.stack([torch.cat([tensor.chunk(4)[gate] for gate in (0, 3, 1, 2)]) for tensor in directions])

    return {"W": pack("weight_ih"), "R": pack("weight_hh"), "B": torch.cat([pack("bias_ih"), pack("bias_hh")], 1)}


def parameters_of(model, read):
    """What `read` gives for each parameter that the loss reached."""
    tensors = {name: read(parameter) for name, parameter in model.named_parameters() if parameter.grad is not None}
    for path, module in model.named_modules():
        if isinstance(module, nn.LSTM):
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(path + ".")}
            tensors |= {f"{path}.{name}": tensor for name, tensor in packed_lstm(module, read).items()}
    return {name: tensor.numpy().squeeze() for name, tensor in tensors.items()}


def expected_gradients(model, stored):
    """PyTorch's gradient for each of the `stored` tensors that is a parameter, which is told by its value."""
    values, gradients = parameters_of(model, torch.detach), parameters_of(model, lambda parameter: parameter.grad)
    expected = {}
    for name, value in values.items():
        copies = {
            key: arrange(gradients[name]).reshape(tensor.shape)
            for key, tensor in stored.items()
            for arrange in (np.transpose, np.asarray)
            if arrange(value).shape == tensor.squeeze().shape
            and np.allclose(arrange(value), tensor.squeeze(), rtol=1e-5, atol=1e-6)
        }
        assert copies, f"the file does not store {name}"
        expected |= copies
    return expected
