"""--profile and --trace."""

import json

import pytest
from harness import Refused
from models import classified, linear

RUN = {"loss": "cross-entropy", "batch_size": 10}


def traced(onnxfit, model, data, **options):
    onnxfit.train(model, data, trace=onnxfit.folder / "trace.json", **RUN, **options)
    return json.loads((onnxfit.folder / "trace.json").read_text())["traceEvents"]


def test_the_profile_lists_nodes_and_kernels(onnxfit, rng):
    model = linear(rng)
    model.graph.node[0].name = "first\nlayer"
    onnxfit.train(model, classified(rng), steps=3, profile=True, **RUN)
    limits, by_node, by_kernel = onnxfit.stdout.split("\n\n")
    assert "GFLOP/s" in limits and "GB/s" in limits
    assert r'MatMul "first\x0alayer"' in by_node
    assert "matmul" in by_kernel
    calls = [sum(float(row.split()[2]) for row in table.splitlines()[1:]) for table in (by_node, by_kernel)]
    assert calls[0] == float(by_kernel.splitlines()[-1].split()[2]) <= calls[1]


def test_the_trace_nests_kernels_in_ten_steps(onnxfit, rng):
    events = traced(onnxfit, linear(rng), classified(rng), steps=14, accumulate=2)
    assert onnxfit.stdout == ""
    steps = [event for event in events if event["cat"] == "step"]
    assert [step["name"] for step in steps] == [f"step {number}" for number in range(2, 12)]
    for event in events:
        assert any(step["ts"] <= event["ts"] <= step["ts"] + step["dur"] - event["dur"] + 1e-3 for step in steps)


def test_the_trace_takes_any_name(onnxfit, rng):
    model = linear(rng)
    model.graph.node[0].name = 'a"\\\n?'
    path = onnxfit.model_file(model)
    path.write_bytes(path.read_bytes().replace(b"\\\n?", b"\\\n\xff"))
    options = {"data": onnxfit.data_file(classified(rng)), "out": onnxfit.folder / "tuned.onnx"}
    onnxfit("train", path, trace=onnxfit.folder / "trace.json", **options, **RUN)
    events = json.loads((onnxfit.folder / "trace.json").read_text())["traceEvents"]
    assert 'MatMul "a"\\\n\ufffd"' in {event["args"]["node"] for event in events if event["cat"] == "kernel"}


def test_a_collective_spans_from_its_start_to_its_finish(onnxfit, rng):
    events = traced(onnxfit, linear(rng), classified(rng), steps=3, replicas=2)
    starts, ends = ({event["id"]: event["ts"] for event in events if event["ph"] == phase} for phase in "be")
    assert starts and starts.keys() == ends.keys()
    assert all(starts[key] <= ends[key] for key in starts)


@pytest.mark.parametrize("name", ["model.onnx", "data.npz", "tuned.onnx", "missing/trace.json"])
def test_a_bad_path_for_the_trace_is_refused(onnxfit, rng, name):
    with pytest.raises(Refused):
        onnxfit.train(linear(rng), classified(rng), trace=onnxfit.folder / name, **RUN)
