"""Replaces each remaining operator with a call of a TIR kernel for the target's instruction set."""

import functools
from collections.abc import Callable
from typing import Any

from tvm import relax

from gorgon.compiler.graph import Target, call_kernel, dimensions
from gorgon.compiler.passes.rewriting import Operation, Sweep, sweep_pass
from gorgon.formats.weights.layout import FORMATS
from gorgon.tir_kernels.cpu import rows
from gorgon.tir_kernels.cpu.matmul import matmul
from gorgon.tir_kernels.cpu.norm import layer_norm, rms_norm
from gorgon.tir_kernels.cpu.packing import pack
from gorgon.tir_kernels.dsl.builder import Kernel


def _kernel_for(operation: Operation, isa: Target) -> tuple[Any, ...]:
    """A kernel's maker, then its options."""
    options, size = operation.attributes, dimensions(operation.arguments[0])[1]
    match operation.name:
        case "gorgon.matmul":
            bias = len(operation.arguments) == 3
            return matmul, isa, FORMATS[options["format"]], *options["shape"], bias, options.get("activation")
        case "gorgon.pack":
            return pack, size, options["quantized"]
        case "gorgon.rms_norm" | "gorgon.add_rms_norm" | "gorgon.layer_norm" | "gorgon.add_layer_norm":
            make, add = rms_norm if "rms" in operation.name else layer_norm, "add" in operation.name
            return make, size, options["epsilon"], add, options.get("quantized"), options.get("scale", 1.0)
        case "relax.add" | "gorgon.add_scaled":
            return rows.add, size, options.get("scale", 1.0)
    raise NotImplementedError(f"no kernel for {operation.name}")


def select_kernels(isa: Target) -> Any:
    @functools.cache
    def add_kernel(builder: Any, make: Callable[..., Kernel], *options: Any) -> tuple[Any, Kernel]:
        kernel = isa.kernel(make, *options)
        return builder.add_func(kernel.function, f"{kernel.name}_kernel"), kernel

    def rule(sweep: Sweep, operation: Operation) -> None:
        if not operation.name or operation.name.startswith("relax.call_tir"):
            return
        function, kernel = add_kernel(sweep.builder, *_kernel_for(operation, isa))
        count = dimensions(operation.arguments[0])[1 if operation.name == "gorgon.matmul" else 0]
        results = call_kernel(sweep.builder, function, kernel, [count, *map(sweep.current, operation.arguments)])
        sweep.replace(operation, results[0] if len(results) == 1 else sweep.builder.emit(relax.Tuple(results)))

    return sweep_pass("SelectKernels", rule)
