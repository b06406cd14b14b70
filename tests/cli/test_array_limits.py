"""Data files and adapters that are malformed or explosive, and values that would not survive a conversion."""

import io
import itertools
import json
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from capped import X, parse, refusal
from harness import declare, make_model, node
from models import classified, linear

ADAPTER = Path(__file__).parents[1] / "fixtures/adapter-1"
DEEP = "[" * 100_000 + "]" * 100_000


def npy(header, elements=bytes(32)):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode() + elements


def described(shape, descr="<f4"):
    return str({"descr": descr, "fortran_order": False, "shape": shape})


def archive(packed, size, crc, names=(b"x.npy",)):
    """A zip file whose entries are all the same deflated bytes."""
    sizes = struct.pack("<HHHIIII", 20, 0, 8, 0, crc, len(packed), size)
    body = b"PK\3\4" + sizes + struct.pack("<HH", 5, 0) + b"x.npy" + packed
    listing = b"".join(b"PK\1\2\x14\0" + sizes + struct.pack("<H16x", len(name)) + name for name in names)
    return body + listing + b"PK\5\6" + struct.pack("<4xHHII2x", len(names), len(names), len(listing), len(body))


def deflated(content, mode=zlib.Z_FINISH):
    packer = zlib.compressobj(wbits=-15)
    return packer.compress(content) + packer.flush(mode)


def safetensors(header, elements=bytes(32)):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text + elements


def entry(**changes):
    return {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]} | changes


@pytest.fixture
def refusal_of(capped, rng, tmp_path):
    def run(content):
        (tmp_path / "bad").write_bytes(content)
        message = refusal(capped, linear(rng), tmp_path / "bad")
        assert message.startswith(f"error: {tmp_path / 'bad'}: ")
        return message

    return run


def test_a_zip_bomb(refusal_of):
    header = npy(described((2**27, 4)), b"")
    packed = deflated(header, zlib.Z_FULL_FLUSH) + deflated(bytes(2**20), zlib.Z_FULL_FLUSH) * 2048 + deflated(b"")
    assert "more than 1024 MiB and 100 times its size" in refusal_of(archive(packed, len(header) + 2**31, 0))


def test_entries_cannot_share_their_bytes_or_understate_them(refusal_of, rng):
    content = npy(described((500, 4)), rng.bytes(8000))
    names = [b"x.npy", b"y.npy", b"z.npy"]
    assert "damaged" in refusal_of(archive(deflated(content), len(content), zlib.crc32(content), names))
    small = npy(described((2, 4)))
    assert "damaged" in refusal_of(archive(deflated(small + bytes(2**24)), len(small), zlib.crc32(small)))


def test_arrays_that_compress_well_are_read(capped, rng, tmp_path):
    np.savez_compressed(tmp_path / "sparse.npz", unused=np.zeros(2**24, np.uint8), **X)
    assert capped.run(linear(rng), tmp_path / "sparse.npz")["y"].shape == (2, 3)


@pytest.mark.parametrize(
    "content",
    [
        *(npy(described(shape)) for shape in [(2**40, 4), (-2, -4), (2**62, 4), (2**64, 4), (1, 4), (1,) * 65 + (8,)]),
        npy(described((2, 4))[:-2]),
        npy("{}"),
        b"\x93NUMPY\2\0\xff\xff\xff\xff{}",
    ],
    ids=itertools.count(),
)
def test_an_array_must_hold_its_shape(refusal_of, content):
    assert 'array "x": ' in refusal_of(archive(deflated(content), len(content), zlib.crc32(content)))


def test_nothing_is_unpickled(refusal_of, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    file = io.BytesIO()
    np.savez(file, x=np.array([Trap()]))
    assert 'its dtype "|O" is not a plain number' in refusal_of(file.getvalue())
    assert "not an .npz or .safetensors file" in refusal_of(pickle.dumps(Trap()))
    assert not (tmp_path / "unpickled").exists()


def test_examples_must_take_bytes(capped, tmp_path):
    np.savez(tmp_path / "empty.npz", x=np.zeros((2**40, 0), np.float32))
    model = parse("y = Neg(x)", inputs="float[n, m] x")
    assert "there are no examples" in refusal(capped, model, tmp_path / "empty.npz", batch_size=2)


@pytest.mark.parametrize(
    "header",
    [
        {"x": entry(data_offsets=[0, 64], shape=[4, 4])},
        {"x": entry(data_offsets=[-32, 0])},
        {"x": entry(data_offsets=[2**64 - 32, 0])},
        {"x": entry(shape=[2**62, 4])},
        {"x": entry(shape=[2.5, 4])},
        {"x": entry(), "y": entry()},
        {"x": [entry()]},
        pytest.param('{"x": ' + DEEP + "}", id="deep"),
    ],
    ids=str,
)
def test_a_safetensors_header_must_fit_its_file(refusal_of, header):
    refusal_of(safetensors(header))


def test_a_vast_safetensors_header(capped, rng, tmp_path):
    with (tmp_path / "vast").open("wb") as file:
        file.write(struct.pack("<Q", 100_000_001) + b"{")
        file.truncate(100_000_100)
    assert "header is larger than 100000000 bytes" in refusal(capped, linear(rng), tmp_path / "vast")


def test_deep_json_in_metadata_is_ignored(capped, rng):
    model, preparation = linear(rng), '{"numbers": ' + DEEP + "}"
    model.metadata_props.add(key="onnxfit.preparation", value=preparation)
    data = classified(rng) | {"preparation": np.array(preparation)}
    assert capped.eval(model, data, loss="cross-entropy", threads=1)["loss"] > 0


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"head": "classifier:2000000000"}, "its head is larger than its tensors"),
        ({"head_features": f"2,6,{2**40}"}, "its head is larger than its tensors"),
        ({"head_features": "2,-6,5"}, "not a possible shape"),
        ({"head_features": ""}, "its head has no features"),
        ({"head_pool": "nonsense"}, "--pool"),
        ({"rank": str(2**62)}, "is not an adapter of"),
    ],
    ids=str,
)
def test_an_adapter_cannot_claim_more_than_it_holds(capped, tmp_path, metadata, reason):
    content = (ADAPTER / "adapter.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header["__metadata__"] |= metadata
    (tmp_path / "adapter").write_bytes(safetensors(header, content[end:]))
    message = refusal(capped, ADAPTER / "model.onnx", ADAPTER / "data.npz", adapter=tmp_path / "adapter")
    assert message.startswith(f"error: {tmp_path / 'adapter'}") and reason in message


@pytest.mark.parametrize(
    ("value", "dtype", "is_exact"),
    [
        (np.int64(2**53 + 1), np.float64, False),
        (np.int64(2**53 + 2), np.float64, True),
        (np.int64(2**63 - 1), np.float32, False),
        (np.int32(2**24 + 1), np.float32, False),
        (np.float64(2**63), np.int64, False),
        (np.float64(-(2**63)), np.int64, True),
        (np.uint64(2**63), np.int64, False),
        (np.int64(2**31), np.int32, False),
        (np.int8(-1), np.uint64, False),
        (np.int64(2), np.bool_, False),
        (np.float64(1e39), np.float32, False),
        (np.float32("nan"), np.int64, False),
        (np.float16(2048), np.int32, True),
    ],
    ids=str,
)
def test_a_conversion_must_keep_the_value(capped, value, dtype, is_exact):
    model = make_model([node("Identity", ["x"], ["y"])], [declare("x", ["n"], dtype)], [declare("y", ["n"], dtype)])
    if is_exact:
        assert int(capped.run(model, {"x": np.array([value])})["y"][0]) == int(value)
    else:
        assert f"cannot be used as {np.dtype(dtype)}" in refusal(capped, model, {"x": np.array([value])})
