"""Turns scheduled TIR into a shared library."""

import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from gorgon.compiler.toolchain import link

_LLVM_OPTIONS: dict[str, dict[str, Any]] = {
    "avx512_vnni": {"mcpu": "x86-64-v4", "mattr": ["+avx512vnni"]},
    "avx2": {"mcpu": "x86-64-v3"},
    "portable": {},
}


def write_library(module: Any, isa: str, path: Path) -> None:
    target = tvm.target.Target({"kind": "llvm", **_LLVM_OPTIONS[isa]})
    target = target.with_host(target)
    # Kernels arrive fully scheduled, and TVM's simplifier would reorder their floating-point arithmetic.
    module = tirx.transform.LowerIntrin()(tirx.transform.BindTarget(target)(module))
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        compiled = Path(folder) / "model.o"
        tvm.get_global_func("target.build.llvm")(module, target).write_to_file(str(compiled))
        link([compiled], path)
