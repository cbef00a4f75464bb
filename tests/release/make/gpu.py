"""Makes the two GPU bundles, and the stand-in for the driver that runs one of them. It uses the release's internals."""

import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import gorgon.compiler.build  # noqa: F401 - with TVM loaded, the compiler runs in this process and sees the patches
from gorgon.packaging.bundle import write_bundle
from gorgon.packaging.jit import Plan
from tests.cuda import emulator


def make_gpu_bundles(release):
    [heads] = release.glob("home/heads/*/eagle3")
    plan = Plan.make(release / "checkpoints" / "predictable", "f16", draft=heads)

    def write(name, architectures):
        write_bundle(replace(plan, request=plan.request.for_gpu(architectures)), release / "bundles" / name)

    # nvcc is that of an installed toolkit, whose PTX more drivers take than that of the latest NVRTC.
    with patch.dict("os.environ", CUDACXX="nvcc"):
        write("cuda", ("sm_90", "sm_80"))

    # The kernels find the driver by its soname, and it is found under that name in place of NVIDIA's.
    flags = [*emulator._FLAGS, "-s"]
    with tempfile.TemporaryDirectory() as folder:
        with patch.object(emulator, "_FLAGS", [*flags, "-Wl,-soname,libcuda.so.1"]):
            compiler = emulator.Emulator(Path(folder))
        compiler._options = ["-O1"]
        for header in Path(folder).glob("*.gch"):
            header.unlink()  # it was made with other options
        with (
            patch.object(emulator, "_FLAGS", flags),
            patch("gorgon.compiler.cuda.toolchain._compilers", lambda: iter([compiler])),
        ):
            write("cuda_emulated", ("sm_90",))
        (release / "driver").mkdir(exist_ok=True)
        (release / "driver" / "libcuda.so.1").write_bytes(compiler.path.read_bytes())
