"""Lowers memory-planned Relax to TIR functions of the C type `int32_t (void **tensors, const int32_t *sizes)`."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax, tirx

from gorgon.compiler.passes.placement import ALIGNMENT, Placement
from gorgon.compiler.passes.placement import ARENA as ARENA
from gorgon.compiler.passes.placement import ARENA_ATTRIBUTE as ARENA_ATTRIBUTE
from gorgon.tir_kernels.dsl.builder import Builder, cast


def lower_to_driver(table: Mapping[str, int], prefix: str) -> Any:
    def transform(module: Any, context: Any) -> Any:
        functions, arena_bytes = {}, ALIGNMENT
        for variable, function in module.functions_items():
            if isinstance(function, relax.Function):
                driver = _Driver(module, function, table)
                symbol = prefix + variable.name_hint
                functions[tvm.ir.GlobalVar(symbol)] = driver.lower().with_attr("global_symbol", symbol)
                arena_bytes = max(arena_bytes, driver.placement.arena_bytes)
            else:
                functions[variable] = function
        return tvm.IRModule(functions).with_attr(ARENA_ATTRIBUTE, arena_bytes)

    return tvm.transform.module_pass(transform, opt_level=0, name="LowerToDriver")


class _Driver:
    def __init__(self, module: Any, function: Any, table: Mapping[str, int]) -> None:
        self._module, self._table, self.placement = module, table, Placement(function)
        self._k = Builder("driver")
        self._pointers = self._k.tensor("tensors", "uint64", (len(table),))
        sizes = self._k.tensor("sizes", "int32", (len(function.params[0].ty.values),))
        self._sizes = {size: cast(sizes[index], "int64") for index, size in enumerate(function.params[0].ty.values)}

    def lower(self) -> Any:
        for call in self.placement.calls():
            parameters = self._module[call.op].params
            arguments = [self._argument(*pair) for pair in zip(call.args, parameters, strict=True)]
            self._mark(call.op.name_hint, dict(zip((p.name for p in parameters), arguments, strict=True)))
            self._k.evaluate(tvm.ir.Call(call.op, arguments, ret_ty="int32"))
        return self._k.finish().function

    def _mark(self, function: str, arguments: Mapping[str, Any]) -> None:
        """Lets the thread pool time each kernel, when it is asked to."""
        rows = cast(arguments.get("rows", 0), "int64")
        self._k.evaluate(tirx.call_extern("int32", "gorgon_pool_mark", function.partition("_kernel")[0], rows))

    def _argument(self, value: Any, parameter: Any) -> Any:
        if not isinstance(parameter.ty, tvm.ir.PointerType):
            return self._sizes.get(value, value)
        name, offset = self.placement.place(value)
        return tirx.reinterpret(parameter.ty, self._pointers[self._table[name]] + tirx.const(offset, "uint64"))
