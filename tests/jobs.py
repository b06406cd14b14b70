"""Training in the background, for tests that do something to it meanwhile."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import BINARY, flags, mpirun
from replica_models import convnet

FOR_EVER = 1 << 40
# With dropout, batch norm, a schedule and a ragged last batch, so that all of a run's state matters.
RUN = {"loss": "cross-entropy", "batch_size": 10, "lr": 0.02, "seed": 5, "shard_min_elements": 0, "threads": 1}


def impatient_mpirun(ranks):
    """It does not wait between the signals by which it ends a job."""
    return [*mpirun(ranks), "--mca", "odls_base_sigkill_timeout", "0"]


def with_own_mounts(script):
    """A launcher that runs the script first, in a mount namespace of its own."""
    if subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/mnt"], capture_output=True).returncode != 0:
        pytest.skip("this user may not make namespaces")
    return ["unshare", "-rm", "sh", "-ec", f'{script}; exec "$@"', "sh"]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def checkpoints_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*") if path.name[5:].isdigit())


def kept_model(driver):
    """The step and the model that a run's last message says it has rescued."""
    step, path = re.search(r"The weights of step (\d+) are kept in (.*)", driver.stderr).groups()
    return int(step), onnx.load(path)


class Job:
    """`train` on the model and the data that the driver has written. Leaving a `with` kills what is left of it."""

    def __init__(self, onnxfit, launcher=(), **options):
        self.options = {"out": onnxfit.folder / "tuned.onnx", "log": onnxfit.folder / "log.jsonl", **options}
        self.messages = onnxfit.folder / "messages.txt"
        files = [onnxfit.folder / "model.onnx", "--data", onnxfit.folder / "data.npz"]
        with self.messages.open("w") as messages:
            command = [*launcher, BINARY, "train", *files, *flags(self.options)]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=messages, stderr=messages)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process.poll() is None:
            self.send(signal.SIGKILL, self.ranks().values())
            self.process.kill()
            self.process.wait()

    @property
    def stderr(self):
        return self.messages.read_text()

    def has_ended(self):
        return self.process.poll() is not None

    def wait_for(self, text):
        wait_until(lambda: self.has_ended() or text in self.stderr)
        assert text in self.stderr
        return self

    def wait(self):
        return self.process.wait(timeout=120)

    def ranks(self):
        """The ids of the launcher's children, by rank."""
        ranks = {}
        with contextlib.suppress(OSError):
            for child in Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split():
                for variable in Path(f"/proc/{child}/environ").read_bytes().split(b"\0"):
                    if variable.startswith(b"OMPI_COMM_WORLD_RANK="):
                        ranks[int(variable.split(b"=")[1])] = int(child)
        return ranks

    def send(self, number, processes):
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)


def write_files(onnxfit, dtype=np.float32):
    model, arrays = convnet(dtype)
    return onnxfit.model_file(model), onnxfit.data_file(arrays)


def logged(path):
    """Without the times."""
    return [json.loads(line) | {"seconds": 0} for line in path.read_text().splitlines()]


def kill_at_random(job, rng):
    """Mostly while it trains or saves, and otherwise while it starts. Tells whether it was still there to be killed."""
    if rng.random() < 0.85:
        wait_until(lambda: job.has_ended() or "Training" in job.stderr or "already" in job.stderr)
    elif job.process.args[0] == "mpirun":
        wait_until(lambda: job.has_ended() or job.ranks())
        time.sleep(rng.uniform(0, 0.4))
    time.sleep(rng.uniform(0, 0.05))
    if ranks := list(job.ranks().values()):
        job.send(signal.SIGKILL, ranks if rng.random() < 0.5 else [int(rng.choice(ranks))])
    elif job.process.args[0] != "mpirun":
        job.process.kill()
    status = job.wait()
    # mpirun has other statuses too, for a rank that dies while MPI starts.
    assert status in (0, -signal.SIGKILL, 128 + signal.SIGKILL) or (ranks and not job.stderr), (status, job.stderr)
    assert "damaged" not in job.stderr and "error:" not in job.stderr
    return status != 0


def assert_kills_change_nothing(onnxfit, kills, launcher=(), **spread):
    """Kills and resumes a run until it ends with the bytes of an unbroken one, and then starts another."""
    files = write_files(onnxfit)
    options = RUN | spread | {"steps": 60, "schedule": "cosine", "eval_data": files[1], "keep_best": True}
    out, log = onnxfit.folder / "tuned.onnx", onnxfit.folder / "log.jsonl"
    onnxfit.launcher = launcher
    onnxfit.train(*files, **options)
    expected = out.read_bytes(), logged(log)
    assert onnx.load(out) != onnx.load(files[0])
    rng = np.random.default_rng(kills)
    for run in range(10 * kills):
        out.unlink()
        saving = {"checkpoint": onnxfit.folder / f"run {run}", "checkpoint_every": 1 + run % 3, "keep": 1 + run % 2}
        was_killed = True
        while was_killed:
            with Job(onnxfit, launcher, **options, **saving, resume=True) as job:
                was_killed = kills > 0 and kill_at_random(job, rng)
                assert was_killed or job.wait() == 0, job.stderr
            kills -= was_killed
            assert not out.exists() or out.read_bytes() == expected[0]
        assert (out.read_bytes(), logged(log)) == expected
        assert len(list(saving["checkpoint"].iterdir())) == saving["keep"]
        if kills == 0:
            return
    raise AssertionError("the runs end before they can be killed")
