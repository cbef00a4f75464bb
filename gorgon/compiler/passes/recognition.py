"""Finds the standard Relax operators for which Gorgon has an operator, and so tuned kernels, of its own."""

from typing import Any, Literal

import tvm

from gorgon.compiler.operators import OperatorCall, Tensor, dimensions, row_width
from gorgon.compiler.passes.rewriting import Binding, Sweep, sweep_pass
from gorgon.tir_kernels.ops.norms import Norm
from gorgon.tir_kernels.ops.rows import Add, Concat

_NORMS: dict[str, Literal["rms", "layer"]] = {"relax.nn.rms_norm": "rms", "relax.nn.layer_norm": "layer"}
_COLUMN_AXES = (-1, 1)


def recognize_operators() -> Any:
    """Sums, norms and concatenations of float32 rows become Gorgon's. Any others are left to the fallback."""

    def rule(sweep: Sweep, binding: Binding) -> None:
        if call := _recognize(binding.callee, binding.value):
            sweep.redefine(binding, call.to_relax())

    return sweep_pass("RecognizeOperators", rule)


def _recognize(name: str, call: Any) -> OperatorCall | None:
    if name == "relax.add":
        return _add(*call.args)
    if name in _NORMS:
        return _norm(_NORMS[name], call)
    if name == "relax.concat" and isinstance(call.args[0], tvm.ir.Tuple) and call.attrs.axis in _COLUMN_AXES:
        return _concat(list(call.args[0].fields))
    return None


def _add(x: Tensor, addend: Tensor) -> OperatorCall | None:
    widths = _widths([x, addend])
    if not widths or widths[0] != widths[1]:
        return None
    return OperatorCall(Add(widths[0]), {"x": x, "addend": addend})


def _norm(kind: Literal["rms", "layer"], call: Any) -> OperatorCall | None:
    width = row_width(call.args[0])
    axes = list(call.attrs.axes)
    if not width or len(axes) != 1 or axes[0] not in _COLUMN_AXES:
        return None
    if kind == "layer" and not (call.attrs.center and call.attrs.scale):
        return None
    norm = Norm(kind, width, call.attrs.epsilon)
    return OperatorCall(norm, dict(zip(norm.inputs, call.args, strict=True)))


def _concat(parts: list[Tensor]) -> OperatorCall | None:
    if not (widths := _widths(parts)):
        return None
    concat = Concat(widths)
    return OperatorCall(concat, dict(zip(concat.inputs, parts, strict=True)))


def _widths(tensors: list[Tensor]) -> tuple[int, ...] | None:
    """Returns the widths of tensors that all are rows, and as many of them."""
    widths = tuple(filter(None, map(row_width, tensors)))
    if len(widths) < len(tensors):
        return None
    count = dimensions(tensors[0])[0]
    return widths if all(dimensions(tensor)[0].same_as(count) for tensor in tensors) else None
