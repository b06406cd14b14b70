"""Both ways to install the Python package, each into a fresh environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from harness import mpirun
from jobs import with_own_mounts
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


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    run(ROOT, "./dev", "wheel", folder := tmp_path_factory.mktemp("wheel"))
    (built,) = folder.glob("*-cp310-abi3-manylinux*.whl")
    return built


@pytest.mark.skipif(not shutil.which("micromamba"), reason="it takes other versions of Python from conda-forge")
@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_the_wheel_serves_other_versions_of_python(onnxfit, rng, tmp_path, wheel, version):
    run(
        tmp_path, "micromamba", "create", "-yq", "-p", tmp_path / "env", "-c", "conda-forge", f"python={version}", "pip"
    )
    run(tmp_path, "env/bin/pip", "install", "--only-binary=:all:", wheel)
    assert f"python{version}" in assert_trains(onnxfit, rng, tmp_path)


@pytest.mark.skipif(not (ROOT / "build/lib/onnxfit/libonnxfit_cuda.so").exists(), reason="it needs the CUDA toolkit")
def test_the_extra_cuda_brings_all_that_the_modules_need(onnxfit, rng, tmp_path, wheel):
    """With the toolkit hidden. Only the driver, and cuBLASLt and cuDNN, which want a GPU, are stand-ins."""
    run(ROOT, "cmake", "--build", "build", "--target", "onnxfit_mocks")
    run(tmp_path, sys.executable, "-m", "venv", "env")
    run(tmp_path, "env/bin/pip", "install", f"{wheel}[cuda]")
    (modules,) = tmp_path.glob("env/lib/*/site-packages/onnxfit/lib/onnxfit")
    listing = run(tmp_path, "ldd", modules / "libonnxfit_cuda.so", modules / "libonnxfit_nccl.so", LD_LIBRARY_PATH="")
    for library in ("nvrtc", "cublasLt", "cudnn", "nccl"):
        assert re.search(rf"lib{library}\.so\S* => {tmp_path}/\S*/nvidia/", listing), listing
    onnxfit.model_file(linear(rng)), onnxfit.data_file(classified(rng))
    toolkit = Path(re.search(r"CUDAToolkit_BIN_DIR:\w+=(.*)", (ROOT / "build/CMakeCache.txt").read_text())[1]).parent
    mocks = ":".join(str(ROOT / "build/mock" / name) for name in ("driver", "cublas", "cudnn"))
    line = [
        "env/bin/onnxfit",
        "train",
        "model.onnx",
        "--data=data.npz",
        "--out=out.onnx",
        "--loss=cross-entropy",
        "--device=cuda",
    ]
    hidden = with_own_mounts(f"mount -t tmpfs none {toolkit}")
    run(tmp_path, *hidden, *line, LD_LIBRARY_PATH=mocks, MOCK_CUDA_IDLE="1", XDG_CACHE_HOME=str(tmp_path))
    assert any(b"\x7fELF" in path.read_bytes()[:64] for path in tmp_path.glob("onnxfit/kernels-1/*"))


def test_the_wheel_carries_its_libraries(onnxfit, rng, tmp_path, wheel):
    run(tmp_path, sys.executable, "-m", "venv", "env")
    run(tmp_path, "env/bin/pip", "install", "--only-binary=:all:", wheel, PATH="")
    loaded = assert_trains(onnxfit, rng, tmp_path)
    linked = run(tmp_path, "ldd", *tmp_path.glob("env/lib/*/site-packages/onnxfit/bin/onnxfit"))
    for listing in (loaded, linked):
        for library in ("dnnl", "gomp", "hwy", "fmt", "zip", "xxhash"):
            paths = re.findall(rf"/\S*/lib{library}[-.]\S*", listing)
            assert paths and all("/onnxfit.libs/" in path for path in paths), library
    licences = " ".join(path.name for path in tmp_path.glob("env/lib/*/site-packages/onnxfit-*/licenses/carried/*"))
    assert all(name in licences for name in ("dnnl", "gomp", "hwy", "fmt", "zip", "xxhash", "protozero", "nanobind"))
