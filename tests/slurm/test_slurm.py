"""Jobs under a real Slurm. Its daemons run on the loopback of a network namespace of their own, so this needs root."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import onnx
import pytest
from harness import BINARY, Refused, flags
from jobs import RUN, checkpoints_in, logged, write_files

ROOT = Path(__file__).resolve().parents[2]
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=spare Nodes=ALL Default=YES PriorityTier=1 GraceTime=20
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def output_of(*line, **more):
    return subprocess.run(line, capture_output=True, text=True, check=False, **more).stdout.strip()


@pytest.fixture(scope="module")
def cluster():
    """What goes in front of a command of Slurm's."""
    # A socket's path must be short.
    folder, space, daemons = Path(tempfile.mkdtemp(prefix="slurm-")), f"onnxfit-slurm-{os.getpid()}", []
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=socket.gethostname().split(".")[0], folder=folder))
    # Nothing uses cgroups. Unlike version 2, this plugin then leaves them alone.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").write_bytes(os.urandom(64))
    settings = [f"SLURM_CONF={folder}/slurm.conf", f"PATH={Path(BINARY).parent}:{os.environ['PATH']}"]
    inside = ["ip", "netns", "exec", space, "env", *settings, "OMPI_MCA_btl=self,vader", "UCX_TLS=self,sm"]
    files = [
        f"--{name}={folder}/munge.{name.removesuffix('-file')}"
        for name in ("socket", "key-file", "pid-file", "seed-file")
    ]
    subprocess.run(["ip", "netns", "add", space], check=True)
    try:
        # Slurm looks names up only for a family that has an address other than 127.0.0.1.
        for words in (["link", "set", "lo", "up"], ["address", "add", "127.0.0.2/8", "dev", "lo"]):
            subprocess.run(["ip", "-n", space, *words], check=True)
        for daemon in (["munged", "--foreground", "--force", *files], ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemons.append(subprocess.Popen([*inside, *daemon]))
            wait_until((folder / "munge.socket").exists, 10)
        wait_until(lambda: output_of(*inside, "sinfo", "-h", "-o", "%T") == "idle", 30)
        yield inside
    finally:
        output_of(*inside, "scancel", "--signal=KILL", "--full", "--user=root", timeout=60)
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()
        subprocess.run(["ip", "netns", "delete", space], check=True)
        shutil.rmtree(folder)


@pytest.mark.parametrize("protocol", ["pmix", "pmi2"], ids=["Open MPI", "MPICH"])
def test_four_tasks_give_the_bits_of_four_threads(onnxfit, cluster, protocol):
    files = write_files(onnxfit)
    expected = onnxfit.train(*files, **RUN, steps=10, replicas=4)
    onnxfit.launcher = [*cluster, "srun", "--ntasks=4", f"--mpi={protocol}"]
    assert onnxfit.train(*files, **RUN, steps=10) == expected
    assert onnxfit.stderr.count("on 4 replicas") == onnxfit.stderr.count("Wrote") == 1


def test_tasks_that_mpi_cannot_connect_never_train_alone(onnxfit, cluster):
    onnxfit.launcher = [*cluster, "srun", "--ntasks=2", "--mpi=none"]
    with pytest.raises((Refused, AssertionError), match=r"pmix|PMIx"):
        onnxfit.train(*write_files(onnxfit), **RUN, steps=10)
    assert not (onnxfit.folder / "tuned.onnx").exists()


def test_a_pre_empted_job_ends_with_the_weights_of_an_unbroken_one(onnxfit, cluster):
    model, data = write_files(onnxfit)
    options = RUN | {"steps": 4000, "shard": "gradients", "schedule": "cosine"}
    unbroken, folder = onnxfit.train(model, data, **options, replicas=4), onnxfit.folder
    steps = logged(folder / "log.jsonl")

    def slurm(*line):
        return output_of(*cluster, *line, cwd=folder)

    own = flags(options | {"data": data, "out": "resumed.onnx", "log": "resumed.jsonl", "checkpoint_every": 100})
    job = slurm("sbatch", "--parsable", "--ntasks=4", "--output=said.txt", ROOT / "examples/train.sbatch", model, *own)
    wait_until(lambda: checkpoints_in(folder / f"checkpoint-{job}"))
    slurm("srun", "--partition=urgent", "--ntasks=4", "touch", "urgent")
    assert (folder / "urgent").exists() and not (folder / "resumed.onnx").exists()
    wait_until(lambda: not slurm("squeue", "-h"))

    facts, said = slurm("scontrol", "show", "job", job), (folder / "said.txt").read_text()
    assert "Restarts=1" in facts and "JobState=COMPLETED" in facts, facts + said
    assert said.count("Resuming") == 1, said
    assert onnx.load(folder / "resumed.onnx") == unbroken
    assert logged(folder / "resumed.jsonl") == steps
