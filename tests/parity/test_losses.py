"""CTC, Dice, Huber and weighted BCE against PyTorch: the loss and its gradients, on the kernels and on the oracle."""

import numpy as np
import pytest
import torch
from harness import Refused
from sketches import sketch
from torch.nn import functional

WAYS = [{"device": "reference"}, {}, {"replicas": 2, "accumulate": 2}]


def assert_same(onnxfit, rng, shape, labels, loss_of, way, *, end="y = Identity(z)", more=None, **options):
    """The model multiplies its input by a weight for each element of an example."""
    x, w = (rng.normal(size=size).astype(np.float32) for size in (shape, shape[1:]))
    axes = ",".join(map(str, shape[1:]))
    model = sketch(f"(float[n,{axes}] x) => (float[] y) {{ z = Mul(x, w) {end} }}", w=w)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    weight = torch.tensor(w, dtype=torch.float64, requires_grad=True)
    loss = loss_of(torch.tensor(x) * weight, torch.tensor(labels))
    loss.backward()
    gradients = onnxfit.gradients(model, {"x": x, "labels": labels} | (more or {}), train="w", **options, **way)
    assert onnxfit.losses[0] == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(gradients["w"], weight.grad, atol=1e-5 * weight.grad.abs().max().item())


SYMBOLS = np.array([[1, 1, 2, 3], [3, -100, -100, -100], [-100] * 4, [2, 3, 2, -100], [1, 1, 1, 1]])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("end", "blank", "frames"),
    [
        ("y = Identity(z)", 0, None),
        ("y = Softmax(z)", 4, [30, 1, 5, 12, 7]),
        ("t = Transpose<perm=[1,0,2]>(z) y = LogSoftmax(t)", 0, None),
    ],
)
def test_ctc(onnxfit, rng, way, end, blank, frames):
    def loss_of(z, labels):
        lengths = (frames or [30] * 5, (labels >= 0).sum(1).tolist())
        return functional.ctc_loss(z.log_softmax(-1).transpose(0, 1), labels.clamp(1), *lengths, blank=blank)

    more = frames and {"input_lengths": np.array(frames)}
    assert_same(onnxfit, rng, (5, 30, 5), SYMBOLS, loss_of, way, end=end, more=more, loss="ctc", ctc_blank=blank)


def test_ctc_refuses_what_has_no_alignment(onnxfit, rng):
    model = sketch("(float[n,6,5] x) => (float[n,6,5] y) { y = Mul(x, w) }", w=np.float32([1, 2, 3, 4, 5]))
    data = {"x": np.ones((5, 6, 5), np.float32), "labels": SYMBOLS}
    with pytest.raises(Refused, match="example 4: its symbols need 7 frames, but it has 6"):
        onnxfit.eval(model, data, loss="ctc")
    with pytest.raises(Refused, match="example 0: it has the blank, 3"):
        onnxfit.eval(model, data, loss="ctc", ctc_blank=3)


def dice(shares, wanted, counts):
    overlap, sizes = ((x * counts).flatten(2).sum(2) for x in (shares * wanted, shares + wanted))
    return (1 - (2 * overlap + 1) / (sizes + 1)).mean()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("end", ["y = Identity(z)", "y = Softmax<axis=1>(z)"])
def test_dice_of_classes(onnxfit, rng, way, end):
    def loss_of(z, labels):
        return dice(z.softmax(1), functional.one_hot(labels.clamp(0), 3).movedim(-1, 1), (labels >= 0)[:, None])

    labels = rng.choice([0, 1, 2, -100], (5, 4, 6))
    assert_same(onnxfit, rng, (5, 3, 4, 6), labels, loss_of, way, end=end, loss="dice")


@pytest.mark.parametrize("end", ["y = Identity(z)", "y = Sigmoid(z)"])
@pytest.mark.parametrize(("channels", "shape"), [(1, (5, 4, 6)), (1, (5, 1, 4, 6)), (2, (5, 2, 4, 6))])
def test_dice_of_masks(onnxfit, rng, end, channels, shape):
    def loss_of(z, labels):
        return dice(z.sigmoid(), labels.reshape(z.shape), 1)

    labels = rng.integers(2, size=shape)
    assert_same(onnxfit, rng, (5, channels, 4, 6), labels, loss_of, {}, end=end, loss="dice", class_axis=1)


@pytest.mark.parametrize("way", WAYS)
def test_huber(onnxfit, rng, way):
    def loss_of(z, labels):
        return functional.huber_loss(z, labels, delta=0.7)

    assert_same(onnxfit, rng, (9, 3), rng.normal(size=(9, 3)), loss_of, way, loss="huber", huber_delta=0.7)


@pytest.mark.parametrize("way", WAYS)
def test_weighted_bce(onnxfit, rng, way):
    def of_outputs(z, labels):
        return functional.binary_cross_entropy_with_logits(z, labels, pos_weight=torch.tensor([0.5, 2, 7]))

    def of_classes(z, labels):
        return functional.binary_cross_entropy_with_logits(z, labels, weight=torch.where(labels > 0, 3, 0.25))

    assert_same(onnxfit, rng, (9, 3), rng.random((9, 3)), of_outputs, way, loss="bce", class_weights="0.5,2,7")
    labels = rng.integers(2, size=(9, 1)).astype(float)
    assert_same(onnxfit, rng, (9, 1), labels, of_classes, way, loss="bce", class_weights="0.25,3")
