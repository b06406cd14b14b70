"""Jobs on hosts that can only talk over TCP. They are network namespaces on one bridge, so this needs root."""

import os
import subprocess

import numpy as np
import pytest
from replica_models import EXACT, OPTIMIZERS, TEN_STEPS, assert_same_run, spreads, tagger

HOSTS = 16


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def hosts():
    """Host i has the address 10.77.0.(i + 1)."""
    switch, *names = [f"onnxfit-{os.getpid()}-{i}" for i in range(HOSTS + 1)]
    try:
        ip("netns", "add", switch)
        ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        for i, name in enumerate(names, 1):
            ip("netns", "add", name)
            ip("link", "add", "wire", "netns", name, "type", "veth", "peer", "name", f"port{i}", "netns", switch)
            ip("-n", switch, "link", "set", f"port{i}", "master", "switch", "up")
            ip("-n", name, "address", "add", f"10.77.0.{i}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in [switch, *names]:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def bytes_sent(host):
    return int(ip("netns", "exec", host, "cat", "/sys/class/net/wire/statistics/tx_bytes"))


@pytest.fixture
def launcher(hosts, tmp_path):
    # Stands in for ssh. Open MPI tells hosts apart by their names.
    agent = tmp_path / "agent"
    enter = f'ip netns exec {hosts[0].removesuffix("1")}$i unshare --uts sh -c "hostname host$i; $*"'
    agent.write_text(f"#!/bin/sh\ni=${{1##*.}}\nshift\nexec {enter}\n")
    agent.chmod(0o755)
    settings = {"plm_rsh_agent": str(agent), "plm_rsh_no_tree_spawn": "1", "mpi_yield_when_idle": "1"}
    settings |= {"btl": "self,tcp", "btl_tcp_if_include": "wire", "oob_tcp_if_include": "wire"}
    command = ["ip", "netns", "exec", hosts[0], "mpirun", "--allow-run-as-root", "--bind-to", "none"]
    command += [word for name, value in settings.items() for word in ("--mca", name, value)]
    return lambda ranks: [*command, "--host", ",".join(f"10.77.0.{i + 1}" for i in range(ranks)), "-n", str(ranks)]


@pytest.mark.parametrize("kind", ["auto", "direct"])
def test_sixteen_hosts_match_one_replica(onnxfit, launcher, kind):
    common = TEN_STEPS | EXACT | OPTIMIZERS["lamb"] | {"clip_norm": 0.05, "collectives": kind}
    each = spreads([HOSTS], ["none", "weights"]) + spreads([HOSTS], ["gradients"], shard_group=4)
    assert_same_run(onnxfit, *tagger(), common, each, launcher=lambda spread: launcher(HOSTS))


def test_several_hosts_use_the_library(onnxfit, launcher):
    onnxfit.launcher = launcher(2)
    assert any(each["by_library"] for each in onnxfit.plan(*tagger(), **TEN_STEPS)["collectives"])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_ten_steps_match_one_replica(onnxfit, launcher, optimizer):
    common = TEN_STEPS | EXACT | OPTIMIZERS[optimizer] | {"clip_norm": 0.05}
    each = spreads([2]) + spreads([3], accumulate=3)
    assert_same_run(onnxfit, *tagger(), common, each, launcher=lambda spread: launcher(spread["replicas"]))


def test_the_wire_carries_what_the_plan_says(onnxfit, hosts, launcher):
    model, arrays = tagger(np.float32)
    options = TEN_STEPS | {"head": "classifier:30000", "model_output": "normal", "replicas": 2, "shard": "gradients"}
    options["collectives"] = "direct"
    arrays["labels"] = np.arange(len(arrays["labels"]))
    planned = sum(each["bytes_sent"] for each in onnxfit.plan(model, arrays, **options)["collectives"])
    onnxfit.launcher = launcher(2)
    onnxfit.train(model, arrays, **options)
    assert bytes_sent(hosts[1]) == pytest.approx(10 * planned, rel=0.05)
