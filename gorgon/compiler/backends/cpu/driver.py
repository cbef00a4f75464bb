"""LowerToDriver: each Relax function becomes TIR of the C type `int32_t (void **tensors, const int32_t *sizes)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from gorgon.compiler.passes.kernels import kernel_label
from gorgon.compiler.passes.placement import ALIGNMENT, ARENA_ATTRIBUTE, Placement
from gorgon.formats.manifest import entry_symbol
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.dsl.expressions import cast


def lower_to_driver(tensor_names: Sequence[str], symbol_prefix: str, variant: str) -> Any:
    """`tensor_names` gives the order of the pointers in `tensors`."""
    table = {name: index for index, name in enumerate(tensor_names)}

    def transform(module: Any, context: Any) -> Any:
        functions = {}
        arena_bytes = ALIGNMENT
        for variable, function in module.functions_items():
            if isinstance(function, relax.Function):
                driver = _Driver(module, function, table)
                symbol = entry_symbol(symbol_prefix, variant, variable.name_hint)
                functions[tvm.ir.GlobalVar(symbol)] = driver.lower().with_attr("global_symbol", symbol)
                arena_bytes = max(arena_bytes, driver.placement.arena_bytes)
            else:
                functions[variable] = function
        return tvm.IRModule(functions, module.attrs).with_attr(ARENA_ATTRIBUTE, arena_bytes)

    return tvm.transform.module_pass(transform, opt_level=0, name="LowerToDriver")


class _Driver:
    """One entry point, as a sequence of calls whose tensors are offsets from the host's pointers."""

    def __init__(self, module: Any, function: Any, table: Mapping[str, int]) -> None:
        self.placement = Placement(function)
        self._module = module
        self._table = table
        self._k = CpuBuilder("driver")
        self._pointers = self._k.tensor("tensors", "uint64", (len(table),))
        symbols = function.params[0].ty.values
        sizes = self._k.tensor("sizes", "int32", (len(symbols),))
        self._sizes = {symbol: cast(sizes[index], "int64") for index, symbol in enumerate(symbols)}

    def lower(self) -> Any:
        for call in self.placement.calls():
            pairs = zip(self._module[call.op].params, call.args, strict=True)
            arguments = {parameter.name: self._argument(parameter, value) for parameter, value in pairs}
            # The thread pool times each kernel, when it is asked to.
            rows = cast(arguments.get("rows", 0), "int64")
            self._k.evaluate(tirx.call_extern("int32", "gorgon_pool_mark", kernel_label(call.op), rows))
            self._k.evaluate(tvm.ir.Call(call.op, list(arguments.values()), ret_ty="int32"))
        return self._k.finish().function

    def _argument(self, parameter: Any, value: Any) -> Any:
        if not isinstance(parameter.ty, tvm.ir.PointerType):
            return self._sizes.get(value, value)
        name, offset = self.placement.place(value)
        return tirx.reinterpret(parameter.ty, self._pointers[self._table[name]] + tirx.const(offset, "uint64"))
