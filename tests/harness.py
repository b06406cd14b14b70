"""Builds small ONNX models, and drives the onnxfit command as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

BINARY = os.environ.get("ONNXFIT", str(Path(__file__).resolve().parents[1] / "build/bin/onnxfit"))
SANITIZED = "ONNXFIT_SANITIZED" in os.environ  # The resident size is then mostly the sanitizer's.
# For the commands that name no device themselves.
DEVICE = os.environ.get("ONNXFIT_TEST_DEVICE")
MPICH = "ONNXFIT_TEST_MPICH" in os.environ

node = helper.make_node


def declare(name, shape, dtype=np.float32):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def make_model(nodes, inputs, outputs, weights=None, opset=17, domains=None):
    """`inputs` and `outputs` come from `declare`. `weights` maps names to arrays, `domains` to versions."""
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    opsets = [helper.make_opsetid(domain, version) for domain, version in {"": opset, **(domains or {})}.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def weights_of(model):
    """The initializers and the values of Constant nodes, by name."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    constants = [n for n in model.graph.node if n.op_type == "Constant" and n.attribute[0].name == "value"]
    stored |= {n.output[0]: n.attribute[0].t for n in constants}
    return {name: numpy_helper.to_array(tensor) for name, tensor in stored.items()}


def run_onnxruntime(model, arrays, optimise=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {given.name: arrays[given.name] for given in session.get_inputs()})
    return {declared.name: value for declared, value in zip(session.get_outputs(), outputs, strict=True)}


def mpirun(ranks):
    """A launcher for ranks on this machine, which talk through shared memory."""
    if MPICH:
        return ["mpirun.mpich", "-env", "UCX_TLS", "self,sm", "-n", str(ranks)]
    options = ["--allow-run-as-root", "--oversubscribe", "--quiet", "--timeout", "120", "--mca", "btl", "self,vader"]
    # Open MPI keeps memory until the process ends, which is no leak of ours.
    return ["mpirun", *options, "-x", "ASAN_OPTIONS=detect_leaks=0", "-n", str(ranks)]


def flags(options):
    """`batch_size=4` is `--batch-size=4`. True is a flag alone, and a list repeats it."""
    words = []
    for name, values in options.items():
        flag = "--" + name.replace("_", "-")
        words += [flag if v is True else f"{flag}={v}" for v in (values if isinstance(values, list) else [values])]
    return words


def measured():
    """A launcher that prints the largest resident size of the command that follows it."""
    code = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    return [sys.executable, "-c", code + "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"]


def resident_bytes(onnxfit, *arguments, **options):
    onnxfit.launcher = measured()
    onnxfit.train(*arguments, **options)
    onnxfit.launcher = []
    return int(onnxfit.stdout.split()[-1])


class Refused(Exception):
    """onnxfit ended with status 2, for a fault in its input. The text is its message."""


class Onnxfit:
    """Each method takes a model and arrays, in memory or as paths. `batch_size=4` is `--batch-size=4`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.stdout = self.stderr = ""
        self.log = []
        self.launcher = []  # What goes in front of the command, such as mpirun.

    def __call__(self, *arguments, **options):
        launcher = self.launcher
        if DEVICE and arguments and arguments[0] in ("train", "eval", "run", "plan"):
            options = {"device": DEVICE, **options}
            if options["device"] == "cuda" and options.get("replicas", 1) > 1 and arguments[0] != "plan":
                launcher = launcher or mpirun(options["replicas"])
        command = [*launcher, BINARY, *map(str, arguments), *flags(options)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=600, check=False)
        self.stdout, self.stderr = done.stdout, done.stderr
        if done.returncode == 2:
            raise Refused(done.stderr)
        assert done.returncode == 0, f"status {done.returncode}: {done.stderr}"
        return done.stdout

    def model_file(self, model):
        if isinstance(model, Path):
            return model
        onnx.save(model, self.folder / "model.onnx")
        return self.folder / "model.onnx"

    def data_file(self, arrays, name="data.npz"):
        if isinstance(arrays, Path):
            return arrays
        np.savez(self.folder / name, **arrays)
        return self.folder / name

    def run(self, model, arrays, **options):
        self("run", self.model_file(model), data=self.data_file(arrays), out=self.folder / "outputs.npz", **options)
        with np.load(self.folder / "outputs.npz") as outputs:
            return dict(outputs)

    def eval(self, model, arrays, **options):
        return json.loads(self("eval", self.model_file(model), data=self.data_file(arrays), json=True, **options))

    def plan(self, model, arrays, **options):
        return json.loads(self("plan", self.model_file(model), data=self.data_file(arrays), json=True, **options))

    def inspect(self, model, **options):
        return json.loads(self("inspect", self.model_file(model), json=True, **options))

    def train(self, model, arrays, **options):
        """Returns the tuned model, and leaves the log's objects in `self.log`."""
        options = {"out": self.folder / "tuned.onnx", "log": self.folder / "log.jsonl", **options}
        self("train", self.model_file(model), data=self.data_file(arrays), **options)
        self.log = [json.loads(line) for line in options["log"].read_text().splitlines()]
        return onnx.load(options["out"])

    @property
    def losses(self):
        return [entry["loss"] for entry in self.log]

    def gradients(self, model, arrays, **options):
        """The gradient of each stored tensor on one batch of all the arrays, read from a step of plain SGD."""
        # A large power of two makes the step exact in floating point, and large beside the weight's rounding.
        rate = 2.0**12
        before = weights_of(onnx.load(model) if isinstance(model, Path) else model)
        options = {"optimizer": "sgd", "lr": rate, "steps": 1, "batch_size": 1 << 20, "no_shuffle": True, **options}
        after = weights_of(self.train(model, arrays, **options))
        floats = [name for name, value in before.items() if value.dtype.kind == "f" and name in after]
        with np.errstate(invalid="ignore"):  # Masks hold infinities.
            return {name: (before[name].astype(np.float64) - after[name]) / rate for name in floats}

    def oracle_calls(self):
        """How many kernels of a step ran on the scalar oracle, after `train(..., profile=True)`."""
        return float(next(line for line in self.stdout.splitlines() if line.endswith("scalar oracle")).split()[2])
