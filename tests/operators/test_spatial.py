"""What the node suite misses of the operators on images."""

import numpy as np
import pytest
from harness import Refused
from single_node import assert_devices_agree, assert_node, floats, single_node

IMAGE = floats(2, 8, 4, 5)
REGIONS = np.float32([[1, 0.3, 0.2, 3.7, 2.9], [0, -2.2, 1.1, 7.4, 5.3]])


def scales(height, width):
    return np.float32([1, 1, height, width])


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1], "group": 2},
        {"strides": [2, 3], "dilations": [2, 1], "pads": [0, 3, 2, 1]},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER", "group": 8},
        {"strides": [2, 2], "output_shape": [8, 9]},
    ],
)
def test_conv_transpose(onnxfit, attributes):
    case = single_node(
        "ConvTranspose", [IMAGE, floats(8, 2, 3, 3), floats(2 * attributes.get("group", 1))], **attributes
    )
    assert_node(onnxfit, case)
    assert_devices_agree(onnxfit, case)


@pytest.mark.parametrize(
    "case",
    [
        single_node("Upsample", [IMAGE], opset=7, scales=[1.0, 1.0, 2.0, 3.0]),
        single_node("Upsample", [IMAGE, scales(2, 1.5)], opset=9, mode="linear"),
        single_node("Resize", [IMAGE, scales(0.6, 1.7)], opset=10),
        single_node("Resize", [IMAGE, np.float32([]), scales(2, 2)], opset=11, mode="linear"),
        single_node("Resize", [IMAGE, None, None, [2, 8, 7, 3]], mode="cubic"),
        single_node("Pad", [IMAGE], opset=10, pads=[0, 0, 1, -1, 0, 0, -2, 2], value=1.5),
        single_node("Pad", [IMAGE, [0, 0, 1, 1, 0, 0, 0, -2]]),
        *(single_node("Pad", [IMAGE, [2, -1, 1, 2], None, [2, -1]], mode=mode) for mode in ("edge", "reflect", "wrap")),
    ],
)
def test_resize_and_pad(onnxfit, case):
    assert_node(onnxfit, case)
    assert_devices_agree(onnxfit, case, ["x0"])


@pytest.mark.parametrize(
    "case",
    [
        single_node("GridSample", [IMAGE, floats(2, 3, 2, 2)], mode="bicubic", padding_mode="border"),
        single_node("GridSample", [IMAGE, floats(2, 3, 2, 2)], padding_mode="reflection", align_corners=1),
        single_node("GlobalLpPool", [IMAGE], p=3),
        single_node("MaxRoiPool", [IMAGE, REGIONS], pooled_shape=[2, 3]),
        single_node("RoiAlign", [IMAGE, REGIONS[:, 1:], [1, 0]], opset=10, output_height=2, output_width=3),
    ],
)
def test_like_onnxruntime(onnxfit, case):
    assert_node(onnxfit, case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (single_node("Resize", [IMAGE, None, scales(0, 1)]), "cannot resize axis 2"),
        (single_node("Pad", [IMAGE, [-5, 0], None, [2]]), "leave nothing of axis 2"),
        (single_node("DepthToSpace", [IMAGE], blocksize=3), "do not divide"),
    ],
)
def test_refused(onnxfit, case, message):
    with pytest.raises(Refused, match=message):
        onnxfit.run(*case)
