"""The code in the Python and C++ guides, and the C++ example as an outside project on the installed library."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import run_onnxruntime
from models import classified

ROOT = Path(__file__).resolve().parents[2]


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("page", ["docs/python.md", "README.md"])
def test_python(command, path, python, tmp_path, rng, page):
    command.data_file(classified(rng), "train.npz")
    python("-W", "error", "-c", "\n".join(blocks(page, "python")))
    onnx.checker.check_model(tmp_path / "tuned.onnx")


def test_cpp(command, path, tmp_path, rng):
    def run(*line):
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "installed")
    (tmp_path / "installed").rename(tmp_path / "moved")
    project = shutil.copytree(ROOT / "examples/cpp", tmp_path / "project")
    scopes = "".join(f"{{\n{block}}}\n" for block in blocks("docs/cpp.md", "cpp"))
    (project / "guide.cc").write_text(f"#include <onnxfit/model.h>\n#include <iostream>\nint main() {{\n{scopes}}}\n")
    with (project / "CMakeLists.txt").open("a") as file:
        file.write("add_executable(app guide.cc)\n" + blocks("docs/cpp.md", "cmake")[0])
    run("cmake", "-G", "Ninja", "-S", project, "-B", "out", f"-DCMAKE_PREFIX_PATH={tmp_path / 'moved'}")
    run("cmake", "--build", "out", "--parallel", "1")

    command.data_file(classified(rng), "train.npz")
    assert run("out/app").endswith("steps: 10\n")
    printed = dict(line.split(": ") for line in run("out/learn_on_device", path, "learned.onnx").splitlines())
    assert float(printed["accuracy before"]) < 0.8 < 0.95 < float(printed["accuracy after"])
    assert printed["gesture"] == "2"
    logits = run_onnxruntime(onnx.load(tmp_path / "learned.onnx"), {"x": np.eye(3, 4, dtype=np.float32)})["logits"]
    assert logits.argmax(axis=1).tolist() == [0, 1, 2]
