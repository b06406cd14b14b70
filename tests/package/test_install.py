"""Both ways to install the Python package, each into a fresh environment outside the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
from harness import mpirun
from models import classified, linear
from replica_models import assert_same_weights

ROOT = Path(__file__).resolve().parents[2]
OPTIONS = {"loss": "cross-entropy", "steps": 5, "lr": 0.1}
SCRIPT = f"""
import importlib.resources, onnxfit
assert importlib.resources.files("onnxfit").joinpath("py.typed").is_file()
model = onnxfit.Model("model.onnx", **{OPTIONS})
model.fit("data.npz")
model.save("installed.onnx")
print(open("/proc/self/maps").read())
"""


def run(folder, *line, status=0, **environment):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | environment
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def assert_trains(onnxfit, rng, folder):
    """Returns the memory map of the process that trained."""
    expected = onnxfit.train(linear(rng), classified(rng), **OPTIONS)
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    command = ["env/bin/onnxfit", "train", "model.onnx", "--data=data.npz", "--out=installed.onnx", *flags]
    function = f"import onnxfit; onnxfit.train('model.onnx', 'data.npz', 'installed.onnx', **{OPTIONS})"
    python = ["env/bin/python", "-c"]
    for line in [command, mpirun(2) + command, [*mpirun(2), *python, function], [*python, SCRIPT]]:
        printed = run(folder, *line)
        assert_same_weights(onnx.load(folder / "installed.onnx"), expected, 1e-5)
        (folder / "installed.onnx").unlink()
    return printed


def test_pip_install_from_git(onnxfit, rng, tmp_path):
    """This installs the last commit."""
    run(tmp_path, sys.executable, "-m", "venv", "env")
    # With the release preset's relative paths and compiler name, ccache has most of it.
    cached = {"TMPDIR": str(tmp_path), "CCACHE_BASEDIR": str(tmp_path), "SKBUILD_BUILD_DIR": "build"}
    cached["CXX"] = os.environ.get("CXX", "c++")
    run(tmp_path, "env/bin/pip", "install", f"git+{ROOT.as_uri()}", **cached)
    assert_trains(onnxfit, rng, tmp_path)


def test_missing_system_packages_are_named(tmp_path):
    hidden = ["-DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON", "-DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON"]
    printed = run(tmp_path, "cmake", "-S", ROOT, "-B", ".", *hidden, status=1, PKG_CONFIG_LIBDIR=str(tmp_path))
    assert "sudo apt-get install libfmt-dev libzip-dev libhwy-dev libxxhash-dev libcli11-dev\n" in printed


def test_the_wheel_carries_its_libraries(onnxfit, rng, tmp_path):
    run(ROOT, "./dev", "wheel", tmp_path)
    run(tmp_path, sys.executable, "-m", "venv", "env")
    run(tmp_path, "env/bin/pip", "install", "--only-binary=:all:", *tmp_path.glob("*manylinux*.whl"), PATH="")
    loaded = assert_trains(onnxfit, rng, tmp_path)
    linked = run(tmp_path, "ldd", *tmp_path.glob("env/lib/*/site-packages/onnxfit/bin/onnxfit"))
    for listing in (loaded, linked):
        for library in ("dnnl", "gomp", "hwy", "fmt", "zip", "xxhash"):
            paths = re.findall(rf"/\S*/lib{library}[-.]\S*", listing)
            assert paths and all("/onnxfit.libs/" in path for path in paths), library
    licences = " ".join(path.name for path in tmp_path.glob("env/lib/*/site-packages/onnxfit-*/licenses/carried/*"))
    assert all(name in licences for name in ("dnnl", "gomp", "hwy", "fmt", "zip", "xxhash", "protozero", "nanobind"))
