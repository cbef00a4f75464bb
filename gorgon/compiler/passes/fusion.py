"""Fusions, which merge operators so that one kernel does their work in one pass over memory."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

from gorgon.compiler.graph import dimensions, operator
from gorgon.compiler.passes.rewriting import Operation, Sweep, sweep_pass
from gorgon.formats.weights.layout import FORMATS
from gorgon.tir_kernels.cpu.epilogue import FUNCTIONS
from gorgon.tir_kernels.cpu.packing import packed_type

_ACTIVATIONS = {"relax.nn.silu": "silu", **{f"gorgon.{name}": name for name in FUNCTIONS}}


def fuse_dequantize_matmul_epilogue(packed_type: Callable[..., Any] = packed_type) -> Any:
    """activation(x @ dequantize(w) + bias) becomes one matmul of pack(x), and the weights are never expanded."""

    def rule(sweep: Sweep, operation: Operation) -> None:
        if operation.name == "gorgon.dequantize":
            sweep.replace(operation, None)
        if operation.name != "relax.matmul" or not (weight := sweep.producer(operation.arguments[1])):
            return
        x, (inputs, outputs) = sweep.current(operation.arguments[0]), dimensions(weight.variable)
        quantized = FORMATS[weight.attributes["format"]].quantized
        dtype, shape = packed_type(dimensions(x)[0], inputs, quantized)
        packed = sweep.builder.emit(operator("pack", [x], relax.TensorType(shape, dtype), quantized=quantized))
        arguments, attributes = [packed, *weight.arguments], {**weight.attributes, "shape": [outputs, inputs]}
        if (bias := sweep.sole_user(operation, "relax.add")) and bias.arguments[1].ty.ndim == 1:
            sweep.replace(operation, None)
            operation, arguments = bias, [*arguments, bias.arguments[1]]
        if activation := sweep.sole_user(operation, *_ACTIVATIONS):
            sweep.replace(operation, None)
            operation, attributes["activation"] = activation, _ACTIVATIONS[activation.name]
        sweep.replace(operation, sweep.builder.emit(operator("matmul", arguments, operation.variable.ty, **attributes)))

    return sweep_pass("FuseDequantizeMatmulEpilogue", rule)


def fuse_rms_norm_packing() -> Any:
    """A norm that feeds only a matmul writes that matmul's packed input."""

    def rule(sweep: Sweep, operation: Operation) -> None:
        if operation.name not in ("relax.nn.rms_norm", "relax.nn.layer_norm"):
            return
        last = sweep.sole_user(operation, "gorgon.pack") or operation
        arguments = [sweep.current(argument) for argument in operation.arguments]
        name = operation.name.removeprefix("relax.nn.")
        fused = operator(name, arguments, last.variable.ty, **{**operation.attributes, **last.attributes})
        sweep.replace(operation, None)
        sweep.replace(last, sweep.builder.emit(fused))

    return sweep_pass("FuseRMSNormPacking", rule)


def fuse_add_rms_norm() -> Any:
    """A residual addition and the norm of its sum become one operator that yields both."""

    def rule(sweep: Sweep, operation: Operation) -> None:
        norms = sweep.users(operation, "gorgon.rms_norm", "gorgon.layer_norm")
        if operation.name not in ("relax.add", "gorgon.add_scaled") or not norms:
            return
        norm = norms[0]
        arguments = [*map(sweep.current, operation.arguments), *norm.arguments[1:]]
        both = tvm.ir.TupleType([operation.variable.ty, norm.variable.ty])
        name = norm.name.replace("gorgon.", "add_")
        fused = sweep.builder.emit(operator(name, arguments, both, **norm.attributes, **operation.attributes))
        for index, covered in enumerate((operation, norm)):
            sweep.replace(covered, sweep.builder.emit(fused[index]))

    return sweep_pass("FuseAddRMSNorm", rule)
