"""Compiles every kernel that the stand-in for NVRTC left in a folder with the real NVRTC, for sm_80 and sm_90."""

import ctypes
import itertools
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ARCHITECTURES = ["sm_80", "sm_90"]
KERNEL = 'extern "C" __global__'
KERNELS_IN_A_SOURCE = 50


def real_nvrtc():
    """The one that the module is linked with."""
    module = Path(__file__).resolve().parents[2] / "build/lib/onnxfit/libonnxfit_cuda.so"
    libraries = subprocess.check_output(["ldd", module], env={"PATH": os.environ["PATH"]}, text=True)
    return re.search(r"libnvrtc\S* => (\S+)", libraries)[1]


def complaints(library, source, options):
    nvrtc, program, size = ctypes.CDLL(library), ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None) == 0
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return f"status {status}: {log.value.decode()}" if status != 0 else ""


def main():
    parts = [path.read_text().split(KERNEL) for path in Path(sys.argv[1]).glob("*.cu")]
    kernels = sorted({KERNEL + kernel.rstrip() + "\n" for _, *rest in parts for kernel in rest})
    if not kernels:
        sys.exit(f"error: {sys.argv[1]} has no kernels")
    # The first line of the prelude has the options that the module gave.
    (prelude,) = {re.sub(r"sm_\d+", "sm_ANY", first) for first, *_ in parts}
    options = prelude.splitlines()[0].removeprefix("//")
    sources = [
        prelude + "".join(kernels[i : i + KERNELS_IN_A_SOURCE]) for i in range(0, len(kernels), KERNELS_IN_A_SOURCE)
    ]
    library = real_nvrtc()
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = [
            pool.submit(complaints, library, source, options.replace("sm_ANY", architecture).split())
            for source, architecture in itertools.product(sources, ARCHITECTURES)
        ]
        if failures := [job.result() for job in jobs if job.result()]:
            sys.exit(failures[0])
    print(f"NVRTC: {len(kernels)} distinct kernels compile for {' and '.join(ARCHITECTURES)}")


if __name__ == "__main__":
    main()
