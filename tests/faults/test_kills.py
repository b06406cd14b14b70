"""Kills at random moments, and ranks that die, stall or only seem to."""

import signal
import time

import pytest
from harness import mpirun
from jobs import (
    FOR_EVER,
    RUN,
    Job,
    assert_kills_change_nothing,
    checkpoints_in,
    impatient_mpirun,
    logged,
    wait_until,
    write_files,
)


@pytest.mark.parametrize("spread", [{}, {"replicas": 3, "shard": "gradients", "accumulate": 2}], ids=str)
def test_200_kills_in_one_process(onnxfit, spread):
    assert_kills_change_nothing(onnxfit, 100, **spread)


@pytest.mark.parametrize("spread", [{"shard": "weights"}, {"pipeline": 2}], ids=str)
def test_200_kills_under_mpirun(onnxfit, spread):
    assert_kills_change_nothing(onnxfit, 100, impatient_mpirun(2), **spread)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1], ids=lambda number: number.name)
def test_a_signal_to_mpirun_saves(onnxfit, tmp_path, number):
    write_files(onnxfit)
    launcher = [*mpirun(2), "--mca", "odls_base_sigkill_timeout", "5"]
    with Job(onnxfit, launcher, **RUN, steps=FOR_EVER, checkpoint=tmp_path / "saved") as job:
        job.wait_for("step 1/").process.send_signal(number)
        assert job.wait() != 0
    assert checkpoints_in(tmp_path / "saved") == [logged(job.options["log"])[-1]["step"]]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_ranks_end_by_themselves_if_the_launcher_leaves_them(onnxfit, number):
    write_files(onnxfit)
    lenient = [*mpirun(4), "--enable-recovery"]
    with Job(onnxfit, lenient, **RUN, steps=FOR_EVER, timeout=2) as job:
        victim = job.wait_for("step 1/").ranks()[2]
        job.send(number, [victim])
        wait_until(lambda: set(job.ranks().values()) <= {victim})
    assert "error: rank 2 has shown no sign of life for 2 s" in job.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_that_is_suspended_whole_goes_on(onnxfit, ranks):
    write_files(onnxfit)
    with Job(onnxfit, mpirun(2) if ranks == 2 else [], **RUN, replicas=2, steps=FOR_EVER, timeout=2) as job:
        processes = job.wait_for("step 1/").ranks().values() or [job.process.pid]
        for number in (signal.SIGSTOP, signal.SIGCONT):
            job.send(number, processes)
            time.sleep(3)
        job.send(signal.SIGTERM, processes)
        assert job.wait() == 143, job.stderr
