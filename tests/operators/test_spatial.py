"""What the node suite misses of the operators on images."""

import numpy as np
import pytest
from harness import Refused, run_onnxruntime
from single import assert_devices_agree, assert_node, floats, single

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
    case = single("ConvTranspose", [IMAGE, floats(8, 2, 3, 3), floats(2 * attributes.get("group", 1))], **attributes)
    assert_node(onnxfit, case)
    assert_devices_agree(onnxfit, case)


@pytest.mark.parametrize(
    "case",
    [
        single("Upsample", [IMAGE], opset=7, scales=[1.0, 1.0, 2.0, 3.0]),
        single("Upsample", [IMAGE, scales(2, 1.5)], opset=9, mode="linear"),
        single("Resize", [IMAGE, scales(0.6, 1.7)], opset=10),
        single("Resize", [IMAGE, np.float32([]), scales(2, 2)], opset=11, mode="linear"),
        single("Resize", [IMAGE, None, None, [2, 8, 7, 3]], mode="cubic"),
        single("Pad", [IMAGE], opset=10, pads=[0, 0, 1, -1, 0, 0, -2, 2], value=1.5),
        single("Pad", [IMAGE, [0, 0, 1, 1, 0, 0, 0, -2]]),
        *(single("Pad", [IMAGE, [2, -1, 1, 2], None, [2, -1]], mode=mode) for mode in ("edge", "reflect", "wrap")),
    ],
)
def test_resize_and_pad(onnxfit, case):
    assert_node(onnxfit, case)
    assert_devices_agree(onnxfit, case, ["x0"])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "transform",
    ["align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_crop_and_resize"],
)
@pytest.mark.parametrize("factors", [(0.8, 1.7), (1.1, 0.3)])
def test_resize_to_a_length_that_is_rounded(onnxfit, mode, transform, factors):
    inputs = [IMAGE, np.float32([0, 0, 0.1, 0.2, 1, 1, 0.9, 0.7]), scales(*factors)]
    model, arrays = single("Resize", inputs, mode=mode, coordinate_transformation_mode=transform)
    np.testing.assert_allclose(onnxfit.run(model, arrays)["y"], run_onnxruntime(model, arrays)["y"], atol=1e-4)


def test_resize_that_keeps_the_shape_changes_nothing(onnxfit):
    np.testing.assert_array_equal(
        onnxfit.run(*single("Resize", [IMAGE, None, scales(1.1, 1.1)], mode="cubic"))["y"], IMAGE
    )


@pytest.mark.parametrize(
    "case",
    [
        single("GridSample", [IMAGE, floats(2, 3, 2, 2)], mode="cubic", padding_mode="border"),
        single("GridSample", [IMAGE, floats(2, 3, 2, 2)], padding_mode="reflection", align_corners=1),
        single("GlobalLpPool", [IMAGE], p=3),
        single("MaxRoiPool", [IMAGE, REGIONS], pooled_shape=[2, 3]),
        single("RoiAlign", [IMAGE, REGIONS[:, 1:], [1, 0]], opset=10, output_height=2, output_width=3),
    ],
)
def test_like_onnxruntime(onnxfit, case):
    assert_node(onnxfit, case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (single("Resize", [IMAGE, None, scales(0, 1)]), "cannot resize axis 2"),
        (single("Pad", [IMAGE, [-5, 0], None, [2]]), "leave nothing of axis 2"),
        (single("DepthToSpace", [IMAGE], blocksize=3), "do not divide"),
    ],
)
def test_refused(onnxfit, case, message):
    with pytest.raises(Refused, match=message):
        onnxfit.run(*case)
