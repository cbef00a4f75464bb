"""The instructions that Gorgon's and llama.cpp's ARM matmuls execute, counted by qemu. This is no timing.

A count is for one row and one block of 32 outputs and 32 inputs, and leaves out the packing of the input. llama.cpp's
is the lower of GCC's build and Clang's. It needs qemu-user, clang and g++-aarch64-linux-gnu.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import tvm

from benchmarks.llama_cpp import LlamaCpp
from gorgon.compiler.backends.cpu.codegen import llvm_source, write_object
from gorgon.compiler.backends.cpu.platforms import PLATFORMS
from gorgon.formats.state import Capacity
from gorgon.formats.weights import PANEL, WEIGHT_FORMATS
from gorgon.formats.weights.planes import QUANTIZED_GROUP
from gorgon.support.sources import PACKAGE_FOLDER
from gorgon.tir_kernels.cpu.isa import ISAS
from gorgon.tir_kernels.cpu.schedules import CpuSchedules
from gorgon.tir_kernels.ops.linear import Matmul

INPUTS = 1024
WIDTHS = (8, 4)
# For each variant: the compiler's name for it, and the layout into which llama.cpp repacks its weights there.
VARIANTS = {
    "neon": ("armv8-a", None),
    "dotprod": ("armv8.2-a+dotprod", "4x4"),
    "i8mm": ("armv8.2-a+dotprod+i8mm", "4x8"),
}
_GCC = ("aarch64-linux-gnu-gcc",)
_CLANG = ("clang", "--target=aarch64-linux-gnu")


def link(program: Path, *arguments: Path | str) -> Path:
    driver = Path(__file__).with_suffix(".c")
    flags = ["-O2", "-static", "-Wl,--gc-sections", f"-DINPUTS={INPUTS}"]
    subprocess.run([*_GCC, *flags, driver, *arguments, "-o", program, "-lm"], check=True)
    return program


def build_gorgon(isa: str, folder: Path) -> Path:
    schedules = CpuSchedules(ISAS[isa], Capacity(sequences=0, rows=0, context=0, vocabulary=0))
    functions = {}
    for bits in WIDTHS:
        [kernel] = schedules.kernels(Matmul(WEIGHT_FORMATS[f"q{bits}"], PANEL, INPUTS))
        functions[f"matmul_q{bits}"] = kernel.function.with_attr("global_symbol", f"matmul_q{bits}")
    compiled = folder / f"gorgon-{isa}.o"
    write_object(llvm_source(tvm.IRModule(functions), PLATFORMS["linux-aarch64"], isa), compiled)
    native = PACKAGE_FOLDER / "runtime" / "native"
    return link(compiled.with_suffix(""), "-DGORGON", f"-I{native}", compiled, native / "platform" / "thread_pool.c")


def build_peer(isa: str, compiler: tuple[str, ...], source: Path, folder: Path) -> Path:
    architecture, layout = VARIANTS[isa]
    ggml = source / "ggml"
    kernels = ggml / "src/ggml-cpu/arch/arm" / ("repack.cpp" if layout else "quants.c")
    flags = ["-O3", "-DNDEBUG", f"-march={architecture}", "-ffunction-sections", "-fdata-sections", "-w"]
    flags += ["-std=gnu++17"] if layout else []
    flags += [f"-I{ggml / headers}" for headers in ("include", "src", "src/ggml-cpu")]
    compiled = folder / f"{compiler[0]}-{isa}.o"
    subprocess.run([*compiler, *flags, "-c", kernels, "-o", compiled], check=True)
    names = [
        f"-D{kind.upper()}{bits}=ggml_{kind}_q{bits}_0_{layout}_q8_0" for kind in ("gemv", "gemm") for bits in WIDTHS
    ]
    return link(compiled.with_suffix(""), compiled, *(names if layout else []))


def executed(program: Path, bits: int, rows: int) -> int:
    """qemu lists the instructions of each run of code that it translates, and logs each time that it enters one."""
    command = ["qemu-aarch64", "-cpu", "max", "-d", "in_asm,exec,nochain", str(program), str(bits), f"{rows:03}"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    listings = [re.findall(r"^0x(\w+):", listing, re.M) for listing in log.split("\nIN:")[1:]]
    lengths = {int(addresses[0], 16): len(addresses) for addresses in listings}
    return sum(lengths[int(address, 16)] for address in re.findall(r"^Trace .*?\[\w+/(\w+)/", log, re.M))


def per_block(program: Path, bits: int, rows: int) -> float:
    return (executed(program, bits, rows) - executed(program, bits, 0)) / (rows * INPUTS / QUANTIZED_GROUP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, help="its source; by default a known release is fetched")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 3, 4, 7, 128], choices=range(1, 129), metavar="N")
    arguments = parser.parse_args()
    source = LlamaCpp(arguments.llama_cpp, threads=1).source
    print("| Gorgon / llama.cpp, by rows |", *(f"{rows} |" for rows in arguments.rows))
    print("|---" * (1 + len(arguments.rows)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for isa in VARIANTS:
            ours = build_gorgon(isa, Path(folder))
            peers = [build_peer(isa, compiler, source, Path(folder)) for compiler in (_GCC, _CLANG)]
            for bits in WIDTHS:
                cells = [
                    f"{per_block(ours, bits, rows):.0f} / {min(per_block(peer, bits, rows) for peer in peers):.0f} |"
                    for rows in arguments.rows
                ]
                print(f"| `{isa}` q{bits} |", *cells, flush=True)


if __name__ == "__main__":
    main()
