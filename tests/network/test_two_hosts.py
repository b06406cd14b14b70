"""A job on two hosts that can only talk over TCP. They are network namespaces, so this needs root."""

import os
import subprocess

import numpy as np
import pytest
from replica_models import EXACT, OPTIMIZERS, TEN_STEPS, assert_same_run, spreads, tagger

ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def hosts():
    names = [f"onnxfit-{os.getpid()}-{i}" for i in range(2)]
    try:
        for name in names:
            ip("netns", "add", name)
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def bytes_sent(host):
    return int(ip("netns", "exec", host, "cat", "/sys/class/net/wire/statistics/tx_bytes"))


@pytest.fixture
def launcher(hosts, tmp_path):
    # Stands in for ssh. Open MPI tells hosts apart by their names.
    agent = tmp_path / "agent"
    agent.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {hosts[1]} unshare --uts sh -c "hostname second; $*"\n')
    agent.chmod(0o755)
    settings = {
        "plm_rsh_agent": str(agent),
        "btl": "self,tcp",
        "btl_tcp_if_include": "wire",
        "oob_tcp_if_include": "wire",
    }
    command = [
        "ip",
        "netns",
        "exec",
        hosts[0],
        "mpirun",
        "--allow-run-as-root",
        "--bind-to",
        "none",
        "--map-by",
        "node",
    ]
    command += [word for name, value in settings.items() for word in ("--mca", name, value)]
    return lambda ranks: [*command, "--host", ",".join(f"{address}:4" for address in ADDRESSES), "-n", str(ranks)]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_ten_steps_match_one_replica(onnxfit, launcher, optimizer):
    common = TEN_STEPS | EXACT | OPTIMIZERS[optimizer] | {"clip_norm": 0.05}
    each = spreads([2]) + spreads([3], accumulate=3)
    assert_same_run(onnxfit, *tagger(), common, each, launcher=lambda spread: launcher(spread["replicas"]))


def test_the_wire_carries_what_the_plan_says(onnxfit, hosts, launcher):
    model, arrays = tagger(np.float32)
    options = TEN_STEPS | {"head": "classifier:30000", "model_output": "normal", "replicas": 2, "shard": "gradients"}
    arrays["labels"] = np.arange(len(arrays["labels"]))
    planned = sum(each["bytes_sent"] for each in onnxfit.plan(model, arrays, **options)["collectives"])
    onnxfit.launcher = launcher(2)
    onnxfit.train(model, arrays, **options)
    assert bytes_sent(hosts[1]) == pytest.approx(10 * planned, rel=0.05)
