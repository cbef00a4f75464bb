"""Binds the plain kernel of `tir_kernels.portable.fallback` to a standard operator that LegalizeOps has defined."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from gorgon.compiler.operators import Tensor
from gorgon.errors import GorgonError
from gorgon.tir_kernels.dsl.builder import Kernel
from gorgon.tir_kernels.portable.fallback import Definition, UnsupportedDefinition, write_fallback
from gorgon.tir_kernels.schedules import Schedules


def no_kernel(name: str) -> GorgonError:
    return GorgonError(
        f"the model uses {name}, for which Gorgon has no kernel; "
        "write it with element-wise, broadcast, reduction, softmax and matmul operators"
    )


class FallbackCall:
    """One `call_tir` of an unscheduled PrimFunc. Scalar constants among its arguments become part of the kernel."""

    def __init__(self, module: Any, call: Any) -> None:
        function, arguments = call.args
        self._name = str(function.name_hint)
        self.returns_tuple = isinstance(call.ty, tvm.ir.TupleType)
        try:
            self._definition = Definition(module[function], len(arguments.fields))
        except UnsupportedDefinition as error:
            raise no_kernel(self._name) from error
        self.result_names = list(self._definition.outputs)

        self.inputs: dict[str, Tensor] = {}
        self._constants: dict[str, Any] = {}
        self._actual_sizes: dict[Any, Any] = {}  # for the PrimFunc's own variables
        names = {buffer: name for name, buffer in self._definition.inputs.items()}
        for parameter, argument in zip(module[function].params, arguments.fields, strict=False):
            if parameter not in names:
                self._actual_sizes[parameter] = argument
            elif isinstance(argument, tvm.ir.Var):
                self.inputs[names[parameter]] = argument
                self._match_shape(parameter, argument.ty)
            else:
                self._constants[names[parameter]] = self._scalar(argument)
        result_types = call.ty.fields if self.returns_tuple else [call.ty]
        for buffer, result_type in zip(self._definition.outputs.values(), result_types, strict=True):
            self._match_shape(buffer, result_type)
        self.key = (self._name, *self._constants.items())

    @property
    def sizes(self) -> dict[str, Any]:
        return {str(variable.name): size for variable, size in self._actual_sizes.items()}

    def output_types(self) -> dict[str, Any]:
        """Returns the type of each result, and of each buffer between the operator's passes."""

        def actual(extent: Any) -> Any:
            return tvm_ffi.structural_map(extent, (tvm.ir.Var, lambda variable: self._actual_sizes[variable]))

        written = {**self._definition.outputs, **self._definition.temporaries}
        return {name: relax.TensorType(list(map(actual, each.shape)), each.dtype) for name, each in written.items()}

    def build(self, schedules: Schedules) -> Kernel:
        builder = schedules.builder(f"fallback_{self._name}")
        try:
            write_fallback(builder, self._definition, self._constants)
        except UnsupportedDefinition as error:
            raise no_kernel(self._name) from error
        return builder.finish()

    def _match_shape(self, buffer: Any, tensor_type: Any) -> None:
        for extent, actual in zip(buffer.shape, tensor_type.shape.values, strict=True):
            if isinstance(extent, tirx.Var):
                self._actual_sizes[extent] = actual

    def _scalar(self, constant: Any) -> Any:
        values = constant.value.numpy()
        if values.ndim:
            raise GorgonError(
                f"the model gives {self._name} a constant tensor, and a library holds only scalars; "
                "declare it as a weight, with `constant` of the weight scope"
            )
        return values.item()
