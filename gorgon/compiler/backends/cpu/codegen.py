"""Turns scheduled TIR into an object file whose only global symbols are its entry points."""

import re
import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from gorgon.compiler.backends.cpu.platforms import Platform
from gorgon.support.full_disk import temporary_folder
from gorgon.tir_kernels.cpu.builder import CACHE_LINE

# On ARM these name features and no CPU, which would bring in more than `host.ISA_FEATURES` asks for.
_LLVM_OPTIONS: dict[str, dict[str, Any]] = {
    "avx512_vnni": {"mcpu": "x86-64-v4", "mattr": ["+avx512vnni"]},
    "avx_vnni": {"mcpu": "x86-64-v3", "mattr": ["+avxvnni"]},
    "avx512": {"mcpu": "x86-64-v4"},
    "avx2": {"mcpu": "x86-64-v3"},
    "i8mm": {"mattr": ["+neon", "+dotprod", "+i8mm"]},
    "dotprod": {"mattr": ["+neon", "+dotprod"]},
    "neon": {"mattr": ["+neon"]},
    "portable": {},
}

_LAUNCHER = "__TVMBackendParallelLaunch"
_SCRATCH_ARRAY = re.compile(r"(= alloca \[.*\], align) 16\b")
_HALF_HELPER = re.compile(r"^define weak (dso_local \w+ @__(?:truncsfhf2|extendhfsf2)\(.*?^}$)", re.M | re.S)


def llvm_source(module: Any, platform: Platform, isa: str) -> str:
    """Returns the module as LLVM IR."""
    triple = {"mtriple": platform.triple} if platform.triple else {}
    target = tvm.target.Target({"kind": "llvm", **triple, **_LLVM_OPTIONS[isa]})
    target = target.with_host(target)
    # Kernels arrive fully scheduled, and TVM's simplifier would reorder their floating-point arithmetic.
    module = tirx.transform.LowerIntrin()(tirx.transform.BindTarget(target)(module))
    code = tvm.get_global_func("target.build.llvm")(module, target).inspect_source("ll")
    # TVM aligns scratch arrays to 16 bytes at most, so that wider loads and stores would straddle cache lines.
    code = _SCRATCH_ARRAY.sub(rf"\1 {CACHE_LINE}", code)
    return _made_linkable(code, platform, isa)


def write_object(source: str, path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        text = Path(folder) / "model.ll"
        text.write_text(source, encoding="utf-8")
        module = tvm.get_global_func("ffi.Module.load_from_file.ll")(str(text), "ll")
    # LLVM ends the process if it cannot write. The text is the larger file, so its removal has left enough room.
    module.write_to_file(str(path), "o")


def empty_object(platform: Platform) -> bytes:
    """Returns an object file that defines nothing."""
    with temporary_folder() as folder:
        path = Path(folder) / "empty.o"
        write_object(f'target triple = "{platform.triple}"', path)
        return path.read_bytes()


def _made_linkable(code: str, platform: Platform, isa: str) -> str:
    """Takes out of LLVM's text what TVM defines in every module, which would clash among variants and with an app."""
    code = re.sub(rf"^\${_LAUNCHER} = .*$", "", code, flags=re.M)
    code = re.sub(rf"^@{_LAUNCHER} = .*$", f"@{_LAUNCHER} = external global ptr", code, flags=re.M)
    # Apple's systems provide the float16 helpers, and on x86 pass their values in other registers than TVM's do.
    code = _HALF_HELPER.sub(r"define internal \1" if isa == "portable" and not platform.apple else "", code)
    code = re.sub(r"^(define (?:\w+ )*)dllexport ", r"\1", code, flags=re.M)
    return code.replace("emissionKind: FullDebug", "emissionKind: NoDebug")
