"""The files that a run leaves, and what it prints of them."""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import Refused, declare, make_model, mpirun, node, weights_of
from models import classified, floats, linear

BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
LORA = {"lora": 8, "lora_target": "*"}


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (BFLOAT16, {}),
        (np.float16, {"lr": 1e-5}),
        (BFLOAT16, LORA),
        (BFLOAT16, {"replicas": 2, "shard": "weights", "shard_min_elements": 0}),
        (BFLOAT16, LORA | {"mpirun": 2}),
        (BFLOAT16, {"keep_best": True, "eval_every": 3}),
    ],
    ids=str,
)
def test_the_last_figures_are_those_of_the_rounded_file(onnxfit, rng, tmp_path, dtype, options):
    w, x = (floats(rng, 16, 16) / 4).astype(dtype), floats(rng, 256, 16)
    nodes = [node("Cast", ["w"], ["wide"], to=1), node("MatMul", ["x", "wide"], ["y"])]
    model = onnxfit.model_file(make_model(nodes, [declare("x", ["n", 16])], [declare("y", ["n", 16])], {"w": w}))
    labels = x @ (w.astype(np.float32) + floats(rng, 16, 16) / 100)
    data = onnxfit.data_file({"x": x, "labels": labels})
    options = {"loss": "mse", "eval_data": data, "checkpoint": tmp_path / "saved", "resume": True} | options
    onnxfit.launcher = mpirun(options.pop("mpirun")) if "mpirun" in options else []
    tuned = onnxfit.train(model, data, **options)
    written = np.mean((x @ weights_of(tuned)["w"].astype(np.float64) - labels) ** 2)
    assert onnxfit.log[-1]["eval_loss"] == pytest.approx(written, rel=1e-5)
    assert onnxfit.stdout == f"loss {written:.4f} on 256 examples\n"
    # Measuring them leaves the exact weights in the checkpoint.
    unbroken = options | {"checkpoint": tmp_path / "unbroken"}
    assert onnxfit.train(model, data, **options, epochs=2) == onnxfit.train(model, data, **unbroken, epochs=2)


def test_the_progress_line_has_the_steps_own_loss(onnxfit, rng):
    onnxfit.train(linear(rng), classified(rng), loss="cross-entropy", lr=0.3, steps=10)
    loss, mean = re.search(r"step 10/10  loss (\S+) \(mean (\S+)\)", onnxfit.stderr).groups()
    assert [float(loss), float(mean)] == pytest.approx([onnxfit.losses[-1], np.mean(onnxfit.losses)], abs=1e-4)


def test_replaced_files_keep_their_permissions(onnxfit, rng, tmp_path):
    model = tmp_path / "model.onnx"
    onnx.save(linear(rng), model, save_as_external_data=True, location="weights", size_threshold=0)
    paths = {name: tmp_path / name for name in ("out", "adapter_out", "report", "trace")}
    modes = dict(zip(paths.values(), [0o600, 0o640, 0o666, 0o400], strict=True))
    for path, mode in modes.items():
        path.touch()
        path.chmod(mode)
    # New external data is as private as its model, and from then on has a mode of its own.
    for mode in (0o600, 0o660):
        onnxfit.train(model, classified(rng), loss="cross-entropy", **LORA, **paths)
        assert {path: path.stat().st_mode & 0o777 for path in modes} == modes
        assert (tmp_path / "out.data").stat().st_mode & 0o777 == mode
        (tmp_path / "out.data").chmod(0o660)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_replaced_file_keeps_its_owner(onnxfit, rng, tmp_path):
    (tmp_path / "outputs.npz").touch()
    os.chown(tmp_path / "outputs.npz", 12, 34)
    onnxfit.run(linear(rng), classified(rng))
    assert (tmp_path / "outputs.npz").stat()[4:6] == (12, 34)


def test_a_prepared_file_keeps_its_permissions(prepare, rng):
    prepare.use(linear(rng))
    Path("train.npz").touch(0o640)
    prepare("a,b,c,d,label\n1,2,3,4,x\n5,6,7,8,y\n")
    assert Path("train.npz").stat().st_mode & 0o777 == 0o640


HOSTILE = "é\x1b[2J\r\n\x7f\x9b\u202e"
SHOWN = r"é\x1b[2J\x0d\x0a\x7f\xc2\x9b\xe2\x80\xae"


def assert_printable(text):
    assert text.replace("\n", "").isprintable()


def test_names_do_not_reach_the_terminal_as_control_codes(onnxfit, rng, tmp_path):
    nodes = [node("MatMul", ["x", HOSTILE], ["y"], name=HOSTILE)]
    inputs, outputs = [declare("x", [HOSTILE, 4])], [declare("y", ["n", 3])]
    model = onnxfit.model_file(make_model(nodes, inputs, outputs, {HOSTILE: floats(rng, 4, 3)}, domains={HOSTILE: 1}))
    options = {
        "data": onnxfit.data_file(classified(rng) | {"label_names": [HOSTILE, "b", "c"]}),
        "loss": "cross-entropy",
    }
    for text in [
        onnxfit("inspect", model),
        onnxfit("plan", model, **options, replicas=2),
        onnxfit("train", model, **options, profile=True, out=tmp_path / HOSTILE),
        onnxfit.stderr,
    ]:
        assert SHOWN in text
        assert_printable(text)
    assert_printable(onnxfit("inspect", model, json=True))
    held_out = onnxfit.data_file(classified(rng) | {"label_names": ["a"]}, os.fsdecode(b"\x9b.npz"))
    with pytest.raises(Refused, match=re.escape(r"\x9b.npz: its class 0") + ".*" + re.escape(SHOWN)):
        onnxfit("train", model, **options, eval_data=held_out, out=tmp_path / "tuned.onnx")


def test_nor_do_a_tables_cells(prepare, rng):
    prepare.use(linear(rng))
    prepare("a,b,c,d,label\n1,2,3,4,\x1b[32mok\n5,6,7,8,bad\n")
    assert r"\x1b[32mok" in prepare.stderr
    assert_printable(prepare.stderr)
