"""Kills, signals, stalls, damage and failed writes. tests/faults has the slow ones of their kind."""

import os
import re
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from harness import BINARY, Refused, flags, mpirun
from jobs import (
    FOR_EVER,
    RUN,
    Job,
    assert_kills_change_nothing,
    checkpoints_in,
    impatient_mpirun,
    kept_model,
    logged,
    wait_until,
    write_files,
)
from replica_models import EXACT, assert_same_weights


@pytest.fixture
def files(onnxfit):
    return write_files(onnxfit)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def gate(tmp_path):
    """As a --log, it holds a run up before its first step."""
    os.mkfifo(tmp_path / "gate")
    return tmp_path / "gate"


@pytest.fixture
def gate_end(gate):
    """Fills the gate, which then holds a run up after its first step, until this descriptor is read."""
    descriptor = os.open(gate, os.O_RDWR | os.O_NONBLOCK)
    os.write(descriptor, bytes(1 << 20))
    yield descriptor
    os.close(descriptor)


def test_kills_in_one_process(onnxfit):
    assert_kills_change_nothing(onnxfit, 5)


def test_kills_under_mpirun(onnxfit):
    assert_kills_change_nothing(onnxfit, 2, impatient_mpirun(2), shard="weights")


@pytest.mark.parametrize(("keep", "left"), [([], [4, 5, 6]), (1, [6]), (0, [1, 2, 3, 4, 5, 6])])
def test_old_checkpoints_are_pruned(onnxfit, files, folder, keep, left):
    onnxfit.train(*files, **RUN, steps=6, checkpoint=folder, checkpoint_every=1, keep=keep)
    assert sorted(path.name for path in folder.iterdir()) == [f"step-{step:08}" for step in left]


def flip_last_byte(path):
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))


@pytest.mark.parametrize("ranks", [1, 2])
def test_damaged_checkpoints_are_reported_and_the_one_before_is_used(onnxfit, files, folder, ranks):
    options = RUN | {"replicas": 2, "shard": "weights", "steps": 8, "checkpoint": folder, "checkpoint_every": 2}
    unbroken = onnxfit.train(*files, **options, keep=4)
    flip_last_byte(folder / "step-00000008/rank-00001.safetensors")
    os.truncate(folder / "step-00000006/manifest.json", 100)
    (folder / "step-00000004/rank-00000.safetensors").unlink()
    onnxfit.launcher = mpirun(2) if ranks == 2 else []
    assert onnxfit.train(*files, **options, keep=1, resume=True) == unbroken
    assert re.findall(r"step-0*(\d)/\S+: the checkpoint is damaged", onnxfit.stderr) == ["8", "6", "4"]
    assert "after step 2" in onnxfit.stderr
    assert (checkpoints_in(folder), len(list(folder.glob("*.damaged")))) == ([8], 3)


def test_a_run_does_not_start_afresh_over_a_damaged_checkpoint(onnxfit, files, folder):
    onnxfit.train(*files, **RUN, steps=2, checkpoint=folder)
    flip_last_byte(folder / "step-00000002/rank-00000.safetensors")
    with pytest.raises(Refused, match=r"damaged.*Restore the file"):
        onnxfit.train(*files, **RUN, steps=4, checkpoint=folder, resume=True)
    assert [path.name for path in folder.iterdir()] == ["step-00000002"]


def test_two_runs_cannot_share_a_folder_and_a_kill_frees_it(onnxfit, files, folder, gate):
    with Job(onnxfit, **RUN, checkpoint=folder, log=gate) as first:
        wait_until(lambda: (folder / ".lock").exists() and (folder / ".lock").stat().st_size)
        with pytest.raises(Refused, match=f"another run .process {first.process.pid} on .* is using"):
            onnxfit.train(*files, **RUN, checkpoint=folder, resume=True)
    onnxfit.train(*files, **RUN, checkpoint=folder)


@pytest.mark.parametrize(
    ("number", "spread", "rank"),
    [(signal.SIGINT, {}, None), (signal.SIGTERM, {"replicas": 2}, None), (signal.SIGTERM, {"shard": "weights"}, 1)],
    ids=["alone", "threads", "one rank of mpirun"],
)
def test_a_signal_finishes_the_step_and_saves(onnxfit, files, folder, number, spread, rank):
    launcher = [] if rank is None else impatient_mpirun(2)
    with Job(onnxfit, launcher, **RUN, **spread, steps=FOR_EVER, checkpoint=folder) as job:
        job.wait_for("step 1/").send(number, [job.process.pid if rank is None else job.ranks()[rank]])
        assert job.wait() == 128 + number
    step = logged(job.options["log"])[-1]["step"]
    assert checkpoints_in(folder) == [step]
    assert f"The weights of step {step} are in the checkpoint" in job.stderr
    assert not job.options["out"].exists()
    options = RUN | spread | {"steps": step + 2} | ({"replicas": 2} if launcher else {})
    assert onnxfit.train(*files, **options, checkpoint=folder, resume=True) == onnxfit.train(*files, **options)


def test_a_signal_without_a_checkpoint_keeps_the_weights_beside_the_output(onnxfit, files, tmp_path):
    (tmp_path / "tuned.onnx").write_text("earlier")
    with Job(onnxfit, **RUN, steps=FOR_EVER) as job:
        job.wait_for("step 1/").process.terminate()
        assert job.wait() == 143
    assert (tmp_path / "tuned.onnx").read_text() == "earlier"
    step, model = kept_model(job)
    assert model == onnxfit.train(*files, **RUN, steps=step)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGXCPU], ids=["SIGHUP", "SIGXCPU"])
def test_a_signal_that_repeats_by_itself_still_saves(onnxfit, files, folder, gate, gate_end, number):
    with Job(onnxfit, ["env", "--default-signal=HUP"], **RUN, steps=9, checkpoint=folder, log=gate) as job:
        job.wait_for("Training").process.send_signal(number)
        job.wait_for("Saving after")
        time.sleep(0.1)
        job.process.send_signal(number)
        os.read(gate_end, 1 << 20)
        assert job.wait() == 128 + number
    assert checkpoints_in(folder) == [1]


def test_closing_the_terminal_saves(files, folder, tmp_path):
    terminal, device = os.openpty()
    options = RUN | {"data": files[1], "out": tmp_path / "tuned.onnx", "steps": FOR_EVER, "checkpoint": folder}
    command = ["env", "--default-signal=HUP", "setsid", "--ctty", BINARY, "train", files[0], *flags(options)]
    process = subprocess.Popen(command, stdin=device, stdout=device, stderr=device)
    try:
        os.close(device)
        while b"examples/s" not in os.read(terminal, 1 << 16):
            pass
        os.close(terminal)
        assert process.wait(timeout=120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert len(checkpoints_in(folder)) == 1


def test_under_nohup_a_hang_up_changes_nothing(onnxfit, files, gate, gate_end):
    with Job(onnxfit, ["nohup"], **RUN, steps=9, log=gate) as job:
        job.wait_for("Training").process.send_signal(signal.SIGHUP)
        os.read(gate_end, 1 << 20)
        assert job.wait() == 0


def test_a_second_signal_exits_at_once(onnxfit, files, folder, gate, gate_end):
    with Job(onnxfit, **RUN, steps=9, checkpoint=folder, log=gate) as job:
        job.wait_for("Training").process.terminate()
        job.wait_for("A second signal")
        time.sleep(0.1)
        assert not job.has_ended()
        job.process.send_signal(signal.SIGINT)
        assert job.wait() == 130


def test_a_stopped_rank_ends_the_job_and_fewer_go_on(onnxfit, folder):
    files = write_files(onnxfit, np.float64)
    options = RUN | EXACT | {"shard": "optimizer", "checkpoint": folder, "checkpoint_every": 2}
    with Job(onnxfit, impatient_mpirun(3), **options, steps=FOR_EVER, timeout=1) as job:
        wait_until(lambda: job.has_ended() or checkpoints_in(folder))
        job.send(signal.SIGSTOP, [job.ranks()[0]])
        assert job.wait() == 1
    assert "error: rank 0 has shown no sign of life for 1 s" in job.stderr
    steps = checkpoints_in(folder)[-1] + 3
    resumed = onnxfit.train(*files, **options, steps=steps, replicas=2, resume=True)
    assert_same_weights(resumed, onnxfit.train(*files, **RUN, **EXACT, steps=steps))


def test_a_stalled_thread_ends_the_process(onnxfit, files, gate):
    with Job(onnxfit, **RUN, replicas=3, timeout=1, log=gate) as job:
        assert job.wait() == 1
    assert "error: rank 0 has shown no sign of life" in job.stderr


def test_weights_are_kept_if_the_outputs_folder_has_gone(onnxfit, files, tmp_path, gate, gate_end, monkeypatch):
    expected = onnxfit.train(*files, **RUN, steps=4)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "gone").mkdir()
    with Job(onnxfit, **RUN, steps=4, out=tmp_path / "gone/tuned.onnx", log=gate) as job:
        job.wait_for("Training")
        shutil.rmtree(tmp_path / "gone")
        os.read(gate_end, 1 << 20)
        assert job.wait() == 2
    assert "error: cannot write" in job.stderr
    assert kept_model(job) == (4, expected)


def test_a_checkpoint_that_does_not_fit_leaves_the_last_and_keeps_the_weights(onnxfit, files, folder):
    options = RUN | {"checkpoint": folder, "checkpoint_every": 2, "resume": True}
    expected = onnxfit.train(*files, **RUN, steps=4)
    onnxfit.train(*files, **options, steps=2)
    before = {path: path.read_bytes() for path in [*folder.glob("*/*"), onnxfit.folder / "tuned.onnx"]}
    # The moments make a checkpoint larger than the model.
    with Job(onnxfit, ["prlimit", f"--fsize={expected.ByteSize() + 100}"], **options, steps=8) as job:
        assert job.wait() == 1
    assert "File too large" in job.stderr
    assert {path: path.read_bytes() for path in [*folder.glob("*/*"), onnxfit.folder / "tuned.onnx"]} == before
    assert kept_model(job) == (4, expected)


def test_a_log_that_cannot_be_written_ends_the_run_with_a_checkpoint(onnxfit, files, folder):
    with Job(onnxfit, **RUN, steps=9, replicas=2, checkpoint=folder, log="/dev/full") as job:
        assert job.wait() == 1
    assert "No space left on device. The weights of step 1 are in the checkpoint" in job.stderr
    assert checkpoints_in(folder) == [1]


@pytest.mark.parametrize("option", [{"keep": -1}, {"timeout": 0.5}, {"timeout": "nan"}], ids=str)
def test_bad_options(onnxfit, files, option):
    with pytest.raises(Refused, match=f"--{next(iter(option))} must"):
        onnxfit.train(*files, **RUN, **option)
