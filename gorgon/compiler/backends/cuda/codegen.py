"""Has TVM print device functions as CUDA C that includes no header, so that NVRTC needs no toolkit beside it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from gorgon.compiler.backends.cuda.prelude import prelude
from gorgon.tir_kernels.dsl.expressions import cast, dtype_of
from gorgon.tir_kernels.gpu.builder import ATOMIC_ADD, ATOMIC_EXCHANGE

# The source is the same for every architecture, since their own instructions come as inline assembly.
_TARGET = {"kind": "cuda", "arch": "sm_80"}

# The intrinsics that TVM has no CUDA rule for. Registering one for fma would make it contract every a * b + c too.
_CUDA_FUNCTIONS = {"tirx.fma": "fma", ATOMIC_ADD: "atomicAdd", ATOMIC_EXCHANGE: "atomicExch"}


def cuda_source(functions: Mapping[str, Any], launches: Mapping[str, Any]) -> str:
    """Returns one translation unit. `launches` has each function's entry of the launch plan."""
    target = tvm.target.Target(_TARGET)
    kernels = {name: _kernel(name, function, launches[name]["resident"]) for name, function in functions.items()}
    module = tirx.transform.LowerIntrin()(tirx.transform.BindTarget(target)(tvm.IRModule(kernels)))
    with (
        _hook("tirx.intrinsics.cuda.header_generator", prelude),
        # Where it finds a driver, TVM would go on to compile the text with its own choice of compiler.
        _hook("tvm_callback_cuda_compile", lambda code, *_: bytearray(code.encode())),
    ):
        return tvm.get_global_func("target.build.cuda")(module, target).inspect_source()


def _kernel(name: str, function: Any, resident_blocks: int) -> Any:
    """TVM takes the first argument of `__launch_bounds__` from the thread binding, and the second from an attribute."""
    attributes = {"global_symbol": name, "calling_conv": int(tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH)}
    if resident_blocks > 1:
        attributes["tirx.launch_bounds_min_blocks_per_sm"] = resident_blocks
    return tvm_ffi.structural_map(function, (tvm.ir.Call, _lower_call)).with_attr(attributes)


def _lower_call(call: Any) -> Any:
    name = call.op.name
    if name in _CUDA_FUNCTIONS:
        return tirx.call_extern(dtype_of(call), _CUDA_FUNCTIONS[name], *call.args)
    if _is_half_maths(call):  # for which TVM would call the functions of cuda_fp16.h
        return cast(tirx.call_intrin("float32", name, *(cast(each, "float32") for each in call.args)), "float16")
    return call


def _is_half_maths(call: Any) -> bool:
    types = [getattr(each, "ty", None) for each in (call, *call.args)]
    return all(isinstance(each, tvm.ir.PrimType) and each.dtype == "float16" for each in types)


@contextmanager
def _hook(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Replaces one of the global functions that TVM's generator calls back."""
    original = tvm.get_global_func(name)
    tvm.register_global_func(name, function, override=True)
    try:
        yield
    finally:
        tvm.register_global_func(name, original, override=True)
