"""Turns device functions into CUDA C that includes no header, so that NVRTC needs no toolkit beside it."""

from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from gorgon.tir_kernels.cuda import ptx

KERNELS_START = "// kernels\n"

_PRELUDE = [
    "#define int64_t long long",
    "#define uint64_t unsigned long long",
    "#define uint unsigned int",
    "#define CUDART_INF_F __int_as_float(0x7f800000)",
    *(f"#define {name}_{axis}() ((int){name}.{axis})" for name in ("threadIdx", "blockIdx") for axis in "xyz"),
    "extern __shared__ __align__(128) char shared_pool[];",
    "#define shared_memory(offset) (shared_pool + (offset))",
]
_FMA = tvm.ir.Op.get("tirx.fma")
_DEVICE_LAUNCH = 2  # TVM's calling convention of that name


def cuda_source(functions: Mapping[str, Any], launches: Mapping[str, Any]) -> str:
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    kernels = []
    for name, function in functions.items():
        function = tvm_ffi.structural_map(function, (tvm.ir.Call, _lower_fma))
        module = tvm.IRModule({name: function.with_attr({"global_symbol": name, "calling_conv": _DEVICE_LAUNCH})})
        module = tirx.transform.LowerIntrin()(tirx.transform.BindTarget(target)(module))
        code = _generate(module, target)
        definition = code[code.rindex('extern "C" __global__') :]
        threads, resident = launches[name]["threads"], launches[name]["resident"]
        bounds = f"{threads}, {resident}" if resident > 1 else threads
        kernels.append(definition.replace(f" {name}(", f" __launch_bounds__({bounds}) {name}(", 1))
    text = "".join(kernels)
    return "\n".join([*_PRELUDE, *ptx.definitions(text), KERNELS_START + text])


def _lower_fma(call: Any) -> Any:
    """TVM has no rule for this on CUDA. Registering one would also make it contract every other a * b + c."""
    return tirx.call_pure_extern(str(call.ty.dtype), "fma", *call.args) if call.op.same_as(_FMA) else call


def _generate(module: Any, target: Any) -> str:
    """Where it finds a driver, TVM would go on to compile the text with its own choice of compiler."""
    hook = "tvm_callback_cuda_compile"
    original = tvm.get_global_func(hook)
    tvm.register_global_func(hook, lambda code, *_: bytearray(code.encode()), override=True)
    try:
        return tvm.get_global_func("target.build.cuda")(module, target).inspect_source()
    finally:
        tvm.register_global_func(hook, original, override=True)
