"""Writes a fuzz target's first inputs, mostly from the other tests' models: `seeds.py TARGET FOLDER`."""

import io
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
import test_control_flow
import test_decoders
import test_dropout
import test_lora
import test_machine_learning
import test_microsoft
import test_node_suite
import test_quantised
from models import encoder, linear
from replica_models import convnet, tagger
from single import single
from test_control_flow import parse

FIXTURES = Path(__file__).parents[1] / "fixtures"
LARGEST = 8192
RNG = np.random.default_rng(0)
DOMAINS = ["com.microsoft", "ai.graphcore", "ai.onnxfit"]
ARRAYS = [
    np.arange(6, dtype=np.float32).reshape(2, 3),
    np.asfortranarray(np.arange(8, dtype=">i2").reshape(2, 2, 2)),
    np.array([True, False]),
    np.array(2**63, np.uint64),
    np.zeros((0, 3), np.float16),
    np.array(["cat", "é🙂"]),
    np.array([None]),
    np.zeros(2, [("a", "<f8")]),
]
EMBEDDING_BAG = parse(
    """ends = Slice(offsets, ones, last, zeros, ones)
       y = Loop(one, yes) <body = b (int64 i, bool go) => (bool more, float[] bag) {
           more = Identity(yes) s = Gather(offsets, i) start = Unsqueeze(s, zeros) e = Gather(ends, i)
           end = Unsqueeze(e, zeros) some = Slice(ids, start, end, zeros) rows = Gather(x, some)
           bag = ReduceMean<keepdims=0>(rows, zeros) }>""",
    stored=f""", int64[2] offsets = {{0, 3}}, int64[3] ids = {{1, 0, 1}}, int64[1] zeros = {{0}}, int64[1] ones = {{1}},
               int64[1] last = {{{2**63 - 1}}}""",
)


def with_settings(model, arrays):
    """Small inputs become initializers, so that the fuzzer can change their values."""
    small = {name: array for name, array in arrays.items() if array.size <= 12}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in small.items())
    for output in model.graph.output:
        output.ClearField("type")
    return model


def operator_models():
    for name, case in test_node_suite.CASES.items():
        # The expanded forms are long chains of the other cases' operators.
        if "expanded" not in name:
            yield with_settings(case.model, test_node_suite.arrays(case.data_sets[0][0], case.model.graph.input))
    for op, attributes in test_machine_learning.LINEAR:
        yield test_machine_learning.linear(op, attributes)
    for op, inputs, outputs, attributes in test_microsoft.CASES:
        yield with_settings(*single(f"com.microsoft.{op}", inputs, outputs, **attributes))
    for op, inputs, attributes, _ in test_microsoft.test_like_numpy.pytestmark[0].args[1]:
        yield with_settings(*single(f"com.microsoft.{op}", inputs, **attributes))
    yield single("ai.graphcore.GroupedGather", [(2, 3, 2), np.zeros((2, 2), int)], axis=1, group_size=2)[0]
    yield single("ai.graphcore.AllReduce", [(2,), (2,)], "yz", ipus=[0, 1], identicalInputs=1)[0]
    yield single("ai.onnxfit.MultiAllReduce", [(2,)], __collectiveCommGroup=[1, 1], __collectiveOperator=1)[0]
    yield single("ai.onnxfit.MultiAllGather", [(2,)], __collectiveReplicaGrouping=[1, 1, 1])[0]


def whole_models():
    yield from test_control_flow.CASES.values()
    yield from (EMBEDDING_BAG, linear(RNG, last="Softmax"), encoder(RNG), tagger(np.float32)[0], convnet(np.float32)[0])
    yield from (test_lora.layered(RNG), test_dropout.transformer(RNG), test_decoders.decoder(RNG, merged=True))
    for layer in (test_quantised.int8, test_quantised.int4, test_quantised.n_bits):
        yield test_quantised.stack(RNG, layer, [16, 4, 2])
    external = linear(RNG)
    onnx.external_data_helper.set_external_data(external.graph.initializer[0], "weights", offset=8, length=48)
    external.graph.initializer[0].ClearField("raw_data")
    yield external


def serialised(models):
    for model in models:
        known = {opset.domain for opset in model.opset_import}
        model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in DOMAINS if domain not in known)
        model.ClearField("producer_name")
        model.graph.ClearField("name")
        yield model.SerializeToString()


def npz():
    for index, array in enumerate(ARRAYS):
        one, archive = io.BytesIO(), io.BytesIO()
        np.lib.format.write_array(one, array, version=(1 + index % 3, 0))
        method = zipfile.ZIP_DEFLATED if index % 2 else zipfile.ZIP_STORED
        with zipfile.ZipFile(archive, "w", method) as packed, packed.open("x.npy", "w", force_zip64=index < 4) as entry:
            entry.write(one.getvalue())
        yield from (one.getvalue(), archive.getvalue())
    yield (FIXTURES / "prepared-1/train.npz").read_bytes()


def without_length(file):
    """The form that `asSafetensors` takes."""
    end = 8 + int.from_bytes(file[:8], "little")
    return file[8:end] + b"\0" + file[end:]


def safetensors_files():
    for array in ARRAYS[:5]:
        file = safetensors.numpy.save({"x": array.copy(), "labels": np.arange(2)}, {"label_names": '["a", "b"]'})
        yield from (file, without_length(file))


def checkpoints():
    """With checksums of zero, which is what the target computes."""
    shard = without_length(safetensors.numpy.save({"w": ARRAYS[0], "%C3%A9": np.arange(2)}))
    manifest = b"""{"checksum": "0000000000000000",
        "format": "onnxfit-checkpoint", "version": 1, "position": {"step": 4, "epoch": 2, "example": 0},
        "settings": {"model": {"--pool": "mean"}}, "tensors": {
        "w": {"dtype": "F32", "shape": [2,3], "pieces": [PIECE, "first": 0, "count": 6}]},
        "%C3%A9": {"dtype": "I64", "shape": [4], "pieces": [PIECE, "first": 0, "count": 2},
                                                            PIECE, "first": 2, "count": 2}]}}}"""
    piece = b'{"file": "rank-00000.safetensors", "checksum": "0000000000000000"'
    yield re.sub(b"  +", b"", manifest).replace(b"PIECE", piece) + b"\1" + shard
    adapter = without_length((FIXTURES / "adapter-1/adapter.safetensors").read_bytes())
    yield re.sub(b'"checksum":"[0-9a-f]+"', b'"checksum":"0000000000000000","model.a":"%25"', adapter)


SEEDS = {
    "onnx": lambda: serialised(whole_models()),
    "import": lambda: serialised([*operator_models(), *whole_models()]),
    "npz": npz,
    "safetensors": safetensors_files,
    "checkpoint": checkpoints,
}

if __name__ == "__main__":
    target, folder = sys.argv[1], Path(sys.argv[2]) / sys.argv[1]
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seed for seed in SEEDS[target]() if len(seed) <= LARGEST):
        (folder / f"{number:04}").write_bytes(seed)
