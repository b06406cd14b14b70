"""A kill, or a disk that fills up, at each call by which a run changes its files."""

import itertools
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import Refused, weights_of
from jobs import RUN, Job, checkpoints_in, with_own_mounts, write_files
from numpy.testing import assert_equal


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "shim.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("shim.c"), "-ldl"], check=True)
    return library


def faulty_jobs(onnxfit, shim, fault, disk, **options):
    """Yields the job that has ended at each call in turn, each time from the same contents of the folder `disk`."""
    original = shutil.copytree(disk, disk.with_name("original"))
    for call in itertools.count(1):
        settings = {"LD_PRELOAD": shim, "FAULT": fault, "FAULT_AT": call, "FAULT_IN": disk, "TMPDIR": onnxfit.folder}
        with Job(onnxfit, ["env", *(f"{name}={value}" for name, value in settings.items())], **options) as job:
            if job.wait() == 0:
                break
        assert job.wait() in ([-9] if fault == "kill" else [1, 2]), job.stderr
        yield job
        shutil.rmtree(disk)
        shutil.copytree(original, disk)
    assert call > 20


def as_bytes(path):
    return {name: value.tobytes() for name, value in weights_of(onnx.load(path)).items()}


@pytest.mark.parametrize("fault", ["kill", "full"])
def test_a_model_with_external_data_is_the_old_one_or_the_new(onnxfit, shim, tmp_path, fault):
    model, data = write_files(onnxfit)
    # The small tensors stay inside, so that a mixture of two runs shows.
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights", size_threshold=100)
    out = tmp_path / "disk/tuned.onnx"
    out.parent.mkdir()
    versions = []
    for steps in (4, 2):
        onnxfit.train(model, data, **RUN, steps=steps, out=out)
        versions.append(as_bytes(out))
    assert sorted(path.name for path in out.parent.iterdir()) == ["tuned.onnx", "tuned.onnx.data"]
    for job in faulty_jobs(onnxfit, shim, fault, out.parent, **RUN, steps=4, out=out):
        assert as_bytes(out) in versions
        if fault == "full" and "Training" in job.stderr:
            assert as_bytes(re.search("are kept in (.*)", job.stderr)[1]) == versions[0]


@pytest.mark.parametrize("fault", ["kill", "full"])
def test_a_checkpoint_always_stands(onnxfit, shim, tmp_path, fault):
    files = write_files(onnxfit)
    expected = onnxfit.train(*files, **RUN, steps=4)
    options = RUN | {"checkpoint": tmp_path / "disk", "checkpoint_every": 1, "keep": 1, "resume": True}
    onnxfit.train(*files, **options, steps=2)
    for _ in faulty_jobs(onnxfit, shim, fault, tmp_path / "disk", **options, steps=4):
        assert checkpoints_in(tmp_path / "disk")
        assert onnxfit.train(*files, **options, steps=4) == expected
        assert "Resuming" in onnxfit.stderr and "damaged" not in onnxfit.stderr


@pytest.mark.parametrize("fault", ["kill", "full"])
def test_the_outputs_of_run_are_the_old_ones_or_the_new(onnxfit, shim, tmp_path, fault):
    files = write_files(onnxfit)
    expected = onnxfit.run(*files)
    out = tmp_path / "disk/outputs.npz"
    out.parent.mkdir()
    for call in range(1, 100):
        np.savez(out, earlier=1)
        onnxfit.launcher = ["env", f"LD_PRELOAD={shim}", f"FAULT={fault}", f"FAULT_AT={call}", f"FAULT_IN={out.parent}"]
        try:
            onnxfit("run", files[0], data=files[1], out=out)
            break
        except AssertionError:
            assert_equal(found := dict(np.load(out)), {"earlier": 1} if "earlier" in found else expected)
    assert 3 < call < 99
    assert_equal(dict(np.load(out)), expected)


def on_tmpfs(folder, options):
    folder.mkdir()
    return with_own_mounts(f"mount -t tmpfs -o {options} none {shlex.quote(str(folder))}")


@pytest.mark.parametrize("option", ["out", "adapter_out", "checkpoint", "log", "report", "tensorboard", "trace"])
def test_a_read_only_folder_is_found_before_training(onnxfit, tmp_path, option):
    onnxfit.launcher = on_tmpfs(tmp_path / "disk", "ro")
    with pytest.raises(Refused, match="Read-only file system") as refusal:
        onnxfit.train(*write_files(onnxfit), **RUN, lora=2, lora_target="*", **{option: tmp_path / "disk/file"})
    assert "Training" not in str(refusal.value)


def test_a_real_disk_that_fills_up(onnxfit, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    write_files(onnxfit)
    disk = tmp_path / "disk"
    options = {"out": disk / "tuned.onnx", "checkpoint": disk / "saved", "checkpoint_every": 1, "keep": 0}
    with Job(onnxfit, on_tmpfs(disk, "size=44k"), **RUN, **options, steps=99) as job:
        assert job.wait() == 1
    found = re.search(
        r"No space left on device. .*step (\d+) are in the checkpoint.*step (\d+) are kept in .*/onnxfit-step",
        job.stderr,
    )
    assert 1 < int(found[1]) + 1 == int(found[2]) < 99
