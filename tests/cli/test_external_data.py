"""Where a model's external data may lie, and what is written beside the output."""

import os

import numpy as np
import onnx
import pytest
from capped import X, refusal
from harness import run_onnxruntime
from models import classified, linear
from onnx import TensorProto


def refer(tensor, **entries):
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


class Stored:
    """A model in a folder of its own, with "w" as external data. A copy of that lies outside, as "secret"."""

    def __init__(self, root):
        self.model = linear(np.random.default_rng(0))
        self.expected = run_onnxruntime(self.model, X)["y"]
        self.elements = self.model.graph.initializer[0].raw_data
        self.folder = root / "mon modèle"
        self.folder.mkdir()
        (root / "secret").write_bytes(self.elements)

    def save(self, location, **entries):
        refer(self.model.graph.initializer[0], location=location, **entries)
        (self.folder / "model.onnx").write_bytes(self.model.SerializeToString())
        return self.folder / "model.onnx"


@pytest.fixture
def stored(tmp_path):
    return Stored(tmp_path)


@pytest.mark.parametrize("location", ["../secret", "inner/../../secret", "{root}/secret", "..\0/secret", ""])
def test_a_location_cannot_name_another_folder(capped, stored, tmp_path, location):
    (stored.folder / "inner").mkdir()
    assert "is not inside the model's folder" in refusal(capped, stored.save(location.format(root=tmp_path)))


@pytest.mark.parametrize(
    ("target", "location"),
    [("../secret", "link"), ("{root}/secret", "link"), ("..", "link/secret"), ("../mon modèle 2/secret", "link")],
)
def test_a_link_cannot_lead_to_another_folder(capped, stored, tmp_path, target, location):
    (tmp_path / "mon modèle 2").mkdir()
    (tmp_path / "mon modèle 2/secret").write_bytes(stored.elements)
    (stored.folder / "link").symlink_to(target.format(root=tmp_path))
    assert "leads out of the model's folder" in refusal(capped, stored.save(location))


def test_links_inside_the_folder_and_to_it_are_followed(capped, stored, tmp_path):
    (stored.folder / "données").mkdir()
    (stored.folder / "données/w").write_bytes(bytes(3) + stored.elements)
    (stored.folder / "link").symlink_to("données")
    (tmp_path / "latest").symlink_to(stored.save("./link/w", offset=3).parent)
    np.testing.assert_allclose(capped.run(tmp_path / "latest/model.onnx", X)["y"], stored.expected, rtol=1e-5)


def test_a_hugging_face_cache(capped, stored, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main/onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    stored.save("model.onnx_data").rename(blobs / "aa")
    (blobs / "bb").write_bytes(stored.elements)
    (snapshot / "model.onnx").symlink_to("../../../blobs/aa")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/bb")
    np.testing.assert_allclose(capped.run(snapshot / "model.onnx", X)["y"], stored.expected, rtol=1e-5)
    assert "would overwrite" in refusal(
        capped, snapshot / "model.onnx", command="train", labels="x", loss="output:y", out=blobs / "bb"
    )

    (snapshot / "model.onnx_data").unlink()
    (snapshot / "model.onnx_data").symlink_to("../../../secret")
    assert "leads out of the model's folder" in refusal(capped, snapshot / "model.onnx")


class SharedCache:
    """A Hugging Face cache in which a repository's blobs may be links into a store that all repositories share."""

    def __init__(self, root):
        self.store, self.blobs = root / "hub/blobs", root / "hub/models--a--b/blobs"
        self.snapshot = root / "hub/models--a--b/snapshots/main/onnx"
        for folder in (self.store, self.blobs, self.snapshot):
            folder.mkdir(parents=True)
        (self.store / ".huggingface-shared-blobs").write_text("1\n")

    def add(self, name, digest, contents, is_shared=True):
        if is_shared:
            (self.store / digest[:2]).mkdir()
            (self.blobs / digest).symlink_to(f"../../blobs/{digest[:2]}/{digest}")
        (self.blobs / digest).write_bytes(contents)
        (self.snapshot / name).symlink_to(f"../../../blobs/{digest}")
        return self.snapshot / name


@pytest.mark.parametrize(("model_is_shared", "data_is_shared"), [(True, True), (True, False), (False, True)])
def test_a_cache_with_shared_blobs(capped, stored, tmp_path, model_is_shared, data_is_shared):
    cache = SharedCache(tmp_path)
    model = cache.add("model.onnx", "aa11", stored.save("data").read_bytes(), model_is_shared)
    cache.add("data", "bb22", stored.elements, data_is_shared)
    np.testing.assert_allclose(capped.run(model, X)["y"], stored.expected, rtol=1e-5)


@pytest.mark.parametrize("fault", ["blob leads out", "store leads out", "not the repository's blob", "no marker"])
def test_shared_blobs_open_no_other_file(capped, stored, tmp_path, fault):
    cache = SharedCache(tmp_path)
    model = cache.add("model.onnx", "aa11", stored.save("data").read_bytes())
    data = cache.add("data", "bb22", stored.elements)
    link, target = {
        "blob leads out": (cache.blobs / "bb22", tmp_path / "secret"),
        "store leads out": (cache.store / "bb/bb22", tmp_path / "secret"),
        "not the repository's blob": (data, cache.store / "bb/bb22"),
        "no marker": (cache.store / ".huggingface-shared-blobs", tmp_path / "absent"),
    }[fault]
    link.unlink()
    link.symlink_to(target)
    assert "leads out of the model's folder" in refusal(capped, model)


@pytest.mark.parametrize(
    ("make", "reason"),
    [(os.mkfifo, "a pipe"), (os.mkdir, "a folder"), (lambda path: path.symlink_to(path), "cannot open it")],
)
def test_only_plain_files_are_opened(capped, stored, rng, make, reason):
    make(stored.folder / "odd")
    assert reason in refusal(capped, stored.save("odd"))
    assert reason in refusal(capped, stored.folder / "odd")
    assert reason in refusal(capped, linear(rng), stored.folder / "odd")
    assert reason in refusal(capped, linear(rng), adapter=stored.folder / "odd")


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ({"offset": 1}, "cut short"),
        ({"offset": 2**64 - 8}, "cut short"),
        ({"offset": -8}, "is not a size"),
        ({"length": 2**64}, "is not a size"),
        ({"length": 44}, "does not fit its type"),
    ],
)
def test_a_tensor_must_lie_inside_its_file(capped, stored, entries, reason):
    (stored.folder / "w").write_bytes(stored.elements)
    assert reason in refusal(capped, stored.save("w", **entries))


def test_a_file_cannot_be_used_over_and_over(capped, stored):
    (stored.folder / "w").write_bytes(stored.elements)
    for i in range(64):
        refer(stored.model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[12]), location="./" * i + "w")
    assert "more than 64 times their files" in refusal(capped, stored.save("w"))


def test_data_that_cannot_be_copied_is_found_before_training(capped, stored, rng):
    (stored.folder / "w").write_bytes(stored.elements)
    refer(stored.model.graph.initializer.add(name="odd", data_type=TensorProto.COMPLEX64), location="../secret")
    message = refusal(capped, stored.save("w"), classified(rng), "train", loss="cross-entropy")
    assert message.startswith("error: ") and 'tensor "odd" has element type 14' in message


def test_nothing_is_written_through_a_link_beside_the_output(capped, stored, rng, tmp_path):
    (stored.folder / "w").write_bytes(stored.elements)
    out = stored.folder / "tuned.onnx"
    (stored.folder / "tuned.onnx.data").symlink_to("../secret")
    out.symlink_to("../secret")
    tuned = capped.train(stored.save("w"), classified(rng), loss="cross-entropy", out=out, threads=1)
    assert (tmp_path / "secret").read_bytes() == stored.elements
    assert tuned.graph.initializer[0].raw_data != stored.elements
    onnx.checker.check_model(out)
